"""Reduce runs of equal keys in Triton. The state is a value, and for some reductions a second one.

Tiles have three axes: the rows of a chunk and the chunks taken side by side, in some order, then columns.
"""

import triton
import triton.language as tl

from jaxops._backends.triton import reductions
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
    keys: tl.tensor,
    order: tl.tensor,
    chunk: tl.tensor,
    step: tl.tensor,
    COUNT: tl.constexpr,
    KEYS: tl.constexpr,
    TILE: tl.constexpr,
    ORDERED: tl.constexpr,
) -> tuple:
    """The keys of a tile, the entries that they belong to, and where runs begin and end within a chunk."""
    lane = step * TILE.rows + row_numbers(TILE.rows)
    entry = chunk * (TILE.rows * TILE.steps) + lane
    key = load_keys(keys, entry, entry < COUNT, KEYS)
    before = load_keys(keys, entry - 1, (lane > 0) & (entry <= COUNT), KEYS)
    after = load_keys(keys, entry + 1, (lane < TILE.rows * TILE.steps - 1) & (entry < COUNT - 1), KEYS)
    if ORDERED:
        entry = tl.load(order + entry, entry < COUNT, 0)
    return key, entry, (key != before)[:, :, None], (key != after) & (key >= 0)


@triton.jit
def last_row(tile: tl.tensor) -> tl.tensor:
    is_last = (row_numbers(tile.shape[ROW_AXIS]) == tile.shape[ROW_AXIS] - 1)[:, :, None]
    return tl.sum(tl.where(is_last, tile, 0), ROW_AXIS, keep_dims=True).to(tile.dtype)


@triton.jit
def _continues(begins: tl.tensor) -> tl.tensor:
    """The first row, if it carries on the run that the tile before ended with."""
    return (row_numbers(begins.shape[ROW_AXIS]) == 0)[:, :, None] & ~begins


@triton.jit
def scan_runs(begins: tl.tensor, values: tl.tensor, carry: tl.tensor, REDUCTION: tl.constexpr) -> tl.tensor:
    """Each row combined with the earlier rows of its run. `carry` is the last row of the tile before."""
    values = tl.where(_continues(begins), getattr(reductions, REDUCTION)(carry, values), values)
    flags = tl.broadcast_to(begins, values.shape)
    return tl.associative_scan((flags, values), ROW_AXIS, getattr(reductions, REDUCTION).in_runs)[1]


@triton.jit
def scan_runs_of_pairs(
    begins: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    carry: tl.tensor,
    carry2: tl.tensor,
    REDUCTION: tl.constexpr,
) -> tuple:
    joined, joined2 = getattr(reductions, REDUCTION)(carry, carry2, first, second)
    first = tl.where(_continues(begins), joined, first)
    second = tl.where(_continues(begins), joined2, second)
    flags = tl.broadcast_to(begins, first.shape)
    _, first, second = tl.associative_scan(
        (flags, first, second), ROW_AXIS, getattr(reductions, REDUCTION).in_runs
    )
    return first, second
