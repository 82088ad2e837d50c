"""The Triton kernels of gather and scatter."""

import triton
import triton.language as tl

from jaxops._backends.triton import reductions
from jaxops._backends.triton.library import load_keys, offsets_of
from jaxops._backends.triton.rows.runs import (
    chunks_of,
    empty_carry,
    last_row,
    row_numbers,
    scan_runs,
    scan_runs_of_pairs,
    tile_of_runs,
)


@triton.jit
def position(WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tuple:
    """This program's chunk of entries and its columns. Neighbouring programs share the entries."""
    blocks: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    return tl.program_id(0) // blocks, tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _pointers(array: tl.tensor, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    rows = offsets_of(row, ROWS.row, ROWS.wide) + ROWS.start
    return array + (tl.expand_dims(rows, -1) + offsets_of(column, ROWS.column, ROWS.wide))


@triton.jit
def stored_rows(
    array: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    ROWS: tl.constexpr,
    TOTAL: tl.constexpr,
) -> tl.tensor:
    """The `LOAD` of a plain scatter. Another may compute its rows, from any `updates` that it knows."""
    return tl.load(_pointers(array, row, column, ROWS), mask).to(TOTAL)


@triton.jit
def jaxops_gather(
    x: tl.tensor,
    keys: tl.tensor,
    fill: tl.tensor,
    out: tl.tensor,
    X: tl.constexpr,
    VALUES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    chunk, column = position(TILE.width, TILE.columns)
    entry = chunk * TILE.rows + tl.arange(0, TILE.rows)
    key = load_keys(keys, entry, entry < VALUES.length, X.length)
    found, in_width = (key >= 0)[:, None], (column < TILE.width)[None, :]
    values = tl.where(found, tl.load(_pointers(x, key, column, X), found & in_width), tl.load(fill))
    tl.store(_pointers(out, entry, column, VALUES), values, (entry < VALUES.length)[:, None] & in_width)


@triton.jit
def _write(places: tl.tensor, values: tl.tensor, mask: tl.tensor, STEP: tl.constexpr) -> None:
    """No other thread has these places."""
    if STEP.reads_x:
        values = getattr(reductions, STEP.reduction)(tl.load(places, mask).to(values.dtype), values)
    tl.store(places, values.to(places.dtype.element_ty), mask)


@triton.jit
def jaxops_scatter_unique(
    updates: tl.tensor,
    keys: tl.tensor,
    old: tl.tensor,
    x: tl.tensor,
    X: tl.constexpr,
    VALUES: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    TOTAL: tl.constexpr,
) -> None:
    chunk, column = position(TILE.width, TILE.columns)
    entry = chunk * TILE.rows + tl.arange(0, TILE.rows)
    key = load_keys(keys, entry, entry < VALUES.length, X.length)
    mask = (key >= 0)[:, None] & (column < TILE.width)[None, :]
    values = tl.load(_pointers(updates, entry, column, VALUES), mask)
    if STEP.reads_x:
        values = values.to(TOTAL)
    _write(_pointers(x, key, column, X), values, mask, STEP)


@triton.jit
def _ordered_bits(values: tl.tensor, BITS: tl.constexpr, REDUCTION: tl.constexpr) -> tl.tensor:
    """Integers in the order of the floats, with NaN at the end that wins."""
    highest: tl.constexpr = (1 << (BITS.primitive_bitwidth - 1)) - 1
    nans: tl.constexpr = (1 << (23 if BITS.primitive_bitwidth == 32 else 52)) - 1  # of each sign
    bits = values.to(BITS, bitcast=True)
    shift = tl.full(bits.shape, -nans if REDUCTION == "max" else nans, BITS)
    return tl.where(bits < 0, bits ^ highest, bits) + shift


@triton.jit
def jaxops_scatter_atomic(
    updates: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    old: tl.tensor,
    x: tl.tensor,
    LOAD: tl.constexpr,
    X: tl.constexpr,
    VALUES: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    TOTAL: tl.constexpr,
) -> None:
    """One atomic for each run of equal keys in a chunk."""
    group, column = position(TILE.width, TILE.columns)
    chunk, in_width = chunks_of(group, TILE), column < TILE.width
    carry = empty_carry(TILE, TOTAL)
    for step in range(TILE.steps):
        key, entry, begins, ends = tile_of_runs(keys, order, chunk, step, VALUES.length, X.length, TILE, True)
        values = LOAD(updates, entry, column, (key >= 0)[:, :, None] & in_width, VALUES, TOTAL)
        values = scan_runs(begins, values, carry, STEP.reduction)
        carry = last_row(values)
        places, mask = _pointers(x, key, column, X), ends[:, :, None] & in_width
        if STEP.reduction == "add":
            tl.atomic_add(places, values, mask, sem="relaxed")
        else:
            if TOTAL.is_floating():
                values = _ordered_bits(values, x.dtype.element_ty, STEP.reduction)
            if STEP.reduction == "min":
                tl.atomic_min(places, values, mask, sem="relaxed")
            else:
                tl.atomic_max(places, values, mask, sem="relaxed")


@triton.jit
def jaxops_scatter_sorted(
    updates: tl.tensor,
    seconds: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    old: tl.tensor,
    x: tl.tensor,
    edge_keys: tl.tensor,
    edges: tl.tensor,
    edge_seconds: tl.tensor,
    LOAD: tl.constexpr,
    X: tl.constexpr,
    VALUES: tl.constexpr,
    EDGES: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    TOTAL: tl.constexpr,
    SECOND: tl.constexpr,
) -> None:
    """Reduce each run of equal keys, with no atomics.

    A chunk's first and last runs may go on in its neighbours. Unless this is the final launch, they go
    to two rows of `edges`, which the next launch reduces in the same way.
    """
    group, column = position(TILE.width, TILE.columns)
    chunk, in_width = chunks_of(group, TILE), column < TILE.width
    start = chunk * (TILE.rows * TILE.steps)
    stop = start + (TILE.rows * TILE.steps - 1)
    first_key = load_keys(keys, start, start < VALUES.length, X.length)
    last_key = load_keys(keys, stop, stop < VALUES.length, X.length)
    carry = empty_carry(TILE, TOTAL)
    carry2 = empty_carry(TILE, SECOND)
    for step in range(TILE.steps):
        key, entry, begins, ends = tile_of_runs(
            keys, order, chunk, step, VALUES.length, X.length, TILE, STEP.ordered
        )
        present = (key >= 0)[:, :, None] & in_width
        values = LOAD(updates, entry, column, present, VALUES, TOTAL)
        if STEP.paired:
            if STEP.has_seconds:
                second = tl.load(_pointers(seconds, entry, column, VALUES), present)
            elif STEP.reduction == "exp":
                second = tl.full(values.shape, 1, SECOND)
            else:
                second = tl.broadcast_to((entry % STEP.per_batch)[:, :, None], values.shape)
            values, second = scan_runs_of_pairs(begins, values, second, carry, carry2, STEP.reduction)
            carry2 = last_row(second)
        else:
            values = scan_runs(begins, values, carry, STEP.reduction)
        carry = last_row(values)

        if not STEP.final:
            ends &= key != last_key
            is_head = (ends & (key == first_key))[:, :, None] & in_width
            head_row = tl.broadcast_to(2 * chunk, key.shape)
            tl.store(_pointers(edges, head_row, column, EDGES), values, is_head)
            if STEP.paired:
                tl.store(_pointers(edge_seconds, head_row, column, EDGES), second, is_head)
            ends &= key != first_key
        places, mask = _pointers(x, key, column, X), ends[:, :, None] & in_width
        if STEP.reduction == "exp":
            tl.store(places, values, mask)
            tl.store(places + STEP.pair_stride, second, mask)
        elif STEP.paired:
            tl.store(places, second, mask)
        else:
            _write(places, values, mask, STEP)

    is_tail = row_numbers(2) == 1
    edge_row = 2 * chunk + row_numbers(2)
    missing = edge_row < EDGES.length
    tl.store(edge_keys + edge_row, tl.where(is_tail, last_key, first_key), missing & (tl.min(column) == 0))
    # Where the loop wrote no head, the identity keeps the edges of a long run next to each other.
    if not STEP.final:
        missing &= is_tail | (first_key == last_key) | (first_key < 0)
    is_tail, mask = is_tail[:, :, None], missing[:, :, None] & in_width
    neutral = tl.full((1, 1, 1), STEP.identity, TOTAL)
    tl.store(_pointers(edges, edge_row, column, EDGES), tl.where(is_tail, carry, neutral), mask)
    if STEP.paired:
        second_edges = tl.where(is_tail, carry2, 0 if STEP.reduction == "exp" else STEP.per_batch)
        tl.store(_pointers(edge_seconds, edge_row, column, EDGES), second_edges, mask)
    else:
        tl.store(edge_seconds, 0, tl.program_id(0) == 0)
