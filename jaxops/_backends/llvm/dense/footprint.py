"""How a box of one tensor lies in memory, and what that costs in the caches."""

import functools
import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from jaxops._backends.llvm.cpus import LINE_BYTES, PAGE_BYTES
from jaxops._backends.llvm.dense.work import DenseWork

# Addresses this far apart share a set of the first cache.
WAY_BYTES = 4096


class Footprint(NamedTuple):
    runs: float  # contiguous ones
    lines: float
    # The cache that it needs. Strides that are powers of two leave most of the sets unused.
    room: float
    pages: float


def footprint(work: DenseWork, tensor: int, extents: Sequence[float]) -> Footprint:
    box = [(extents[at], stride) for at, stride in work.axes_of[tensor] if extents[at] != 1]
    return _box_footprint(work.itemsizes[tensor], *box)


@functools.lru_cache(4096)
def _box_footprint(itemsize: int, *box: tuple[float, int]) -> Footprint:
    """From the extent and the stride of each axis. A search meets the same boxes again and again."""
    run, runs, spacing, span, pages = 1.0, 1.0, WAY_BYTES, 1.0, 1.0
    for extent, stride in box:
        span += (extent - 1) * stride
        pages = min(
            pages * extent,
            1 + (span - 1) * itemsize / PAGE_BYTES,
            pages * (1 + (extent - 1) * stride * itemsize / PAGE_BYTES),
        )
        if runs == 1 and (stride == run or stride * itemsize <= LINE_BYTES):
            run = span
        else:
            runs *= extent
            spacing = math.gcd(spacing, stride * itemsize)
    # A run may start part of the way through a line.
    nbytes = max(run * itemsize + LINE_BYTES - min(spacing, LINE_BYTES), LINE_BYTES)
    room = nbytes if runs == 1 else min(runs * max(nbytes, spacing), span * itemsize + LINE_BYTES)
    return Footprint(runs, runs * nbytes / LINE_BYTES, room, pages)


def piece_length(
    work: DenseWork, tensor: int, extents: Sequence[int], axes: Sequence[int], width: int
) -> int:
    """How many lanes at a time are contiguous in `tensor`, of vectors along `axes`, innermost first."""
    run = 1
    for at in axes:
        if extents[at] > 1 and work.axes[at].strides[tensor] != run:
            return math.gcd(run, width)
        run *= extents[at]
    return width


def neighbours(work: DenseWork, tensor: int, extents: Sequence[int], axes: Container[int], piece: int) -> int:
    """How many pieces lie side by side along `axes`."""
    run = piece
    for at, stride in work.axes_of[tensor]:
        if stride == run and at in axes:
            run *= extents[at]
    return run // piece
