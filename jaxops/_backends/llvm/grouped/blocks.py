"""How grouped work is cut into tasks, blocks and register tiles. The number of threads plays no part."""

import dataclasses
from typing import NamedTuple

from jaxops._backends.llvm.cpus import Vectors
from jaxops._backends.llvm.grouped.work import MATRIX, SCORE, GroupedWork
from jaxops._core.arrays import ceil_div

# Work is cut into at least so many tasks, where that leaves each efficient, and large work into more.
FEWEST_TASKS, ENOUGH_TASKS, TASK_PRODUCTS = 16, 64, 1 << 30
# A stretch should have so many rows for each matrix that it packs, and more if those come from memory.
FEWEST_SHARING, CACHED_SHARING, STREAMED_SHARING = 48, 128, 512
SHORTEST_STRETCH, LONGEST_STRETCH = 1024, 1 << 16
# Of one row of a block. Reads of shorter pieces do not repay the time that it takes to find them.
NARROW_BYTES, WIDE_BYTES = 256, 1024
# The packed rows of a tile stay in the first cache, and no sum in a register is longer.
LONGEST_SUM = 512
LONGEST_BATCH = 128
SUMS_BYTES = 4 << 20  # of one task's targets


@dataclasses.dataclass(frozen=True)
class Cut:
    """A length in equal blocks. Only the last may be shorter."""

    size: int
    block: int

    @property
    def count(self) -> int:
        return ceil_div(self.size, self.block)

    @property
    def last(self) -> int:
        return self.size - (self.count - 1) * self.block


def _evenly(size: int, longest: int, unit: int = 1) -> Cut:
    count = ceil_div(size, max(longest // unit, 1) * unit)
    return Cut(size, min(ceil_div(size, count * unit) * unit, size))


class Blocks(NamedTuple):
    lanes: int  # the numbers in a vector
    # A register tile is so many vectors along the width, by so many broadcast numbers.
    vectors: int
    height: int
    stretches: Cut  # of the rows, in order
    depths: Cut
    columns: Cut
    streams_matrices: bool = False  # those that are read do not stay in the cache
    batch: int = 0  # the rows that are packed at once, for a sum over rows

    @property
    def panel(self) -> int:
        """The columns of a tile."""
        return self.vectors * self.lanes


def _tile(work: GroupedWork, family: Vectors, lanes: int) -> tuple[int, int]:
    """The one that takes the fewest instructions, with its padding."""
    parts = 2 if work.total.kind == "c" else 1  # a complex sum takes two registers
    tall = work.depth if work.form == MATRIX else max(min(work.rows // work.groups, CACHED_SHARING), 1)

    def instructions(tile: tuple[int, int]) -> float:
        vectors, height = tile
        tiles = ceil_div(work.width, vectors * lanes) * (
            ceil_div(tall, height) if work.form == MATRIX else tall / height + 0.5
        )
        return tiles * (vectors * height + vectors + height / 4)

    return min(((vectors, max(height // parts, 1)) for vectors, height in family.tiles), key=instructions)


def _tasks(work: GroupedWork) -> int:
    return min(max(work.products // TASK_PRODUCTS, FEWEST_TASKS), ENOUGH_TASKS)


def most_targets(work: GroupedWork, length: int) -> int:
    """That so many rows reach, in their order."""
    return min(length, work.targets, ceil_div(length, work.pooled or 1) + bool(length % (work.pooled or 1)))


def _stretch_and_width(work: GroupedWork, widest: int, is_cached: bool) -> tuple[int, int]:
    """Shorter stretches pack the matrices more often, and narrower blocks the rows."""
    sharing = CACHED_SHARING if is_cached else STREAMED_SHARING
    length = min(max(sharing * work.groups, SHORTEST_STRETCH), LONGEST_STRETCH, work.rows)
    width, shortest = min(widest, work.width), FEWEST_SHARING * work.groups
    narrowest = NARROW_BYTES // work.total.itemsize
    if not (is_cached or work.is_transposed):  # then the width is what one read of memory brings
        narrowest = NARROW_BYTES * (2 if work.rows < shortest else 1) // work.dtype(MATRIX).itemsize
    while (
        ceil_div(work.rows, length) * ceil_div(work.width, width) < _tasks(work)
        or most_targets(work, length) * width * work.total.itemsize > SUMS_BYTES
    ):
        if width > narrowest and length <= 2 * width * work.groups:
            width = max(width // 2, narrowest)
        elif length >= 2 * shortest:
            length = ceil_div(length, 2)
        else:
            break
    # A task looks at every group, which must not outweigh its rows.
    return max(length, work.groups), width


def _for_rows(work: GroupedWork, family: Vectors, lanes: int, vectors: int, height: int) -> Blocks:
    """A packed block of a matrix stays in the second cache while rows pass by, and the next one arrives."""
    itemsize = work.total.itemsize
    is_cached = work.groups * work.depth * work.width * work.dtype(MATRIX).itemsize <= family.level2_bytes
    width = WIDE_BYTES // itemsize // (2 if work.is_transposed else 1)
    if work.form == SCORE:
        length = max(
            min(2 * CACHED_SHARING if is_cached else SHORTEST_STRETCH, work.rows // _tasks(work)), height
        )
    else:
        length, width = _stretch_and_width(work, width, is_cached)
    columns = _evenly(work.width, width, vectors * lanes)
    depths = _evenly(
        work.depth, min(family.level2_bytes // 4 // (columns.block * itemsize), LONGEST_SUM), lanes
    )
    stretches = _evenly(work.rows, length, work.pooled if 0 < work.pooled <= length else 1)
    return Blocks(lanes, vectors, height, stretches, depths, columns, streams_matrices=not is_cached)


def _for_matrices(work: GroupedWork, family: Vectors, lanes: int, vectors: int, height: int) -> Blocks:
    """A block of the result stays in the second cache while rows pass by."""
    itemsize = work.total.itemsize
    columns = _evenly(work.width, 2 * WIDE_BYTES // itemsize, vectors * lanes)
    row_bytes = columns.block * itemsize
    depths = _evenly(
        work.depth, min(family.level2_bytes // 2 // row_bytes, WIDE_BYTES // itemsize) + height, height
    )
    # Each stretch may leave two unfinished matrices. Those come to a few words a row, or two blocks a task.
    count = max(_tasks(work) // (depths.count * columns.count), work.rows // (work.depth * work.width), 1)
    stretches = _evenly(work.rows, max(ceil_div(work.rows, count), SHORTEST_STRETCH))
    batch = min(family.level2_bytes // 4 // row_bytes, LONGEST_BATCH)
    return Blocks(lanes, vectors, height, stretches, depths, columns, batch=batch)


def blocks_of(work: GroupedWork, family: Vectors) -> Blocks:
    lanes = max(family.nbytes // work.total.itemsize, 1)
    plan = _for_matrices if work.form == MATRIX else _for_rows
    return plan(work, family, lanes, *_tile(work, family, lanes))
