"""Gather, combine and reduce in Triton. The kernels of scatter take these rows in place of stored ones."""

import triton
import triton.language as tl

from jaxops._backends.triton.library import offsets_of
from jaxops._backends.triton.rows.kernels import jaxops_scatter_atomic, jaxops_scatter_sorted, position
from jaxops._backends.triton.sparse.access import along, load_indices, row_offsets, start_of
from jaxops._backends.triton.sparse.terms import joined, reduced, term_of


@triton.jit
def _products(
    source: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    depth: tl.tensor,
    P: tl.constexpr,
    SHARING: tl.constexpr,
) -> tl.tensor:
    """With `SHARING`, a factor that is the same in all rows is loaded once. There must be no indices."""
    chosen, live = load_indices(source[1], row, depth, P.depth, P.indices)
    factors = ()  # type: tuple
    for f in tl.static_range(len(P.factors)):
        own = tl.zeros((1,), tl.int32) if SHARING and len(P.factors[f].row) == 0 else row
        offsets = row_offsets(chosen, own, P.factors[f])
        offsets, mask = along(offsets, own >= 0, column, P.width, P.factors[f].column, P.factors[f].wide)
        offsets, mask = along(offsets, mask, depth, P.depth, P.factors[f].depth, P.factors[f].wide)
        start = start_of(source[0], P.factors[f])
        if len(P.factors[f].batch) > 0:
            start += offsets_of(source[2], P.factors[f].batch, P.factors[f].wide)
        factors = factors + (tl.load(start + offsets, mask),)  # noqa: RUF005
    term = term_of(factors, P.rule.body).to(P.rule.dtype)
    return tl.where(
        live & (depth < P.depth) & (column >= 0), term, tl.full((1,), P.rule.identity, P.rule.dtype)
    )


@triton.jit
def sums_of_products(
    source: tl.tuple, row: tl.tensor, column: tl.tensor, mask: tl.tensor, P: tl.constexpr, TOTAL: tl.constexpr
) -> tl.tensor:
    """`source` holds the factors, the indices and any batch. Rows past the end repeat the first, unused."""
    row = tl.expand_dims(tl.where(row < P.length, row, 0), -1)
    if P.depth == 1 or (P.depth_tile == 1 and len(P.indices) == 0):
        first = tl.zeros((), tl.int32)
        # Loads of a whole tile make Triton give each thread a patch of it, and not one long column.
        total = _products(source, row, column, first, P, False)
        for step in range(1, P.depth):
            total = joined(total, _products(source, row, column, first + step, P, True), P.rule)
    else:
        row, depth = tl.expand_dims(row, -1), tl.arange(0, P.depth_tile)
        terms = _products(source, row, column[:, None], depth, P, False)
        for start in range(P.depth_tile, P.depth, P.depth_tile):
            terms = joined(terms, _products(source, row, column[:, None], start + depth, P, False), P.rule)
        total = reduced(terms, P.rule)
    return total.to(TOTAL)


# jax-triton takes no tuples of buffers, so each kernel names four of factors and four of indices.
# fmt: off
@triton.jit
def jaxops_products(
    f0: tl.tensor, f1: tl.tensor, f2: tl.tensor, f3: tl.tensor,
    i0: tl.tensor, i1: tl.tensor, i2: tl.tensor, i3: tl.tensor,
    out: tl.tensor, OUT: tl.constexpr, VALUES: tl.constexpr, TILE: tl.constexpr, TOTAL: tl.constexpr,
) -> None:
    chunk, column = position(TILE.width, TILE.columns)
    batch = tl.zeros((), tl.int32)
    if len(OUT.batch) > 0:
        chunks: tl.constexpr = (VALUES.length + TILE.rows - 1) // TILE.rows
        batch, chunk = chunk // chunks, chunk % chunks
        out += offsets_of(batch, OUT.batch, OUT.wide)
    row = chunk * TILE.rows + tl.arange(0, TILE.rows)
    mask = (row < VALUES.length)[:, None] & (column < TILE.width)
    total = sums_of_products(((f0, f1, f2, f3), (i0, i1, i2, i3), batch), row, column, mask, VALUES, TOTAL)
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
