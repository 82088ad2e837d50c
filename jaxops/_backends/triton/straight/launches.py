"""The sequences of launches that make up a written-out nest."""

import dataclasses
import itertools
from collections.abc import Sequence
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
    sorted_in_blocks,
    total_dtype,
)
from jaxops._backends.triton.rows.layout import KeyedRows, Rows, dense_rows
from jaxops._backends.triton.rows.tiling import edge_tiles
from jaxops._backends.triton.sparse.launches import Rule, rule_of
from jaxops._backends.triton.sparse.packing import packed
from jaxops._backends.triton.straight.layout import StraightLayout
from jaxops._backends.triton.straight.tiling import StraightTiles
from jaxops._core.arrays import cast, ceil_div
from jaxops._core.operation import Problem
from jaxops._ir.nest import Nest, Old
from jaxops._ir.types import ArrayType

FACTOR_POINTERS = 8
RUNS_BY_ATOMICS = "reduce runs, then atomics"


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
    rule: Rule
    out: Rows
    places: tuple[tuple[int, ...], ...]  # for each group, the offset of each result in a row of `out`
    heads: Rows  # one for each chunk
    head_places: tuple[tuple[int, ...], ...]
    sink: str = "store"  # or "atomic", or "heads"
    ordered: bool = False  # rows are reached through a sort's order


def _walk(
    layout: StraightLayout, tiles: StraightTiles, factors: tuple[Access, ...], indices: tuple[Access, ...]
) -> Walk:
    nest, axes = layout.problem.spec, layout.axes
    length, width, depth = map(axes.size, (axes.row, axes.column, axes.depth))

    def places(term: Any) -> tuple[tuple[int, ...], ...]:
        offsets = iter(layout.offsets(term, layout.places))
        return tuple(tuple(itertools.islice(offsets, len(body.results))) for body in layout.groups)

    head = (*layout.block, *axes.column)
    return Walk(
        *(factors, indices, length, width, depth, tiles.streams, tiles.columns, tiles.terms, tiles.steps),
        rule_of(nest, total_dtype(nest.dtype), tiles.steps * ceil_div(depth, tiles.terms)),
        layout.output_rows(axes.column),
        places(layout.output),
        dense_rows(ceil_div(length, tiles.steps), axes.size(head)),
        places(head),
    )


def _with_heads(layout: StraightLayout, launcher: Launcher, out: Any, heads: Any, keys: Any) -> jax.Array:
    """Reduce the first run of each chunk into the rest, in a fixed order."""
    ordering, rows = layout.rest.ordering, dense_rows(*heads.shape)
    whole = layout.output_rows((*layout.block, *layout.axes.column))
    keyed = KeyedRows(ordering.space, ordering.entries, heads.shape[1], whole, rows, 0, heads.dtype.itemsize)
    nest = dataclasses.replace(layout.problem.spec, old=Old.COMBINED)
    return Scattering(nest, keyed, edge_tiles(RUNS, *heads.shape), launcher).stored_by_runs(out, heads, keys)


def _function(layout: StraightLayout) -> Any:
    from jaxops._backends.triton.straight.source import function_of

    terms, reads = layout.problem.spec.factors, layout.written.reads
    return function_of(layout.groups, [(at, layout.offsets(terms[at], [x])[0]) for at, x in reads])


def run_straight(problem: Problem[Nest], tiles: StraightTiles, launcher: Launcher, *given: Any) -> jax.Array:
    from jaxops._backends.triton.straight import kernels

    nest, layout = problem.spec, StraightLayout(problem)
    axes, ordering, total = layout.axes, layout.rest.ordering, total_dtype(nest.dtype)
    factors, indices, orders = axes.spec.unpack(layout.written.operands(given))
    data = packed(factors, list(map(axes.access, nest.factors)), FACTOR_POINTERS)
    chosen = packed(indices, axes.indices)
    walk = _walk(layout, tiles, data.accesses, chosen.accesses)
    shape = tuple(layout.sizes[label] for label in layout.output)

    def launch(kernel: Any, dtype: np.dtype, inputs: Sequence[Any] = (), *more: Any, **fields: Any) -> Any:
        constants = {"TERMS": _function(layout), "W": walk._replace(**fields)}
        programs, outputs = tiles.programs(walk.length, walk.width), (ArrayType(shape, dtype), *more)
        own = Launch(kernel, programs, outputs, constants, 1, in_place=bool(inputs), fuses=nest.is_product)
        return launcher(own, [*data.buffers, *chosen.buffers, *inputs])

    if tiles.method == STORES:
        (out,) = launch(kernels.jaxops_straight, nest.dtype if nest.dtype in KERNEL_FLOATS else total)
        return layout.spread(cast(out, nest.dtype))
    keys, order = (
        sorted_in_blocks(ordering.keys(indices))
        if tiles.method == ATOMICS
        else ordering.in_order(indices, orders)
    )
    inputs, ordered = [keys, order, jnp.full(shape, nest.empty.astype(total))], order is not None
    if tiles.method in (ATOMICS, RUNS_BY_ATOMICS):
        (out,) = launch(kernels.jaxops_straight_atomic, total, inputs, sink="atomic", ordered=ordered)
    else:
        scratch = ArrayType((walk.heads.length, axes.size((*layout.block, *axes.column))), total)
        out, heads = launch(
            kernels.jaxops_straight_sorted, total, inputs, scratch, sink="heads", ordered=ordered
        )
        out = _with_heads(layout, launcher, out, heads, keys[:: tiles.steps])
    return layout.spread(cast(out, nest.dtype))
