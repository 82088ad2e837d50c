"""Reduce runs of equal keys in Triton. The state is a value, and for some reductions a second one.

Tiles have three axes: the rows of a chunk and the chunks taken side by side, in some order, then columns.
"""

import triton
import triton.language as tl

from jaxops._backends.triton.library import load_keys
from jaxops._compat.triton_versions import THREADS_TAKE_FIRST_AXIS

# Rows take the axis that threads reach last, so that each thread holds whole columns.
ROW_AXIS = tl.constexpr(int(THREADS_TAKE_FIRST_AXIS))


@triton.jit
def row_numbers(COUNT: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(tl.arange(0, COUNT), 1 - ROW_AXIS)


@triton.jit
def empty_carry(TILE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(tl.zeros((TILE.streams, TILE.columns), DTYPE), ROW_AXIS)


@triton.jit
def chunks_of(group: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return group * TILE.streams + tl.expand_dims(tl.arange(0, TILE.streams), ROW_AXIS)


@triton.jit
def tile_of_runs(
    keys: tl.tensor, order: tl.tensor, chunk: tl.tensor, step: tl.tensor, S: tl.constexpr
) -> tuple:
    """The keys of a tile, the entries that they belong to, and where runs begin and end within a chunk."""
    length: tl.constexpr = S.tile.rows * S.tile.steps
    count: tl.constexpr = S.entries.length
    lane = step * S.tile.rows + row_numbers(S.tile.rows)
    entry = chunk * length + lane
    key = load_keys(keys, entry, entry < count, S.x.length)
    before = load_keys(keys, entry - 1, (lane > 0) & (entry <= count), S.x.length)
    after = load_keys(keys, entry + 1, (lane < length - 1) & (entry < count - 1), S.x.length)
    if order is not None:
        entry = tl.load(order + entry, entry < count, 0)
    return key, entry, (key != before)[:, :, None], (key != after) & (key >= 0)


@triton.jit
def last_row(tile: tl.tensor) -> tl.tensor:
    is_last = (row_numbers(tile.shape[ROW_AXIS]) == tile.shape[ROW_AXIS] - 1)[:, :, None]
    return tl.sum(tl.where(is_last, tile, 0), ROW_AXIS, keep_dims=True).to(tile.dtype)


@triton.jit
def scan_runs(begins: tl.tensor, state: tl.tuple, carry: tl.tuple, REDUCER: tl.constexpr) -> tuple:
    """Each row combined with the earlier rows of its run. `carry` is the last row of the tile before."""
    flags = tl.broadcast_to(begins, state[0].shape)
    continues = (row_numbers(begins.shape[ROW_AXIS]) == 0)[:, :, None] & ~begins
    state = REDUCER.in_runs(flags, *carry, ~continues, *state)[1:]
    return tl.associative_scan((flags,) + state, ROW_AXIS, REDUCER.in_runs)[1:]  # noqa: RUF005
