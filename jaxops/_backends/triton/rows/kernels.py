"""The Triton kernels of gather and scatter. `S` is a `launches.Step`."""

import triton
import triton.language as tl

from jaxops._backends.triton.library import load_keys, offsets_of
from jaxops._backends.triton.rows.runs import (
    chunks_of,
    empty_carry,
    last_row,
    row_numbers,
    scan_runs,
    tile_of_runs,
)


@triton.jit
def position(TILE: tl.constexpr) -> tuple:
    """This program's chunk of entries and its columns. Neighbouring programs share the entries."""
    blocks: tl.constexpr = (TILE.width + TILE.columns - 1) // TILE.columns
    return tl.program_id(0) // blocks, tl.program_id(0) % blocks * TILE.columns + tl.arange(0, TILE.columns)


@triton.jit
def _pointers(array: tl.tensor, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    rows = offsets_of(row, ROWS.row, ROWS.wide) + ROWS.start
    return array + (tl.expand_dims(rows, -1) + offsets_of(column, ROWS.column, ROWS.wide))


@triton.jit
def stored_rows(
    array: tl.tensor, row: tl.tensor, column: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """The `LOAD` of a plain scatter. Another may compute its rows, from any `updates` that it knows."""
    return tl.load(_pointers(array, row, column, S.entries), mask)


@triton.jit
def _tile_of_entries(keys: tl.tensor, S: tl.constexpr) -> tuple:
    chunk, column = position(S.tile)
    entry = chunk * S.tile.rows + tl.arange(0, S.tile.rows)
    key = load_keys(keys, entry, entry < S.entries.length, S.x.length)
    return key, entry, column, (column < S.tile.width)[None, :]


@triton.jit
def jaxops_gather(x: tl.tensor, keys: tl.tensor, fill: tl.tensor, out: tl.tensor, S: tl.constexpr) -> None:
    key, entry, column, in_width = _tile_of_entries(keys, S)
    found = (key >= 0)[:, None]
    values = tl.where(found, tl.load(_pointers(x, key, column, S.x), found & in_width), tl.load(fill))
    tl.store(_pointers(out, entry, column, S.entries), values, (entry < S.entries.length)[:, None] & in_width)


@triton.jit
def _write(places: tl.tensor, values: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> None:
    """No other thread has these places."""
    if S.reads_x:
        values = S.reducer.combine(tl.load(places, mask).to(S.total), values.to(S.total))
    tl.store(places, values.to(places.dtype.element_ty), mask)


@triton.jit
def jaxops_scatter_unique(
    updates: tl.tensor, keys: tl.tensor, x: tl.tensor, S: tl.constexpr, LOAD: tl.constexpr
) -> None:
    key, entry, column, in_width = _tile_of_entries(keys, S)
    mask = (key >= 0)[:, None] & in_width
    _write(_pointers(x, key, column, S.x), LOAD(updates, entry, column, mask, S), mask, S)


@triton.jit
def _ordered_bits(values: tl.tensor, BITS: tl.constexpr, NAN_SHIFT: tl.constexpr) -> tl.tensor:
    """Integers in the order of the floats, with NaN at the end that wins."""
    highest: tl.constexpr = (1 << (BITS.primitive_bitwidth - 1)) - 1
    bits = values.to(BITS, bitcast=True)
    return tl.where(bits < 0, bits ^ highest, bits) + tl.full(bits.shape, NAN_SHIFT, BITS)


@triton.jit
def jaxops_scatter_atomic(
    updates: tl.tensor, keys: tl.tensor, order: tl.tensor, x: tl.tensor, S: tl.constexpr, LOAD: tl.constexpr
) -> None:
    """One atomic for each run of equal keys in a chunk."""
    group, column = position(S.tile)
    chunk, in_width = chunks_of(group, S.tile), column < S.tile.width
    carry = empty_carry(S.tile, S.total)
    for step in range(S.tile.steps):
        key, entry, begins, ends = tile_of_runs(keys, order, chunk, step, S)
        values = LOAD(updates, entry, column, (key >= 0)[:, :, None] & in_width, S).to(S.total)
        values = scan_runs(begins, (values,), (carry,), S.reducer)[0]
        carry = last_row(values)
        if S.nan_shift != 0:
            values = _ordered_bits(values, x.dtype.element_ty, S.nan_shift)
        places, mask = _pointers(x, key, column, S.x), ends[:, :, None] & in_width
        getattr(tl, S.atomic)(places, values, mask, sem="relaxed")


@triton.jit
def jaxops_scatter_sorted(
    updates: tl.tensor,
    seconds: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    x: tl.tensor,
    edge_keys: tl.tensor,
    edges: tl.tensor,
    edge_seconds: tl.tensor,
    S: tl.constexpr,
    LOAD: tl.constexpr,
) -> None:
    """Reduce each run of equal keys, with no atomics. Where the state is a pair, there are `edge_seconds`.

    A chunk's first and last runs may go on in its neighbours. Unless this is the final launch, they go
    to two rows of `edges`, which the next launch reduces in the same way.
    """
    group, column = position(S.tile)
    chunk, in_width = chunks_of(group, S.tile), column < S.tile.width
    start = chunk * (S.tile.rows * S.tile.steps)
    stop = start + (S.tile.rows * S.tile.steps - 1)
    first_key = load_keys(keys, start, start < S.entries.length, S.x.length)
    last_key = load_keys(keys, stop, stop < S.entries.length, S.x.length)
    carry = empty_carry(S.tile, S.total)
    carry2 = empty_carry(S.tile, x.dtype.element_ty if S.gives_position else S.total)
    for step in range(S.tile.steps):
        key, entry, begins, ends = tile_of_runs(keys, order, chunk, step, S)
        present = (key >= 0)[:, :, None] & in_width
        values = LOAD(updates, entry, column, present, S).to(S.total)
        if edge_seconds is not None:
            if seconds is not None:
                second = stored_rows(seconds, entry, column, present, S)
            elif S.gives_position:
                second = tl.broadcast_to((entry % S.per_batch)[:, :, None], values.shape)
            else:
                second = tl.full(values.shape, 1, S.total)
            values, second = scan_runs(begins, (values, second), (carry, carry2), S.reducer)
            carry2 = last_row(second)
        else:
            values = scan_runs(begins, (values,), (carry,), S.reducer)[0]
        carry = last_row(values)

        if not S.final:
            ends &= key != last_key
            is_head = (ends & (key == first_key))[:, :, None] & in_width
            head_row = tl.broadcast_to(2 * chunk, key.shape)
            tl.store(_pointers(edges, head_row, column, S.edges), values, is_head)
            if edge_seconds is not None:
                tl.store(_pointers(edge_seconds, head_row, column, S.edges), second, is_head)
            ends &= key != first_key
        places, mask = _pointers(x, key, column, S.x), ends[:, :, None] & in_width
        if edge_seconds is None:
            _write(places, values, mask, S)
        elif S.gives_position:
            tl.store(places, second, mask)
        else:
            tl.store(places, values, mask)
            tl.store(places + S.pair_stride, second, mask)

    is_tail = row_numbers(2) == 1
    edge_row = 2 * chunk + row_numbers(2)
    missing = edge_row < S.edges.length
    tl.store(edge_keys + edge_row, tl.where(is_tail, last_key, first_key), missing & (tl.min(column) == 0))
    # Where the loop wrote no head, the identity keeps the edges of a long run next to each other.
    if not S.final:
        missing &= is_tail | (first_key == last_key) | (first_key < 0)
    is_tail, mask = is_tail[:, :, None], missing[:, :, None] & in_width
    neutral = tl.full((1, 1, 1), S.identity, S.total)
    tl.store(_pointers(edges, edge_row, column, S.edges), tl.where(is_tail, carry, neutral), mask)
    if edge_seconds is not None:
        second_edges = tl.where(is_tail, carry2, S.per_batch if S.gives_position else 0)
        tl.store(_pointers(edge_seconds, edge_row, column, S.edges), second_edges, mask)
