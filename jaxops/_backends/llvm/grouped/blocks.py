"""How grouped work is cut into tasks, blocks and register tiles. The number of threads plays no part."""

from typing import NamedTuple

from jaxops._backends.llvm.cpus import Vectors
from jaxops._backends.llvm.grouped.work import MATRIX, RIGHT, SCORE, Work
from jaxops._core.arrays import ceil_div

# Work is cut into this many tasks, where that leaves each one efficient.
TASKS = 16
# A stretch should have so many rows for each matrix that it packs, and more if they come from memory.
FEWEST_SHARING, CACHED_SHARING, STREAMED_SHARING = 48, 128, 512
SHORTEST_STRETCH, LONGEST_STRETCH = 1024, 1 << 16
# Of one row of a block. Reads of shorter pieces waste the time that it takes to find them.
NARROW_BYTES, WIDE_BYTES = 256, 512
# The rows that are packed at once for a sum over rows.
BATCH = 128


class Cut(NamedTuple):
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
    streams_matrices: bool  # they do not stay in the cache
    batch: int = BATCH

    @property
    def panel(self) -> int:
        """The columns of a tile."""
        return self.vectors * self.lanes


def _tile(work: Work, family: Vectors, lanes: int) -> tuple[int, int]:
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


def _for_rows(work: Work, family: Vectors, panel: int, is_cached: bool) -> tuple[Cut, Cut, Cut]:
    """A block of a matrix stays in the second cache while rows pass by."""
    itemsize = work.total.itemsize
    depths = _evenly(work.depth, family.level2_bytes // 4 // WIDE_BYTES)
    columns = _evenly(work.width, WIDE_BYTES // itemsize, panel)
    if work.form == SCORE:
        length = SHORTEST_STRETCH if not is_cached else 2 * CACHED_SHARING
        return _evenly(work.rows, max(min(length, work.rows // TASKS), CACHED_SHARING)), depths, columns
    sharing = CACHED_SHARING if is_cached else STREAMED_SHARING
    length = min(max(sharing * work.groups, SHORTEST_STRETCH), LONGEST_STRETCH)
    if ceil_div(work.rows, length) * columns.count < TASKS:
        columns = _evenly(work.width, NARROW_BYTES // itemsize, panel)
        length = min(length, max(work.rows * columns.count // TASKS, FEWEST_SHARING * work.groups))
    # A task looks at every group, which must not outweigh its rows.
    length = max(length, work.groups)
    return _evenly(work.rows, length, work.pooled if 0 < work.pooled <= length else 1), depths, columns


def _for_matrices(work: Work, panel: int, height: int) -> tuple[Cut, Cut, Cut]:
    """A block of the result stays in the second cache while rows pass by."""
    side = 2 * WIDE_BYTES // work.total.itemsize
    depths, columns = _evenly(work.depth, side, height), _evenly(work.width, side, panel)
    if depths.count * columns.count < TASKS:
        depths, columns = (
            _evenly(work.depth, side // 2 + height, height),
            _evenly(work.width, side // 2, panel),
        )
    # Each stretch may leave two unfinished matrices. Those come to a few words a row, or a few blocks.
    few = max(TASKS // (depths.count * columns.count), work.rows // (work.depth * work.width), 1)
    return _evenly(work.rows, max(ceil_div(work.rows, few), SHORTEST_STRETCH)), depths, columns


def blocks_of(work: Work, family: Vectors) -> Blocks:
    lanes = max(family.nbytes // work.total.itemsize, 1)
    vectors, height = _tile(work, family, lanes)
    is_cached = work.groups * work.depth * work.width * work.dtype(MATRIX).itemsize <= family.level2_bytes
    if work.form in (RIGHT, SCORE):
        return Blocks(lanes, vectors, height, *_for_rows(work, family, vectors * lanes, is_cached), not is_cached)
    return Blocks(lanes, vectors, height, *_for_matrices(work, vectors * lanes, height), not is_cached)
