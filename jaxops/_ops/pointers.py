"""The primitive `jaxops_row_ids`: the row of each entry of a compressed matrix, from its row pointers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.interpreters import batching

from jaxops._core.operation import Operation
from jaxops._core.primitive import bind, define_primitive
from jaxops._ir.labels import Label, Term, fresh_label, show_equation
from jaxops._ir.types import ArrayType

POINTER, ENTRY = "pointer", "entry"

row_ids_p = define_primitive(Operation("row_ids", "row_ids", is_optional=True))


@dataclasses.dataclass(frozen=True)
class RowIds:
    """For each of `entries` positions, the number of pointers that do not exceed it, less one.

    So the ids ascend whatever the pointers are, and a position outside all rows is padding.
    """

    batch: Term
    entries: Any

    @property
    def inputs(self) -> tuple[Term, ...]:
        return ((*self.batch, POINTER),)

    @property
    def output(self) -> Term:
        return (*self.batch, ENTRY)

    @property
    def unsplittable(self) -> frozenset[Label]:
        return frozenset([POINTER, ENTRY])

    @property
    def own_sizes(self) -> dict[Label, int]:
        return {}

    def result(self, operands: Sequence[Any]) -> ArrayType:
        return ArrayType((*operands[0].shape[:-1], self.entries), operands[0].dtype)

    def __str__(self) -> str:
        return show_equation(self.inputs, self.output)


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[Any], *, spec: RowIds, **params: Any) -> Any:
    if axes[0] is None:
        return bind(row_ids_p, operands, spec, **params), None
    spec = RowIds((fresh_label("vmap", spec.batch), *spec.batch), spec.entries)
    return bind(row_ids_p, [jnp.moveaxis(operands[0], axes[0], 0)], spec, **params), 0


batching.fancy_primitive_batchers[row_ids_p] = _batch
