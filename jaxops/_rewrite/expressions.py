"""One element of an array, as an expression in the elements of stored arrays."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxops._ir.labels import Label
from jaxops._rewrite.graph import Value
from jaxops._rewrite.positions import Subscript


class Border(NamedTuple):
    """What a gather reads along `axis` where its index is out of range. It has JAX's mode and fill value."""

    axis: int
    mode: Any
    fill: Any = None

    @property
    def width(self) -> int:
        """The rows that are added at each end, to stand for every index beyond it."""
        return 0 if self.mode.name == "CLIP" else 1


@dataclasses.dataclass(eq=False)
class Leaf:
    value: Value
    index: Subscript
    border: Border | None = None


@dataclasses.dataclass(eq=False)
class Apply:
    function: Callable[..., Any]
    arguments: "Sequence[Expression]"
    is_product: bool = False


Expression = Leaf | Apply


class Lookup(NamedTuple):
    """A one-hot: `indices` choose along `label`, among `rows` and a border of `width` at each end."""

    indices: Leaf
    label: Label
    rows: int
    width: int


def leaves_of(expression: Expression) -> list[Leaf]:
    seen: set[Expression] = set()

    def visit(part: Expression) -> Iterator[Leaf]:
        if part not in seen:
            seen.add(part)
            yield from (
                [part] if isinstance(part, Leaf) else (x for each in part.arguments for x in visit(each))
            )

    return list(visit(expression))


def multiplicands(expression: Expression) -> list[Expression]:
    if isinstance(expression, Apply) and expression.is_product:
        return [factor for argument in expression.arguments for factor in multiplicands(argument)]
    return [expression]


def evaluated(expression: Expression, scalars: dict[Leaf, Any]) -> Any:
    @functools.cache
    def value(part: Expression) -> Any:
        return scalars[part] if isinstance(part, Leaf) else part.function(*map(value, part.arguments))

    return value(expression)
