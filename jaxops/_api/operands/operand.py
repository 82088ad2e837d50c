"""What every operand of an einsum can do: expand itself into values and one-hots."""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxops._core.arrays import Labelled
from jaxops._core.labels import Label, Term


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


def contractions() -> Any:
    """The module of `einsum` and `matmul`, by name, since it imports the operands."""
    return importlib.import_module("jaxops._api.einsum.api")


class Multiplies:
    """`@` as `matmul`."""

    __array_ufunc__ = None  # NumPy then leaves `array @ operand` to the operand

    def __matmul__(self, other: Any) -> jax.Array:
        return contractions().matmul(self, other)

    def __rmatmul__(self, other: Any) -> jax.Array:
        return contractions().matmul(other, self)
