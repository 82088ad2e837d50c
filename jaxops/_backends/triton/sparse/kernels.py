"""Gather, multiply and sum in Triton. The kernels of scatter take these rows in place of stored ones."""

import triton
import triton.language as tl

from jaxops._backends.triton.library import offsets_of
from jaxops._backends.triton.rows.kernels import jaxops_scatter_atomic, jaxops_scatter_sorted, position
from jaxops._backends.triton.sparse.access import along, load_indices, row_offsets, start_of


@triton.jit
def _products(
    source: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    depth: tl.tensor,
    P: tl.constexpr,
    TOTAL: tl.constexpr,
) -> tl.tensor:
    chosen, live = load_indices(source[1], row, depth, P.depth, P.indices)
    product = tl.full(row.shape, 1, TOTAL)
    for f in tl.static_range(len(P.factors)):
        offsets = row_offsets(chosen, row, P.factors[f])
        offsets, mask = along(offsets, row >= 0, column, P.width, P.factors[f].column, P.factors[f].wide)
        offsets, mask = along(offsets, mask, depth, P.depth, P.factors[f].depth, P.factors[f].wide)
        product = product * tl.load(start_of(source[0], P.factors[f]) + offsets, mask).to(TOTAL)
    return tl.where(live & (depth < P.depth) & (column >= 0), product, 0)


@triton.jit
def sums_of_products(
    source: tl.tuple, row: tl.tensor, column: tl.tensor, mask: tl.tensor, P: tl.constexpr, TOTAL: tl.constexpr
) -> tl.tensor:
    """`source` holds the factors and the indices. Rows past the end repeat the first, and are never used."""
    row = tl.expand_dims(tl.where(row < P.length, row, 0), -1)
    if P.depth == 1:
        total = _products(source, row, column, tl.zeros((), tl.int32), P, TOTAL)
    else:
        row, depth = tl.expand_dims(row, -1), tl.arange(0, P.depth_tile)
        terms = _products(source, row, column[:, None], depth, P, TOTAL)
        for start in range(P.depth_tile, P.depth, P.depth_tile):
            terms += _products(source, row, column[:, None], start + depth, P, TOTAL)
        total = tl.sum(terms, -1)
    return total


# jax-triton takes no tuples of buffers, so each kernel names four of factors and four of indices.
# fmt: off
@triton.jit
def jaxops_products(
    f0: tl.tensor, f1: tl.tensor, f2: tl.tensor, f3: tl.tensor,
    i0: tl.tensor, i1: tl.tensor, i2: tl.tensor, i3: tl.tensor,
    out: tl.tensor, OUT: tl.constexpr, VALUES: tl.constexpr, TILE: tl.constexpr, TOTAL: tl.constexpr,
) -> None:
    chunk, column = position(TILE.width, TILE.columns)
    row = chunk * TILE.rows + tl.arange(0, TILE.rows)
    mask = (row < VALUES.length)[:, None] & (column < TILE.width)
    total = sums_of_products(((f0, f1, f2, f3), (i0, i1, i2, i3)), row, column, mask, VALUES, TOTAL)
    offsets = offsets_of(row, OUT.row, OUT.wide)[:, None] + offsets_of(column, OUT.column, OUT.wide)
    tl.store(out + offsets, total.to(out.dtype.element_ty), mask)


@triton.jit
def jaxops_products_atomic(
    f0: tl.tensor, f1: tl.tensor, f2: tl.tensor, f3: tl.tensor,
    i0: tl.tensor, i1: tl.tensor, i2: tl.tensor, i3: tl.tensor,
    keys: tl.tensor, order: tl.tensor, old: tl.tensor, x: tl.tensor,
    LOAD: tl.constexpr, X: tl.constexpr, VALUES: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
    TOTAL: tl.constexpr,
) -> None:
    source = (f0, f1, f2, f3), (i0, i1, i2, i3)
    jaxops_scatter_atomic(source, keys, order, old, x, LOAD, X, VALUES, TILE, STEP, TOTAL)


@triton.jit
def jaxops_products_sorted(
    f0: tl.tensor, f1: tl.tensor, f2: tl.tensor, f3: tl.tensor,
    i0: tl.tensor, i1: tl.tensor, i2: tl.tensor, i3: tl.tensor,
    seconds: tl.tensor, keys: tl.tensor, order: tl.tensor, old: tl.tensor, x: tl.tensor,
    edge_keys: tl.tensor, edges: tl.tensor, edge_seconds: tl.tensor,
    LOAD: tl.constexpr, X: tl.constexpr, VALUES: tl.constexpr, EDGES: tl.constexpr, TILE: tl.constexpr,
    STEP: tl.constexpr, TOTAL: tl.constexpr, SECOND: tl.constexpr,
) -> None:
    jaxops_scatter_sorted(
        ((f0, f1, f2, f3), (i0, i1, i2, i3)), seconds, keys, order, old, x, edge_keys, edges, edge_seconds,
        LOAD, X, VALUES, EDGES, TILE, STEP, TOTAL, SECOND,
    )
# fmt: on
