"""See a one-hot contraction as work for the grouped kernels: three tensors, and numbers for each row."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._backends.common.ordering import Ordering
from jaxops._backends.llvm.grouped.work import MATRIX, RIGHT, SCORE, GroupedWork
from jaxops._core.arrays import align, cast
from jaxops._core.operation import Problem
from jaxops._ir.labels import Label, Term, distinct, volume
from jaxops._ir.nest import Nest
from jaxops._ir.patterns import Grouping
from jaxops._ir.types import accumulator_dtype
from jaxops._ops.index.keys import PADDING


def _as_int32(index: Any) -> jax.Array:
    """Wide indices are clipped, or one that is out of range could wrap into it."""
    return cast(
        jnp.clip(cast(index, jnp.int64), -1, 2**31 - 1) if index.dtype.itemsize == 8 else index, jnp.int32
    )


class Tensor(NamedTuple):
    position: int  # among the spec's tensors
    chooser: Term  # the labels that choose one of its rows or matrices
    features: Term


@dataclasses.dataclass(frozen=True)
class GroupedOperands:
    """A batch label makes more rows, and more groups."""

    problem: Problem[Nest]
    grouping: Grouping

    @functools.cached_property
    def sizes(self) -> dict[Label, int]:
        return self.problem.spec.sizes(self.problem.operands)

    @property
    def output(self) -> int:
        return len(self.problem.spec.factors)

    @property
    def form(self) -> str:
        return {self.grouping.right: RIGHT, self.grouping.matrix: MATRIX}.get(self.output, SCORE)

    @functools.cached_property
    def _is_transposed(self) -> bool:
        depth, column = self.grouping.depth, self.grouping.column
        return [x for x in self.problem.spec.tensors[self.grouping.matrix] if x in depth + column][
            -1
        ] in depth

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        grouping = self.grouping

        def tensor(position: int, features: Term) -> Tensor:
            term = self.problem.spec.tensors[position]
            return Tensor(position, tuple(label for label in term if label not in features), features)

        sides = [tensor(grouping.left, grouping.depth), tensor(grouping.right, grouping.column)]
        outer, inner = reversed(sides) if self._is_transposed else sides
        # Where neither side is the result, they take the roles that suit the matrices' layout.
        left, right = sides if self.form == RIGHT else (outer, inner)
        return {"left": left, MATRIX: tensor(grouping.matrix, outer.features + inner.features), RIGHT: right}

    @property
    def scales(self) -> list[int]:
        return sorted(set(range(self.output)) - {tensor.position for tensor in self.tensors.values()})

    @property
    def _target(self) -> Term:
        return self.tensors[RIGHT if self.form == RIGHT else MATRIX].chooser

    @functools.cached_property
    def _is_in_order(self) -> bool:
        """Whether rows can be numbered in the order of their targets. A score for padding must be skipped."""
        return self.form == RIGHT and not set(self._target) & set(self.problem.spec.given)

    @functools.cached_property
    def ordering(self) -> Ordering:
        rows = distinct(self.grouping.batch, self.grouping.rows)
        return Ordering(self.problem.spec, self.sizes, self._target, rows)

    @property
    def rows(self) -> Term:
        return self.ordering.entries

    @functools.cached_property
    def work(self) -> GroupedWork:
        dtypes = [*self.problem.dtypes[: self.output], self.problem.result.dtype]
        names = {name: dtypes[tensor.position].name for name, tensor in self.tensors.items()}
        (left, matrix, right), rows = self.tensors.values(), volume(self.rows, self.sizes)
        return GroupedWork(
            self.form,
            rows,
            lefts=volume(left.chooser, self.sizes),
            groups=volume(matrix.chooser, self.sizes),
            rights=volume(right.chooser, self.sizes),
            depth=volume(left.features, self.sizes),
            width=volume(right.features, self.sizes),
            dtypes=names | {"total": np.result_type(*map(accumulator_dtype, dtypes)).name},
            is_scaled=bool(self.scales) and self.form != SCORE,
            is_transposed=self._is_transposed and self.form == RIGHT,
            pooled=rows // volume(self._target, self.sizes) * self._is_in_order,
        )

    def labels(self, name: str) -> Term:
        """In the order in which the kernel has that tensor."""
        return self.tensors[name].chooser + self.tensors[name].features

    def shape(self, labels: Term) -> list[int]:
        return [self.sizes[label] for label in labels]

    def operands(self, factors: Sequence[Any], indices: Sequence[Any]) -> dict[str, jax.Array]:
        """All but the table. Only a tensor whose features are not innermost is copied."""
        spec, shape = self.problem.spec, self.shape(self.rows)
        at = {label: lax.broadcasted_iota(jnp.int32, shape, axis) for axis, label in enumerate(self.rows)}
        for index, array in zip(spec.indices, indices):
            at[index.label] = jnp.broadcast_to(align(_as_int32(array), index.term, self.rows), shape)

        def numbered(labels: Term) -> jax.Array:
            first, *others = labels or (None,)
            number = jnp.zeros(shape, jnp.int32) if first is None else at[first]
            return functools.reduce(lambda number, x: number * self.sizes[x] + at[x], others, number)

        def scale(position: int) -> jax.Array:
            factor, term = cast(factors[position], self.work.total), spec.factors[position]
            if set(term) <= set(self.rows):
                return jnp.broadcast_to(align(factor, term, self.rows), shape)
            return factor.ravel().at[numbered(term)].get(mode="clip")

        left_row, group, right_row = (numbered(tensor.chooser) for tensor in self.tensors.values())
        for index in spec.indices:
            group = jnp.where((at[index.label] >= 0) & (at[index.label] < index.classes), group, PADDING)
        # The sort and the kernel must see the same keys, and another thread may change the caller's array.
        right_row = jnp.maximum(right_row, PADDING) if self.form == RIGHT else right_row
        arrays = {"left_row": left_row.ravel(), "group": group.ravel(), "right_row": right_row.ravel()}
        if self.work.is_scaled:
            arrays["scale"] = functools.reduce(jnp.multiply, map(scale, self.scales)).ravel()
        for name, (position, *_) in self.tensors.items():
            if position != self.output:
                arrays[name] = align(factors[position], spec.factors[position], self.labels(name))
        return arrays
