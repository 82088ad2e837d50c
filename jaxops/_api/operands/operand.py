"""What every operand of an einsum can do: expand itself into values and one-hots."""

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


class Multiplies:
    """`@` as `matmul`."""

    __array_ufunc__ = None  # NumPy then leaves `array @ operand` to the operand
    # The functions that take operands put themselves here, since they import the operands.
    _einsum: ClassVar[Callable[..., jax.Array]]
    _matmul: ClassVar[Callable[..., jax.Array]]

    def __matmul__(self, other: Any) -> jax.Array:
        return Multiplies._matmul(self, other)

    def __rmatmul__(self, other: Any) -> jax.Array:
        return Multiplies._matmul(other, self)
