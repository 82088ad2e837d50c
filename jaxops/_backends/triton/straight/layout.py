"""A written-out nest as the kernels see it: rows of channels, with several results for each."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._backends.common.nest_layout import Axes, ProductLayout
from jaxops._backends.common.unrolling import Position, Read, Unrolled, unrolled
from jaxops._backends.triton.rows.launches import total_dtype
from jaxops._backends.triton.rows.layout import Rows, rows_of
from jaxops._core.arrays import align, ceil_div
from jaxops._core.operation import Problem
from jaxops._ir.axes import strides_of
from jaxops._ir.body import Body, Ops
from jaxops._ir.labels import Label, Term, volume
from jaxops._ir.nest import Nest

PLACE = "place"  # the label along which the results lie, where they leave gaps in the output
MOST_RESULTS = 32  # that a lane holds at once


def _most_alive(body: Body) -> int:
    """The values that are held at once, if each result has a running total of its own."""
    last_use = {at: user for user, op in enumerate(body.ops) for at in op.arguments}
    results, alive, most = set(body.results), set[int](), 0
    for at, op in enumerate(body.ops):
        alive |= {at} - results
        most = max(most, len(alive))
        alive -= {x for x in op.arguments if last_use[x] == at}
    return most + len(body.results)


@dataclasses.dataclass(frozen=True)
class StraightLayout:
    problem: Problem[Nest]

    @functools.cached_property
    def written(self) -> Unrolled:
        if (written := unrolled(self.problem)).places:
            return written
        nest = self.problem.spec
        rest = dataclasses.replace(self.problem, spec=dataclasses.replace(nest, body=nest.body.plain))
        return written._replace(
            rest=rest, reads=[Read(at, ()) for at in range(len(nest.factors))], places=[()]
        )

    @functools.cached_property
    def rest(self) -> ProductLayout:
        return ProductLayout(self.written.rest)

    @functools.cached_property
    def sizes(self) -> dict[Label, int]:
        return self.problem.sizes | {PLACE: len(self.written.places)}

    @functools.cached_property
    def axes(self) -> Axes:
        """They give the accesses of the arrays as they are stored, with the written-out labels."""
        return dataclasses.replace(self.rest.axes, sizes=self.sizes)

    @functools.cached_property
    def groups(self) -> list[Body]:
        """The results in as few groups as fit the registers. Each group takes a walk of its own."""
        body = self.written.rest.spec.body
        count = len(body.results)
        each = ceil_div(count, ceil_div(count, MOST_RESULTS))
        return [Ops(body.ops).finished(*body.results[at : at + each]) for at in range(0, count, each)]

    @property
    def registers(self) -> int:
        """About how many a channel needs."""
        dtypes = {op.dtype for op in self.written.rest.spec.body.ops}
        return (
            max(map(_most_alive, self.groups)) * max(total_dtype(jnp.dtype(x)).itemsize for x in dtypes) // 4
        )

    @property
    def _has_gaps(self) -> bool:
        return len(self.written.places) < volume(self.written.block, self.sizes)

    @property
    def block(self) -> Term:
        return (PLACE,) if self._has_gaps else self.written.block

    @property
    def places(self) -> Sequence[Position]:
        """Of each result, along `block`."""
        return [((PLACE, at),) for at in range(self.sizes[PLACE])] if self._has_gaps else self.written.places

    @property
    def output(self) -> Term:
        """The labels of what a kernel writes."""
        return (PLACE, *self.axes.spec.output) if self._has_gaps else self.problem.spec.output

    def offsets(self, term: Term, positions: Sequence[Position]) -> list[int]:
        strides = strides_of(term, self.sizes)
        return [sum(count * strides[label] for label, count in position) for position in positions]

    def output_rows(self, columns: Term) -> Rows:
        """One for each key, or else for each row of the walk."""
        rows = self.rest.ordering.space.labels if self.rest.rows_meet else self.axes.row
        return rows_of(self.output, self.sizes, rows, columns)

    def spread(self, results: Any) -> jax.Array:
        """The whole output, from what a kernel wrote."""
        if not self._has_gaps:
            return results
        nest, term = self.problem.spec, (*self.written.block, *self.axes.spec.output)
        blank = jnp.full([self.sizes[label] for label in term], nest.empty)
        counts = np.array([[count for _, count in place] for place in self.written.places], np.int32)
        return align(blank.at[tuple(counts.T)].set(results, unique_indices=True), term, nest.output)
