"""A stable counting sort in Triton, for keys that name one of a few groups."""

import triton
import triton.language as tl


@triton.jit
def _membership(keys: tl.tensor, step: tl.tensor, B: tl.constexpr) -> tuple:
    """A tile of this program's entries, and a 1 in the lane of each one's group. Padding has none."""
    entry = (tl.program_id(0) * B.steps + step) * B.rows + tl.arange(0, B.rows)
    key = tl.load(keys + entry, entry < B.length, -1)[:, None]
    return entry, ((key == tl.arange(0, B.lanes)) & (key < B.groups)).to(tl.int32)


@triton.jit
def _totals(counts: tl.tensor, B: tl.constexpr) -> tuple:
    """Each group's entries in all blocks, and in those before this program's."""
    everywhere, before = tl.zeros((B.rows, B.lanes), tl.int32), tl.zeros((B.rows, B.lanes), tl.int32)
    for first in range(0, B.blocks, B.rows):
        block = first + tl.arange(0, B.rows)[:, None]
        some = tl.load(counts + block * B.lanes + tl.arange(0, B.lanes), block < B.blocks, 0)
        everywhere += some
        before += tl.where(block < tl.program_id(0), some, 0)
    return tl.sum(everywhere, 0), tl.sum(before, 0)


@triton.jit
def jaxops_count_groups(keys: tl.tensor, counts: tl.tensor, B: tl.constexpr) -> None:
    members = tl.zeros((B.rows, B.lanes), tl.int32)
    for step in range(B.steps):
        members += _membership(keys, step, B)[1]
    tl.store(counts + tl.program_id(0) * B.lanes + tl.arange(0, B.lanes), tl.sum(members, 0))


@triton.jit
def jaxops_order_groups(keys: tl.tensor, counts: tl.tensor, order: tl.tensor, B: tl.constexpr) -> None:
    """Padding goes last."""
    sizes, before = _totals(counts, B)
    free = tl.cumsum(sizes, 0) - sizes + before
    free_for_padding = tl.sum(sizes) + tl.program_id(0) * (B.steps * B.rows) - tl.sum(before)
    for step in range(B.steps):
        entry, members = _membership(keys, step, B)
        after = tl.sum(members * (free + tl.cumsum(members, 0)), 1)
        is_padding = (after == 0).to(tl.int32)
        after += is_padding * (free_for_padding + tl.cumsum(is_padding, 0))
        tl.store(order + after - 1, entry, entry < B.length)
        free += tl.sum(members, 0)
        free_for_padding += tl.sum(is_padding)


@triton.jit
def jaxops_cut_groups(
    counts: tl.tensor, pieces: tl.tensor, B: tl.constexpr, LONGEST: tl.constexpr, PIECES: tl.constexpr
) -> None:
    """The table that `Ordering.pieces` makes of sorted keys."""
    sizes, lane = _totals(counts, B)[0], tl.arange(0, B.lanes)
    cuts = tl.where(lane < B.groups, tl.maximum((sizes - 1) // LONGEST + 1, 1), 0)
    firsts, ends = tl.cumsum(cuts, 0) - cuts, tl.cumsum(sizes, 0)
    piece = tl.program_id(0) * B.rows + tl.arange(0, B.rows)
    group = tl.sum(((firsts <= piece[:, None]) & (lane < B.groups)).to(tl.int32), 1) - 1
    is_own = group[:, None] == lane
    skipped = tl.minimum(piece[:, None] - firsts, cuts).to(tl.int64) * LONGEST
    start = tl.sum(tl.where(is_own, ends - sizes + tl.minimum(skipped, sizes).to(tl.int32), 0), 1)
    end = tl.sum(tl.where(is_own, ends, 0), 1)
    tl.store(pieces + 3 * piece, group, piece < PIECES)
    tl.store(pieces + 3 * piece + 1, start, piece < PIECES)
    tl.store(pieces + 3 * piece + 2, start + tl.minimum(end - start, LONGEST), piece < PIECES)
