"""A CSR or CSC matrix as an operand. Its rows are found only where a step cannot use its pointers."""

import dataclasses
import functools
from typing import Any

import jax

from jaxops._api.operands.one_hot import OneHot, one_hot
from jaxops._api.operands.operand import Expansion
from jaxops._core.arrays import Labelled
from jaxops._core.options import Options
from jaxops._core.primitive import bind
from jaxops._core.sharding import is_sharded
from jaxops._ir.labels import Label, Term
from jaxops._ops.pointers import RowIds, row_ids_p


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["values", "indices", "pointers"],
    meta_fields=["shape", "axis", "options"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class Compressed:
    values: Any
    indices: Any
    pointers: Any
    shape: tuple[Any, ...]
    axis: int  # along which the pointers run
    options: Options

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @functools.cached_property
    def one_hots(self) -> tuple[OneHot, OneHot]:
        ids = bind(row_ids_p, [self.pointers], RowIds((), self.indices.shape[0]), self.options)
        ordered = one_hot(ids, self.shape[self.axis], indices_are_sorted=True)
        # A kernel reads a pointer for each row, and nothing checks a matrix whose arrays were replaced.
        if self.pointers.shape == (self.shape[self.axis] + 1,) and not is_sharded(jax.tree.leaves(self)):
            vars(ordered).update(pointers=self.pointers)
        other = one_hot(self.indices, self.shape[1 - self.axis])
        return (other, ordered) if self.axis else (ordered, other)

    def expand(self, term: Term, entry: Label) -> Expansion:
        return Expansion([Labelled(self.values, (entry, *term[2:]))], [(entry, label) for label in term[:2]])
