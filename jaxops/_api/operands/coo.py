"""`COO`: a sparse array as its stored values, times a one-hot for each sparse axis."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from jaxops._api.operands.one_hot import OneHot
from jaxops._api.operands.operand import Expansion, Multiplies
from jaxops._core.arrays import Labelled
from jaxops._ir.labels import Label, Term


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["values", "one_hots"],
    meta_fields=["dense_rank", "reversed_rank"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class COO(Multiplies):
    """What `coo` returns: a pytree to hand to `einsum`, `matmul` and `tensordot`.

    The axes of `values` are any batch axes, the entries, and the dense axes. Those of the coordinates stop
    at the entries. Stacking the leaves, as `vmap` and `scan` do, adds a batch axis.
    """

    values: Any
    one_hots: tuple[OneHot, ...]
    dense_rank: int = 0
    reversed_rank: int = 0  # `.T` has reversed so many of the last axes

    def _reordered(self, axes: Sequence[Any]) -> tuple[Any, ...]:
        """From the order in which axes are stored to that in which they are shown, or back."""
        kept = max(len(axes) - self.reversed_rank, 0)
        return (*axes[:kept], *axes[kept:][::-1])

    @property
    def _batch_rank(self) -> int:
        return self.values.ndim - 1 - self.dense_rank

    @property
    def coordinates(self) -> tuple[jax.Array, ...]:
        return tuple(hot.indices for hot in self.one_hots)

    @property
    def shape(self) -> tuple[int, ...]:
        stored, batch = self.values.shape, self._batch_rank
        return self._reordered(
            (*stored[:batch], *(hot.num_classes for hot in self.one_hots), *stored[batch + 1 :])
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def T(self) -> "COO":
        """With all axes reversed. Beside batch or dense axes, `coordinates` keep their order."""
        if not (self.reversed_rank or self.dense_rank or self._batch_rank):
            return dataclasses.replace(self, one_hots=self.one_hots[::-1])
        if 0 < self.reversed_rank < self.ndim:
            raise ValueError("a stack of transposed sparse arrays has no .T; swap its labels in the einsum")
        return dataclasses.replace(self, reversed_rank=0 if self.reversed_rank else self.ndim)

    def prepare(self) -> "COO":
        """An equal array that carries the order of its entries along each axis, as `OneHot.prepare`."""
        return dataclasses.replace(self, one_hots=tuple(hot.prepare() for hot in self.one_hots))

    def todense(self) -> jax.Array:
        """The array that this stands for."""
        return Multiplies._einsum("...->...", self)

    def expand(self, term: Term, entry: Label) -> Expansion:
        term, batch = self._reordered(term), self._batch_rank
        entries, sparse = (*term[:batch], entry), term[batch : batch + len(self.one_hots)]
        values = Labelled(self.values, (*entries, *term[batch + len(sparse) :]))
        return Expansion([values], [(*entries, label) for label in sparse])

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a jaxops.coo is never made dense unasked; for an array, call its .todense()")

    def __repr__(self) -> str:
        if not hasattr(self.values, "shape"):  # anything may stand for a leaf
            return f"COO({self.values!r}, {self.one_hots!r})"
        return f"COO({self.dtype}{list(self.shape)}, {self.values.shape[self._batch_rank]} entries)"
