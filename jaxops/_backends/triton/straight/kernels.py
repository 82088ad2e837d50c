"""Walk the rows of a written-out nest in Triton. `W` is a `launches.Walk`.

A tile has one axis, and what all its lanes share is a scalar. Triton then has no layouts to convert between.
"""

import triton
import triton.language as tl

from jaxops._backends.triton.library import load_keys, offsets_of
from jaxops._backends.triton.sparse.access import along, load_indices, row_offsets


@triton.jit
def _digit(lane: tl.tensor, STEP: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    return lane // STEP % SIZE if SIZE > 1 else tl.zeros((), tl.int32)


@triton.jit
def _position(W: tl.constexpr, SUMMED: tl.constexpr) -> tuple:
    """Each lane's chunk, column and term, where `SUMMED` lanes share a result."""
    lane = tl.arange(0, W.streams * W.columns * SUMMED)
    blocks: tl.constexpr = (W.width + W.columns - 1) // W.columns
    chunk = tl.program_id(0) // blocks * W.streams + _digit(lane, W.columns * SUMMED, W.streams)
    column = tl.program_id(0) % blocks * W.columns + _digit(lane, SUMMED, W.columns)
    return chunk, column, _digit(lane, 1, SUMMED)


@triton.jit
def _factors(
    buffers: tl.tuple,
    chosen: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    start: tl.tensor,
    term: tl.tensor,
    W: tl.constexpr,
) -> tuple:
    # An aligned 0 that no compiler sees through. It would load a whole table before the loop, and spill.
    drift = tl.program_id(1) * start * 16
    pointers = ()  # type: tuple
    masks = ()  # type: tuple
    for f in tl.static_range(len(W.factors)):
        own = row if len(W.factors[f].row) > 0 else tl.zeros((), tl.int32)
        offsets = row_offsets(chosen, own, W.factors[f]) + drift
        offsets, mask = along(offsets, start >= 0, column, W.width, W.factors[f].column, W.factors[f].wide)
        offsets, mask = along(offsets, mask, start + term, W.depth, W.factors[f].depth, W.factors[f].wide)
        pointers = pointers + (buffers[f] + offsets,)  # noqa: RUF005
        masks = masks + (mask,)  # noqa: RUF005  (Triton has no unpacking)
    return pointers, masks


@triton.jit
def _run_at(keys: tl.tensor, chunk: tl.tensor, step: tl.tensor, W: tl.constexpr) -> tuple:
    """The key of a chunk's row, and whether no more of its run follows in this chunk."""
    rank = chunk * W.steps + step
    if keys is None:
        key, ends = tl.where(rank < W.length, rank, -1), rank >= 0
    else:
        key = load_keys(keys, rank, rank < W.length, W.out.length)
        ends = (key != load_keys(keys, rank + 1, rank + 1 < W.length, W.out.length)) | (step == W.steps - 1)
    return key, ends


@triton.jit
def _write(
    totals: tl.tuple,
    keys: tl.tensor,
    out: tl.tensor,
    heads: tl.tensor,
    step: tl.tensor,
    GROUP: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """The totals of the runs that end here. A run begins in just one chunk, unless it is a chunk's first."""
    chunk, column, _ = _position(W, 1)
    key, ends = _run_at(keys, chunk, step, W)
    lanes = tl.zeros((W.streams * W.columns,), tl.int32)
    ends = ends & (column + lanes < W.width)
    out += offsets_of(key, W.out.row, W.out.wide) + offsets_of(column, W.out.column, W.out.wide) + lanes
    is_out = ends & (key >= 0)
    if heads is not None:
        is_head = key == _run_at(keys, chunk, tl.zeros((), tl.int32), W)[0]
        is_out, is_head = is_out & ~is_head, ends & is_head & (chunk < W.heads.length)
        heads += offsets_of(chunk, W.heads.row, W.heads.wide) + column + lanes
    for at in tl.static_range(len(totals)):
        total = totals[at]
        if W.terms > 1:
            total = tl.reduce(tl.reshape(total, (W.streams * W.columns, W.terms)), -1, W.rule.reducer.combine)
        total = total.to(out.dtype.element_ty)
        if W.atomic:
            tl.atomic_add(out + W.places[GROUP][at], total, is_out, sem="relaxed")
        else:
            tl.store(out + W.places[GROUP][at], total, is_out)
        if heads is not None:
            tl.store(heads + W.head_places[GROUP][at], total, is_head)


@triton.jit
def _walk(
    source: tl.tuple,
    keys: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    heads: tl.tensor,
    GROUP: tl.constexpr,
    W: tl.constexpr,
) -> None:
    chunk, column, term = _position(W, W.terms)
    zero = tl.zeros((), tl.int32)
    identity = tl.full((W.streams * W.columns * W.terms,), W.rule.identity, W.rule.dtype)
    totals = ()  # type: tuple
    for _ in tl.static_range(len(W.places[GROUP])):
        totals = totals + (identity,)  # noqa: RUF005
    for step in range(W.steps):
        rank = chunk * W.steps + step
        row = tl.where(rank < W.length, rank, 0)
        if order is not None:
            row = tl.load(order + row)
        for start in range(0, W.depth, W.terms):
            chosen, live = load_indices(source[1], row, start + term, W.depth, W.indices)
            live = live & (start + term < W.depth)
            pointers, masks = _factors(source[0], chosen, row, column, zero + start, term, W)
            values = W.body.terms(pointers, masks, GROUP)
            grown = ()  # type: tuple
            for at in tl.static_range(len(totals)):
                value = tl.where(live, values[at].to(W.rule.dtype), identity)
                grown = grown + (W.rule.reducer.combine(totals[at], value),)  # noqa: RUF005
            totals = grown
        _write(totals, keys, out, heads, zero + step, GROUP, W)
        ends = _run_at(keys, chunk, zero + step, W)[1]
        kept = ()  # type: tuple
        for at in tl.static_range(len(totals)):
            kept = kept + (tl.where(ends, identity, totals[at]),)  # noqa: RUF005
        totals = kept


@triton.jit
def jaxops_straight(
    source: tl.tuple, keys: tl.tensor, order: tl.tensor, out: tl.tensor, heads: tl.tensor, W: tl.constexpr
) -> None:
    """Without `keys` each row has a place of its own. With `heads`, each chunk's first run goes there."""
    for group in tl.static_range(len(W.places)):
        _walk(source, keys, order, out, heads, group, W)
