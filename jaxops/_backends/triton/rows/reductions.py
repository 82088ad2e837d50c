"""Reduce runs of equal keys in Triton. The state is a value, and for some reductions a second one.

Tiles have three axes: the rows of a chunk and the chunks taken side by side, in some order, then columns.
"""

import triton
import triton.language as tl

from jaxops._backends.triton.library import THREADS_TAKE_FIRST_AXIS, load_keys

# Rows take the axis that threads reach last, so that each thread holds whole columns.
ROW_AXIS = tl.constexpr(int(THREADS_TAKE_FIRST_AXIS))


@triton.jit
def combine(a: tl.tensor, b: tl.tensor, REDUCTION: tl.constexpr) -> tl.tensor:
    if REDUCTION == "add":
        result = a + b
    elif REDUCTION == "mul":
        result = a * b
    elif REDUCTION == "min":
        result = tl.where((a < b) | (a != a), a, b)
    else:
        tl.static_assert(REDUCTION == "max")
        result = tl.where((a > b) | (a != a), a, b)
    return result


@triton.jit
def combine_pairs(a: tl.tensor, a2: tl.tensor, b: tl.tensor, b2: tl.tensor, REDUCTION: tl.constexpr) -> tuple:
    if REDUCTION == "exp":  # a maximum, and a sum of exp(value - maximum)
        first = combine(a, b, "max")
        scale = tl.where(a == b, 1.0, tl.exp(-tl.abs(a - b)))
        second = tl.where(a > b, a2 + b2 * scale, a2 * scale + b2)
    else:  # a value and its position
        tl.static_assert((REDUCTION == "argmin") | (REDUCTION == "argmax"))
        better = (a < b) if REDUCTION == "argmin" else (a > b)
        tied = (a == b) | ((a != a) & (b != b))
        keep = tl.where(tied, a2 < b2, better | (a != a))
        first = tl.where(keep, a, b)
        second = tl.where(keep, a2, b2)
    return first, second


# A scan's operator takes no constants, so each reduction has its own. A run begins where its flag is set.
@triton.jit
def _add_in_runs(began: tl.tensor, a: tl.tensor, begins: tl.tensor, b: tl.tensor) -> tuple:
    return began | begins, tl.where(begins, b, a + b)


@triton.jit
def _mul_in_runs(began: tl.tensor, a: tl.tensor, begins: tl.tensor, b: tl.tensor) -> tuple:
    return began | begins, tl.where(begins, b, a * b)


@triton.jit
def _min_in_runs(began: tl.tensor, a: tl.tensor, begins: tl.tensor, b: tl.tensor) -> tuple:
    return began | begins, tl.where(begins, b, combine(a, b, "min"))


@triton.jit
def _max_in_runs(began: tl.tensor, a: tl.tensor, begins: tl.tensor, b: tl.tensor) -> tuple:
    return began | begins, tl.where(begins, b, combine(a, b, "max"))


@triton.jit
def _exp_in_runs(
    began: tl.tensor, a: tl.tensor, a2: tl.tensor, begins: tl.tensor, b: tl.tensor, b2: tl.tensor
) -> tuple:
    first, second = combine_pairs(a, a2, b, b2, "exp")
    return began | begins, tl.where(begins, b, first), tl.where(begins, b2, second)


@triton.jit
def _argmin_in_runs(
    began: tl.tensor, a: tl.tensor, a2: tl.tensor, begins: tl.tensor, b: tl.tensor, b2: tl.tensor
) -> tuple:
    first, second = combine_pairs(a, a2, b, b2, "argmin")
    return began | begins, tl.where(begins, b, first), tl.where(begins, b2, second)


@triton.jit
def _argmax_in_runs(
    began: tl.tensor, a: tl.tensor, a2: tl.tensor, begins: tl.tensor, b: tl.tensor, b2: tl.tensor
) -> tuple:
    first, second = combine_pairs(a, a2, b, b2, "argmax")
    return began | begins, tl.where(begins, b, first), tl.where(begins, b2, second)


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
    values = tl.where(_continues(begins), combine(carry, values, REDUCTION), values)
    flags = tl.broadcast_to(begins, values.shape)
    if REDUCTION == "add":
        _, values = tl.associative_scan((flags, values), ROW_AXIS, _add_in_runs)
    elif REDUCTION == "mul":
        _, values = tl.associative_scan((flags, values), ROW_AXIS, _mul_in_runs)
    elif REDUCTION == "min":
        _, values = tl.associative_scan((flags, values), ROW_AXIS, _min_in_runs)
    else:
        _, values = tl.associative_scan((flags, values), ROW_AXIS, _max_in_runs)
    return values


@triton.jit
def scan_runs_of_pairs(
    begins: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    carry: tl.tensor,
    carry2: tl.tensor,
    REDUCTION: tl.constexpr,
) -> tuple:
    joined, joined2 = combine_pairs(carry, carry2, first, second, REDUCTION)
    first = tl.where(_continues(begins), joined, first)
    second = tl.where(_continues(begins), joined2, second)
    flags = tl.broadcast_to(begins, first.shape)
    if REDUCTION == "exp":
        _, first, second = tl.associative_scan((flags, first, second), ROW_AXIS, _exp_in_runs)
    elif REDUCTION == "argmin":
        _, first, second = tl.associative_scan((flags, first, second), ROW_AXIS, _argmin_in_runs)
    else:
        _, first, second = tl.associative_scan((flags, first, second), ROW_AXIS, _argmax_in_runs)
    return first, second
