"""The sequences of launches that make up a written-out nest."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._backends.common.nest_layout import Access
from jaxops._backends.triton.launch import KERNEL_FLOATS, Launch, Launcher
from jaxops._backends.triton.rows.launches import (
    ATOMICS,
    RUNS,
    STORES,
    Scattering,
    loadable,
    sorted_in_blocks,
    total_dtype,
)
from jaxops._backends.triton.rows.layout import KeyedRows, Rows, dense_rows
from jaxops._backends.triton.rows.tiling import edge_tiles
from jaxops._backends.triton.source import of_pointers
from jaxops._backends.triton.sparse.launches import Rule, rule_of
from jaxops._backends.triton.straight.layout import StraightLayout
from jaxops._backends.triton.straight.tiling import StraightTiles
from jaxops._core.arrays import cast, ceil_div
from jaxops._core.operation import Problem
from jaxops._ir.nest import Nest, Old
from jaxops._ir.types import ArrayType

RUNS_BY_ATOMICS = "reduce runs, then atomics"
BY_ATOMICS = (ATOMICS, RUNS_BY_ATOMICS)


class Walk(NamedTuple):
    factors: tuple[Access, ...]
    indices: tuple[Access, ...]
    length: int
    width: int
    depth: int
    streams: int
    columns: int
    terms: int
    steps: int
    body: Any
    rule: Rule
    out: Rows
    places: tuple[tuple[int, ...], ...]  # for each group, the offset of each result in a row of `out`
    heads: Rows  # one for each chunk
    head_places: tuple[tuple[int, ...], ...]
    atomic: bool


def _walk(layout: StraightLayout, tiles: StraightTiles) -> Walk:
    nest, axes = layout.problem.spec, layout.axes
    length, width, depth, _ = axes.counts

    def places(term: Any) -> tuple[tuple[int, ...], ...]:
        offsets = iter(layout.offsets(term, layout.places))
        return tuple(tuple(itertools.islice(offsets, len(body.results))) for body in layout.groups)

    head = (*layout.block, *axes.column)
    reads = [(at, layout.offsets(nest.factors[at], [position])[0]) for at, position in layout.written.reads]
    return Walk(
        tuple(map(axes.access, nest.factors)),
        axes.indices,
        *(length, width, depth, tiles.streams, tiles.columns, tiles.terms, tiles.steps),
        of_pointers(layout.groups, reads),
        rule_of(nest, total_dtype(nest.dtype), tiles.steps * ceil_div(depth, tiles.terms)),
        layout.output_rows(axes.column),
        places(layout.output),
        dense_rows(ceil_div(length, tiles.steps), axes.size(head)),
        places(head),
        tiles.method in BY_ATOMICS,
    )


def _with_heads(layout: StraightLayout, launcher: Launcher, out: Any, heads: Any, keys: Any) -> jax.Array:
    """Reduce the first run of each chunk into the rest, in a fixed order."""
    ordering, rows = layout.rest.ordering, dense_rows(*heads.shape)
    whole = layout.output_rows((*layout.block, *layout.axes.column))
    keyed = KeyedRows(ordering.space, ordering.entries, heads.shape[1], whole, rows, 0, heads.dtype.itemsize)
    nest = dataclasses.replace(layout.problem.spec, old=Old.COMBINED)
    return Scattering(nest, keyed, edge_tiles(RUNS, *heads.shape), launcher).stored_by_runs(out, heads, keys)


def run_straight(problem: Problem[Nest], tiles: StraightTiles, launcher: Launcher, *given: Any) -> jax.Array:
    from jaxops._backends.triton.straight.kernels import jaxops_straight

    nest, layout = problem.spec, StraightLayout(problem)
    axes, ordering, total = layout.axes, layout.rest.ordering, total_dtype(nest.dtype)
    factors, indices, orders = axes.spec.unpack(layout.written.operands(given))
    walk, shape = _walk(layout, tiles), tuple(layout.sizes[label] for label in layout.output)
    source, constants = (tuple(map(loadable, factors)), tuple(indices)), {"W": walk}

    def launch(dtype: np.dtype, heads: ArrayType | None, keys: Any, order: Any, *old: Any) -> Any:
        programs, outputs = tiles.programs(walk.length, walk.width), (ArrayType(shape, dtype), heads)
        own = Launch(
            jaxops_straight, programs, outputs, constants, 1, in_place=bool(old), fuses=nest.is_product
        )
        return launcher(own, [source, keys, order, *old])

    if tiles.method == STORES:
        out, _ = launch(nest.dtype if nest.dtype in KERNEL_FLOATS else total, None, None, None)
        return layout.spread(cast(out, nest.dtype))
    keys, order = (
        sorted_in_blocks(ordering.keys(indices))
        if tiles.method == ATOMICS
        else ordering.in_order(indices, orders)
    )
    heads = ArrayType((walk.heads.length, axes.size((*layout.block, *axes.column))), total)
    blank = jnp.full(shape, nest.empty.astype(total))
    out, heads = launch(total, None if walk.atomic else heads, keys, order, blank)
    if not walk.atomic:
        out = _with_heads(layout, launcher, out, heads, keys[:: tiles.steps])
    return layout.spread(cast(out, nest.dtype))
