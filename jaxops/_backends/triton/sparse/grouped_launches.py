"""Launch the kernels for matrix work."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._backends.common.nest_layout import Access, Axes
from jaxops._backends.common.ordering import Ordering, Pieces
from jaxops._backends.triton.launch import Launch, Launcher, triton_dtype
from jaxops._backends.triton.rows.launches import RUNS, SORTED_RUNS, Scattering, loadable
from jaxops._backends.triton.rows.layout import rows_by_key
from jaxops._backends.triton.rows.tiling import run_tilings
from jaxops._backends.triton.sparse.buckets import ordered_pieces
from jaxops._backends.triton.sparse.tiling import MATRICES, ROWS_BY_ATOMICS, ROWS_BY_SORTING, GroupedTiles
from jaxops._core.arrays import Labelled, cast, ceil_div, sum_to
from jaxops._core.operation import Problem
from jaxops._core.precision import Arithmetic, kernel_arithmetic
from jaxops._ir.labels import Label, Term, fresh_label
from jaxops._ir.nest import Index, Nest, Old
from jaxops._ir.patterns import Grouping
from jaxops._ir.types import ArrayType, accumulator_dtype

# A deterministic sum stores rows before it sorts them, this many elements at a time.
SLAB_ELEMENTS = 1 << 24


class MatmulTile(NamedTuple):
    rows: int
    depth: int
    columns: int


class Grouped(NamedTuple):
    left: Access
    matrix: Access
    right: Access
    scales: tuple[Access, ...]
    indices: tuple[Access, ...]
    out: Access  # of the rows that are written, or of the extra matrices
    batches: int
    depth: int
    width: int
    tile: MatmulTile
    factor: Any
    total: Any
    precision: str
    scores: bool
    atomic: bool
    to_slots: bool


@dataclasses.dataclass(frozen=True)
class GroupedLayout:
    problem: Problem[Nest]
    grouping: Grouping

    @functools.cached_property
    def ordering(self) -> Ordering:
        spec, sizes = self.problem.spec, self.problem.sizes
        return Ordering(spec, sizes, spec.tensors[self.grouping.matrix], self.grouping.rows)

    @functools.cached_property
    def axes(self) -> Axes:
        ordering, grouping = self.ordering, self.grouping
        return Axes(
            ordering.spec, ordering.sizes, ordering.entries, grouping.column, grouping.depth, grouping.batch
        )

    @property
    def output(self) -> int:
        return len(self.problem.spec.factors)

    @property
    def scales(self) -> list[int]:
        main = (self.grouping.left, self.grouping.matrix, self.grouping.right)
        return [at for at in range(self.output) if at not in main]

    @property
    def factors(self) -> tuple[int, int]:
        """The two tensors that meet on the tensor cores."""
        other = self.grouping.right if self.grouping.matrix == self.output else self.grouping.matrix
        return self.grouping.left, other

    @property
    def scores(self) -> bool:
        """Whether the output has a number for each row."""
        return self.output not in (self.grouping.matrix, self.grouping.right)

    @property
    def factor_dtypes(self) -> list[np.dtype]:
        return [self.problem.dtypes[at] for at in self.factors]

    @property
    def arithmetic(self) -> Arithmetic | str:
        return kernel_arithmetic(self.problem.spec.precision, self.factor_dtypes, self.problem.spec.dtype)


class _Launches:
    def __init__(
        self, layout: GroupedLayout, tiles: GroupedTiles, launcher: Launcher, operands: Sequence[Any]
    ) -> None:
        self.layout, self.tiles, self.launcher = layout, tiles, launcher
        self.spec = layout.problem.spec
        self.factors, self.indices, orders = self.spec.unpack(operands)
        self.order, self.pieces = ordered_pieces(
            layout.ordering, self.indices, orders, tiles.longest, launcher
        )
        arithmetic = layout.arithmetic
        assert isinstance(arithmetic, Arithmetic)
        self.arithmetic, self.total = arithmetic, accumulator_dtype(arithmetic.dtype)
        self.slot = fresh_label("slot", layout.axes.sizes)

    def _constants(self, out: Access) -> Grouped:
        layout, axes, tensors, tiles = self.layout, self.layout.axes, self.spec.tensors, self.tiles
        grouping, term = layout.grouping, layout.ordering.term
        by_key = dataclasses.replace(axes, row=tuple(term[axis] for axis, _ in layout.ordering.space.axes))
        return Grouped(
            axes.access(tensors[grouping.left]),
            by_key.access(term)._replace(steps=()),
            axes.access(tensors[grouping.right]),
            tuple(axes.access(tensors[at]) for at in layout.scales),
            axes.indices,
            out,
            batches=axes.size(axes.batch),
            depth=axes.size(axes.depth),
            width=axes.size(axes.column),
            tile=MatmulTile(tiles.rows, tiles.depth, tiles.columns),
            factor=triton_dtype(self.arithmetic.dtype),
            total=triton_dtype(self.total),
            precision=self.arithmetic.mode,
            scores=layout.scores,
            atomic=tiles.method == ROWS_BY_ATOMICS,
            to_slots=tiles.method == ROWS_BY_SORTING,
        )

    def _launch(self, pieces: jax.Array, outputs: Any, access: Access, *old: Any) -> Sequence[Any]:
        from jaxops._backends.triton.sparse.grouped_kernels import (
            jaxops_grouped_matrices,
            jaxops_grouped_rows,
        )

        tiles, grouping, grouped = self.tiles, self.layout.grouping, self._constants(access)
        kernel, blocks = jaxops_grouped_rows, 1 if grouped.scores else ceil_div(grouped.width, tiles.columns)
        if tiles.method == MATRICES:
            kernel, blocks = jaxops_grouped_matrices, blocks * ceil_div(grouped.depth, tiles.depth)
        tensors = (grouping.left, grouping.matrix, grouping.right, *self.layout.scales)
        factors = tuple(loadable(self.factors[at]) for at in tensors if at != self.layout.output)
        programs = len(pieces) * grouped.batches * blocks
        launch = Launch(kernel, programs, outputs, {"G": grouped}, tiles.warps, tiles.stages, bool(old))
        return self.launcher(launch, [factors, tuple(self.indices), self.order, pieces, *old])

    def _scratch(self, slots: int, window: Term) -> tuple[Term, ArrayType, Access]:
        term, sizes = (self.slot, *window), {**self.layout.axes.sizes, self.slot: slots}
        access = dataclasses.replace(self.layout.axes, sizes=sizes, row=(self.slot,)).access(term)
        return term, ArrayType(tuple(sizes[label] for label in term), self.total), access._replace(steps=())

    def _add(self, total: Any, rows: Labelled, at: dict[Label, Labelled], is_sorted: bool) -> jax.Array:
        """Add rows to the output at the positions given, with no atomics."""
        places = {label: at[label].array.ravel() for label in self.spec.output if label in at}
        indices = tuple(Index(label, (self.slot,), self.layout.axes.sizes[label]) for label in places)
        nest, sizes = (
            dataclasses.replace(self.spec, indices=indices, old=Old.COMBINED),
            {**self.layout.axes.sizes, self.slot: len(rows.array)},
        )
        layout = rows_by_key(
            nest, sizes, nest.place(nest.output, (self.slot,)), rows.term, rows.array.itemsize
        )
        method, words = RUNS if is_sorted else SORTED_RUNS, total.itemsize // 4
        scattering = Scattering(
            nest, layout, run_tilings(layout, method, words, self.tiles.gpu)[0], self.launcher
        )
        return scattering.stored_by_runs(
            total, rows.array, layout.space.keys(list(places.values()), layout.order)
        )

    def rows(self) -> jax.Array:
        shape = self.layout.problem.result.shape
        out = ArrayType(shape, self.total if self.tiles.method == ROWS_BY_ATOMICS else self.spec.dtype)
        return self._launch(self.pieces, (out,), self.layout.axes.access(self.spec.output), jnp.zeros(*out))[
            0
        ]

    def rows_by_sorting(self) -> jax.Array:
        axes, longest = self.layout.axes, self.tiles.longest
        window = axes.batch if self.layout.scores else (*axes.batch, *axes.column)
        count = len(self.pieces)
        slabs = ceil_div(count, max(SLAB_ELEMENTS // (longest * axes.size(window)), 1))
        term, scratch, access = self._scratch(ceil_div(count, slabs) * longest, window)
        kept = (self.slot, *(label for label in window if label in self.spec.output))

        def add_slab(total: jax.Array, pieces: Pieces) -> tuple[jax.Array, None]:
            at, _ = self.layout.ordering.of_pieces(pieces, longest, (), self.indices, self.order)
            (rows,) = self._launch(jnp.stack(pieces, -1), (scratch,), access)
            return self._add(total, Labelled(sum_to(rows, term, kept), kept), at, False), None

        zeros = jnp.zeros(self.layout.problem.result.shape, self.total)
        return lax.scan(add_slab, zeros, Pieces(*self.pieces.T).in_steps(ceil_div(count, slabs)))[0]

    def matrices(self) -> jax.Array:
        axes, result = self.layout.axes, self.layout.problem.result
        extras = len(self.pieces) - self.layout.grouping.groups
        term, extra, access = self._scratch(extras, (*axes.batch, *axes.depth, *axes.column))
        if not extras:
            return self._launch(self.pieces, (result, None, None), access)[0]
        outputs = (result._replace(dtype=self.total), extra, ArrayType((extras,), np.dtype("int32")))
        out, rest, owners = self._launch(self.pieces, outputs, access)
        return self._add(
            out, Labelled(rest, term), self.layout.ordering.of_groups(Labelled(owners, ())), True
        )


def run_grouped(layout: GroupedLayout, tiles: GroupedTiles, launcher: Launcher, *operands: Any) -> jax.Array:
    launches = _Launches(layout, tiles, launcher, operands)
    run = {MATRICES: launches.matrices, ROWS_BY_SORTING: launches.rows_by_sorting}.get(
        tiles.method, launches.rows
    )
    return cast(run(), layout.problem.spec.dtype)
