"""The text in which a compiled program carries the work of a kernel: its fields as JSON, by name."""

import functools
import json
import types
import typing
from typing import Any

_fields = functools.cache(typing.get_type_hints)


def _plain(value: Any) -> Any:
    if hasattr(type(value), "__match_args__"):  # a named tuple or a dataclass
        return {name: _plain(getattr(value, name)) for name in value.__match_args__}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _typed(kind: Any, value: Any) -> Any:
    if not isinstance(value, list | dict):
        return value
    if typing.get_origin(kind) in (typing.Union, types.UnionType):  # with None
        return _typed(typing.get_args(kind)[0], value)
    if isinstance(value, list):
        return tuple(_typed(typing.get_args(kind)[0], item) for item in value)
    if typing.get_origin(kind):
        return value
    return kind(**{name: _typed(_fields(kind)[name], item) for name, item in value.items()})


def described(work: Any) -> str:
    return f"{type(work).__name__} {json.dumps(_plain(work), separators=(',', ':'))}"


def restored(description: str, kinds: typing.Iterable[type]) -> Any:
    """The work, which is of one of these types."""
    name, text = description.split(" ", 1)
    return _typed({kind.__name__: kind for kind in kinds}[name], json.loads(text))
