"""Search for the lanes and the blocks of a contraction."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from jaxops._backends.llvm.cpus import Vectors
from jaxops._backends.llvm.dense.cost import complete
from jaxops._backends.llvm.dense.tiles import Blocks, Tiles, ceil_div
from jaxops._backends.llvm.dense.work import HOLDERS, OUT, Work

# A block's lists become tables in the kernel, and its packed copies scratch memory.
LONGEST_LIST = 4096
LARGEST_BLOCK_BYTES = 2**22
# Tiles have 2, 3, 4 or 6 items a side.
TILE_MULTIPLE = 6
SEARCHED_LANES = 4


@functools.lru_cache(4096)
def _next_extent(size: int, extent: int, unit: int) -> int:
    """About twice `extent`: whole vectors of `unit`, and whole tiles, with little overlap at the axis's end."""
    if size <= 2.5 * extent:
        return size

    def waste(candidate: int) -> float:
        items = ceil_div(candidate, unit)
        untiled = -items % TILE_MULTIPLE / (items + TILE_MULTIPLE)
        return (
            ceil_div(size, candidate) * items * unit / size
            + 0.2 * untiled
            + 0.02 * abs(candidate / extent - 2)
        )

    low, high = math.ceil(1.5 * extent), min(3 * extent, size)
    stride = unit * max(1, extent // unit // 256 * TILE_MULTIPLE)
    return min([*range(ceil_div(low, stride) * stride, high + 1, stride), high], key=waste)


def _unit(blocks: Blocks, at: int) -> int:
    """What the extent of axis `at` should be a multiple of, to make whole vectors."""
    if at not in blocks.lanes:
        return 1
    return blocks.width // math.gcd(blocks.width, blocks.lane_length // blocks.extents[at])


def _smallest_blocks(work: Work, swapped: bool, vectors: Vectors) -> Iterator[Blocks]:
    """One for each choice of lanes: a group's first few axes, in the order of a tensor that holds them."""
    full, found = vectors.nbytes // work.arithmetic.itemsize, {}
    for group in "M" if swapped else "MBK":
        for tensor in HOLDERS[group]:
            axes = [at for at, _ in work.axes_of[tensor] if at in work.groups[group]]
            length = 1
            for count, at in enumerate(axes, 1):
                inner, length = length, length * work.axes[at].size
                width = min(full, 1 << length.bit_length() - 1)
                if width == full or count == len(axes) or 2 * width >= full:
                    found[tuple(axes[:count])] = (width, inner)
                if length % full == 0 or length >= 8 * full:
                    break
    for lanes, (width, inner) in found.items():
        extents = [axis.size if at in lanes else 1 for at, axis in enumerate(work.axes)]
        extents[lanes[-1]] = min(extents[lanes[-1]], width // math.gcd(width, inner))
        yield Blocks(work, swapped, vectors, lanes, width, tuple(extents))
    if not work.axes:
        yield Blocks(work, swapped, vectors, (), 1, ())


def _fits(blocks: Blocks) -> bool:
    lengths = blocks.lengths
    sums = lengths["B"] * lengths["M"] * lengths["N"] * blocks.width * blocks.work.arithmetic.itemsize
    largest = max(sums, *map(blocks.packed_bytes, blocks.work.operands))
    return max(lengths.values()) <= LONGEST_LIST and largest <= LARGEST_BLOCK_BYTES


def _larger(blocks: Blocks) -> Iterator[Blocks]:
    """Lengthen a tensor's runs, or a group's list."""
    work, growing = blocks.work, set()
    for tensor in (*work.operands, OUT):
        unfinished = [at for at, _ in work.axes_of[tensor] if blocks.counts[at] > 1]
        growing.update(unfinished[:1])
    for group, holders in HOLDERS.items():
        leader = max(holders, key=work.nbytes.__getitem__)
        unfinished = [
            at for at, _ in work.axes_of[leader] if blocks.counts[at] > 1 and at in work.groups[group]
        ]
        growing.update(unfinished[:1])
    for at in sorted(growing):
        extent = _next_extent(work.axes[at].size, blocks.extents[at], _unit(blocks, at))
        larger = dataclasses.replace(
            blocks, extents=(*blocks.extents[:at], extent, *blocks.extents[at + 1 :])
        )
        if _fits(larger):
            yield larger


def _growth(start: Tiles) -> Iterator[Tiles]:
    """Take the best way to grow the block each time, until that has stopped helping."""
    tiles, least, failures = start, start.cycles, 0
    while failures < 3 and (options := [complete(blocks) for blocks in _larger(tiles.blocks)]):
        tiles = min(options, key=lambda option: option.cycles)
        failures, least = (0, tiles.cycles) if tiles.cycles < least else (failures + 1, least)
        yield tiles


@functools.lru_cache(4096)
def tilings(work: Work, vectors: Vectors) -> list[Tiles]:
    """The best plan for each choice of lanes, most promising first."""
    starts = [*_smallest_blocks(work, False, vectors)]
    if work.groups["N"]:
        starts += _smallest_blocks(work.swapped(), True, vectors)
    plans = [min([start, *_growth(start)], key=lambda tiles: tiles.cycles) for start in map(complete, starts)]
    return sorted(plans, key=lambda tiles: tiles.cycles)
