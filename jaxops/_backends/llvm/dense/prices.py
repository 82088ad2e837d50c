"""What a core pays for instructions, and for lines that are not in its first cache."""

from typing import NamedTuple

from jaxops._backends.llvm.cpus import Vectors
from jaxops._backends.llvm.dense.footprint import Footprint


class Weights(NamedTuple):
    """Cycles for each, unless it is a share, a count or a size. Fitted to timings of plans on a Zen 3."""

    block: float = 45
    tile: float = 4.7
    term: float = 0.19
    load: float = 0.28
    moved_vector: float = 2.3
    moved_piece: float = 0.8
    shuffle: float = 0.26
    loaded_piece: float = 0.74
    stored_vector: float = 0.56
    stored_piece: float = 1.5
    partial_vector: float = 1.0
    reduction: float = 0.97
    prefetch: float = 2.3
    level2_line: float = 0.48
    level2_run: float = 1.2
    level3_line: float = 3.7
    level3_run: float = 2.3
    cached_line: float = 2.5
    cached_run: float = 2.1
    memory_line: float = 8.8
    memory_run: float = 13
    page: float = 28
    written_page: float = 38
    partial_line: float = 0.74
    scattered_line: float = 0.59
    written_line: float = 25
    written_run: float = 8.4
    scattered_write: float = 0.41
    level2_write: float = 2.3
    streams: float = 31
    written_streams: float = 45
    unpacked_share: float = 1.1
    prefetched_share: float = 0.098
    overlap_share: float = 0.27
    level1_share: float = 0.87
    level2_share: float = 1.2
    level3_bytes: float = 24_000_000


def miss_rate(room: float, capacity: float) -> float:
    """The share of lines that are gone, if `room` bytes of cache were used since they were."""
    fullness = room * room / (capacity * capacity)
    return fullness / (1 + fullness)


class Caches:
    def __init__(self, vectors: Vectors, weights: Weights) -> None:
        self.weights = weights
        self.level1 = vectors.level1_bytes * weights.level1_share
        self.level2 = vectors.level2_bytes * weights.level2_share

    def rereading(self, lines: float, room: float, runs: float = 0) -> float:
        """The cycles to read lines again, after `room` bytes of cache have been used."""
        weights = self.weights
        near = miss_rate(room, self.level1) * (lines * weights.level2_line + runs * weights.level2_run)
        return near + miss_rate(room, self.level2) * (lines * weights.level3_line + runs * weights.level3_run)

    def fetching(
        self, block: Footprint, nbytes: int, is_written: bool, scattered: float, busy: float, room: float
    ) -> tuple[float, float]:
        """The cycles to bring in a block of a tensor of `nbytes`, without prefetches and with them.

        Args:
            scattered: the share of its lines that the hardware cannot foresee.
            busy: the cycles of arithmetic behind which prefetches can hide.
            room: the cache that this arithmetic uses meanwhile.
        """
        weights = self.weights
        line, run, page, unforeseen = (
            (weights.written_line, weights.written_run, weights.written_page, weights.scattered_write)
            if is_written
            else (weights.memory_line, weights.memory_run, weights.page, weights.scattered_line)
        )
        far, near = miss_rate(nbytes, weights.level3_bytes), miss_rate(nbytes, self.level2)
        streaming = block.lines * (near * weights.cached_line + far * line)
        starting = block.runs * (near * weights.cached_run + far * run)
        plain = streaming * (1 + scattered * unforeseen) + starting
        exposed = weights.prefetched_share * plain + streaming**2 / (streaming + busy * weights.overlap_share)
        evicted = miss_rate(block.room + room, 2 * self.level2) * weights.level3_line
        # A prefetch waits for its page to be looked up, as a load does.
        walks = block.pages * far * page
        return walks + plain, walks + exposed + block.lines * (weights.prefetch + evicted)
