"""See a one-hot contraction as work for the grouped kernels: three tensors, and numbers for each row."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._backends.llvm.grouped.work import MATRIX, RIGHT, SCORE, Work
from jaxops._core.arrays import accumulator_dtype, align, cast
from jaxops._core.labels import Label, Term, distinct, volume
from jaxops._core.operation import Problem
from jaxops._ops.index.keys import PADDING
from jaxops._ops.sparse.grouping import Grouping
from jaxops._ops.sparse.ordering import Ordering
from jaxops._ops.sparse.spec import Sparse


def _as_int32(index: Any) -> jax.Array:
    """Wide indices are clipped, or one that is out of range could wrap into it."""
    return cast(
        jnp.clip(cast(index, jnp.int64), -1, 2**31 - 1) if index.dtype.itemsize == 8 else index, jnp.int32
    )


@dataclasses.dataclass(frozen=True)
class Layout:
    """A batch label makes more rows, and more groups."""

    problem: Problem[Sparse]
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
        grouping = self.grouping
        labels = [
            x for x in self.problem.spec.tensors[grouping.matrix] if x in grouping.depth + grouping.column
        ]
        return labels[-1] in grouping.depth

    @functools.cached_property
    def tensors(self) -> dict[str, tuple[int, tuple[Term, ...]]]:
        """Each one's position in the spec, and the labels of each axis that the kernel sees it with."""
        grouping, terms = self.grouping, self.problem.spec.tensors
        left, right = (grouping.left, grouping.depth), (grouping.right, grouping.column)
        if self._is_transposed and self.form != RIGHT:  # then the two sides are alike
            left, right = right, left
        inner = (right[1], left[1]) if self._is_transposed and self.form == RIGHT else (left[1], right[1])
        named = {"left": (left[0], left[1:]), MATRIX: (grouping.matrix, inner), RIGHT: (right[0], right[1:])}
        return {
            name: (at, (tuple(x for x in terms[at] if x not in distinct(*axes)), *axes))
            for name, (at, axes) in named.items()
        }

    @property
    def scales(self) -> list[int]:
        return [at for at in range(self.output) if at not in (at for at, _ in self.tensors.values())]

    def _chooser(self, name: str) -> Term:
        """The labels that choose one of a tensor's rows or matrices."""
        return self.tensors[name][1][0]

    @functools.cached_property
    def _target(self) -> Term:
        return self._chooser(RIGHT if self.form == RIGHT else MATRIX)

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
    def work(self) -> Work:
        dtypes = [*self.problem.dtypes[: self.output], self.problem.result.dtype]
        names = {name: dtypes[at].name for name, (at, _) in self.tensors.items()}
        rows = volume(self.rows, self.sizes)
        return Work(
            self.form,
            rows,
            *(volume(self._chooser(name), self.sizes) for name in ("left", MATRIX, RIGHT)),
            *(volume(self.tensors[name][1][1], self.sizes) for name in ("left", RIGHT)),
            dtypes=names | {"total": np.result_type(*map(accumulator_dtype, dtypes)).name},
            is_scaled=bool(self.scales) and self.form != SCORE,
            is_transposed=self._is_transposed and self.form == RIGHT,
            pooled=rows // volume(self._target, self.sizes) * self._is_in_order,
        )

    def shape(self, name: str) -> list[int]:
        return [volume(axis, self.sizes) for axis in self.tensors[name][1]]

    def labels(self, name: str) -> Term:
        return distinct(*self.tensors[name][1])

    def operands(self, factors: Sequence[Any], indices: Sequence[Any]) -> dict[str, jax.Array]:
        """All but the table. Only a tensor whose features are not innermost is copied."""
        spec, shape = self.problem.spec, [self.sizes[label] for label in self.rows]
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

        group = numbered(self._chooser(MATRIX))
        for index in spec.indices:
            group = jnp.where((at[index.label] >= 0) & (at[index.label] < index.classes), group, PADDING)
        numbers = {"left_row": numbered(self._chooser("left")), "group": group}
        numbers["right_row"] = numbered(self._chooser(RIGHT))
        if self.work.is_scaled:
            numbers["scale"] = functools.reduce(jnp.multiply, map(scale, self.scales))
        return {name: array.ravel() for name, array in numbers.items()} | {
            name: align(factors[position], spec.factors[position], self.labels(name)).reshape(
                self.shape(name)
            )
            for name, (position, _) in self.tensors.items()
            if position != self.output
        }
