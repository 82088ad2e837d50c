"""What every operand of an einsum can do: expand itself into values and one-hots."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import numpy as np

from jaxops._core.arrays import Labelled
from jaxops._ir.labels import Label, Term


class Expansion(NamedTuple):
    """Factors whose product, summed over the label of the entries, is the operand."""

    values: Sequence[Labelled]
    hot_terms: Sequence[Term]  # for each of its `one_hots`


class Operand(Protocol):
    @property
    def shape(self) -> tuple[Any, ...]: ...

    @property
    def one_hots(self) -> Sequence[Any]: ...

    def expand(self, term: Term, entry: Label) -> Expansion:
        """`term` labels its axes, and `entry` is a label that the equation does not use."""


def stored_values(operands: Sequence[Operand]) -> list[Any]:
    """An array for each operand that is not a one-hot."""
    expansions = (operand.expand(tuple(map(str, range(len(operand.shape)))), "entry") for operand in operands)
    return [value.array for expansion in expansions for value in expansion.values]


class Dense(NamedTuple):
    """An array or a scalar."""

    array: Any

    @property
    def shape(self) -> tuple[Any, ...]:
        return np.shape(self.array)

    @property
    def one_hots(self) -> tuple[()]:
        return ()

    def expand(self, term: Term, entry: Label) -> Expansion:
        return Expansion([Labelled(self.array, term)], ())


def summed(operand: Any, axis: Any, dtype: Any = None) -> jax.Array:
    """The dense sum of a sparse array or a one-hot over an axis, several, or with None all."""
    rank = len(operand.shape)
    try:
        given = range(rank) if axis is None else [*map(operator.index, axis if np.iterable(axis) else [axis])]
    except TypeError:
        raise TypeError(f"sum: axis must be an integer, a tuple of them or None, not {axis!r}") from None
    if len(axes := {each % rank for each in given if -rank <= each < rank}) < len(given):
        raise ValueError(
            f"sum: axis={axis!r} is out of range or repeats an axis, for the shape {operand.shape}"
        )
    kept = [each for each in range(rank) if each not in axes]
    return Multiplies._einsum(operand, range(rank), kept, preferred_element_type=dtype)


class Multiplies:
    """`@` as `matmul`."""

    __array_ufunc__ = None  # NumPy then leaves `array @ operand` to the operand
    # The functions that take operands put themselves here, since they import the operands.
    _einsum: ClassVar[Callable[..., Any]]
    _matmul: ClassVar[Callable[..., Any]]

    def __matmul__(self, other: Any) -> jax.Array:
        return Multiplies._matmul(self, other)

    def __rmatmul__(self, other: Any) -> jax.Array:
        return Multiplies._matmul(other, self)
