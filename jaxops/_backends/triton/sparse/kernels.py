"""Gather, combine and reduce in Triton. The kernels of scatter take these rows in place of stored ones."""

import triton
import triton.language as tl

from jaxops._backends.triton.library import offsets_of
from jaxops._backends.triton.rows.kernels import position
from jaxops._backends.triton.sparse.access import along, load_indices, row_offsets


@triton.jit
def _terms(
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
        start = source[0][f]
        if len(P.factors[f].batch) > 0:
            start += offsets_of(source[2], P.factors[f].batch, P.factors[f].wide)
        factors = factors + (tl.load(start + offsets, mask),)  # noqa: RUF005
    term = P.body.term(factors).to(P.rule.dtype)
    return tl.where(
        live & (depth < P.depth) & (column >= 0), term, tl.full((1,), P.rule.identity, P.rule.dtype)
    )


@triton.jit
def _reduced_terms(source: tl.tuple, row: tl.tensor, column: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """`source` holds the factors, the indices and any batch. Rows past the end repeat the first, unused."""
    row = tl.expand_dims(tl.where(row < P.length, row, 0), -1)
    if P.depth == 1 or (P.depth_tile == 1 and len(P.indices) == 0):
        first = tl.zeros((), tl.int32)
        # Loads of a whole tile make Triton give each thread a patch of it, and not one long column.
        total = _terms(source, row, column, first, P, False)
        for step in range(1, P.depth):
            total = P.rule.reducer.combine(total, _terms(source, row, column, first + step, P, True))
    else:
        row, column, depth = tl.expand_dims(row, -1), column[:, None], tl.arange(0, P.depth_tile)
        terms = _terms(source, row, column, depth, P, False)
        for start in range(P.depth_tile, P.depth, P.depth_tile):
            terms = P.rule.reducer.combine(terms, _terms(source, row, column, start + depth, P, False))
        total = tl.reduce(terms, -1, P.rule.reducer.combine)
    return total


@triton.jit
def computed_rows(
    source: tl.tuple, row: tl.tensor, column: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """The `LOAD` of a scatter whose rows are never stored."""
    return _reduced_terms(source, row, column, S.entries)


@triton.jit
def jaxops_products(
    source: tl.tuple, out: tl.tensor, OUT: tl.constexpr, P: tl.constexpr, TILE: tl.constexpr
) -> None:
    chunk, column = position(TILE)
    batch = tl.zeros((), tl.int32)
    if len(OUT.batch) > 0:
        chunks: tl.constexpr = (P.length + TILE.rows - 1) // TILE.rows
        batch, chunk = chunk // chunks, chunk % chunks
        out += offsets_of(batch, OUT.batch, OUT.wide)
    row = chunk * TILE.rows + tl.arange(0, TILE.rows)
    mask = (row < P.length)[:, None] & (column < TILE.width)
    total = _reduced_terms((source[0], source[1], batch), row, column, P)
    offsets = offsets_of(row, OUT.row, OUT.wide)[:, None] + offsets_of(column, OUT.column, OUT.wide)
    tl.store(out + offsets, total.to(P.total).to(out.dtype.element_ty), mask)
