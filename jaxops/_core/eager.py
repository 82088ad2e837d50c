"""Make an eager call as quick as one of jax.numpy's, by checking its arguments only once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

Function = Callable[..., jax.Array]

_STATIC = (type(None), int, float, str, tuple, type, np.dtype, jax.lax.Precision)


@functools.cache
def _is_concrete_type(kind: Any) -> bool:
    return issubclass(kind, jax.Array) and not issubclass(kind, jax.core.Tracer)


def _holds_only_integers(items: tuple[Any, ...]) -> bool:
    return all(_holds_only_integers(item) if type(item) is tuple else type(item) is int for item in items)


@functools.lru_cache(1024, typed=True)
def _jitted(function: Function, /, *static: Any, **keywords: Any) -> Function | None:
    if not all(isinstance(value, _STATIC) for value in (*static, *keywords.values())):
        return None
    if keywords.get("mode") == "raise":  # known indices are checked at once, with an IndexError
        return None

    def call(*arrays: jax.Array) -> jax.Array:
        return function(*arrays, *static, **keywords)

    call.__name__ = call.__qualname__ = function.__name__
    return jax.jit(call)


def shortcut(function: Function, arrays: Sequence[Any], /, *static: Any, **keywords: Any) -> Function | None:
    """`function` under jit, as a function of `arrays`, if those are concrete and the rest can key a cache.

    A public function starts by asking for its own. Under that jit its arrays are traced, so it gets None.
    """
    kind: Any
    for kind in map(type, arrays):
        if not _is_concrete_type(kind):
            return None
    for value in static:  # the cache does not see types inside a tuple, and (1.0,) == (True,) == (1,)
        if isinstance(value, tuple) and not _holds_only_integers(value):
            return None
    # These cannot key a cache: one equals 0.0, and the other not even itself.
    if isinstance(fill := keywords.get("fill_value"), float) and str(fill) in ("-0.0", "nan"):
        return None
    try:
        return None if jax.config.jax_disable_jit else _jitted(function, *static, **keywords)
    except TypeError:  # an array or a list has no hash
        return None
