"""Search for the lanes and the blocks of a contraction."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from jaxops._backends.common.contraction_layout import GROUPS, OUT
from jaxops._backends.llvm.cpus import Vectors
from jaxops._backends.llvm.dense.cost import complete, register_tile
from jaxops._backends.llvm.dense.tiles import Blocks, Tiles
from jaxops._backends.llvm.dense.work import DenseWork
from jaxops._core.arrays import ceil_div

# A block's lists become tables in the kernel, and its packed copies scratch memory.
LONGEST_LIST = 4096
LARGEST_BLOCK_BYTES = 2**22
# Tiles have 2, 3, 4 or 6 items a side.
TILE_MULTIPLE = 6
SEEDED_RUN_BYTES = 256
ORDERS = ("BMN", "BNM", "MNB", "NMB")
# How many of the best plans to improve, and by how many changes at most.
SEARCH = ((6, 2), (3, 16))
# Where the rows, the columns and the sum are all this long, the best few lanes are tried as a matmul too.
MATMUL_EXTENT, PANELLED_PLANS = 32, 4
SLIGHT_GAIN, NO_GAIN = 0.96, 0.998


@functools.lru_cache(4096)
def _next_extent(size: int, extent: int, unit: int) -> int:
    """About twice `extent`: whole vectors of `unit` and whole tiles, with little overlap at the end."""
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


def _even_extent(size: int, most: int, unit: int) -> int:
    """The multiple of `unit`, from half of `most` to a little over, that covers `size` with least overlap."""
    if size <= 1.25 * most:
        return size
    candidates = range(max(most // unit, 1) * unit, most // 2, -unit)
    return min(
        size, min(candidates, key=lambda extent: ceil_div(size, extent) * (extent + unit / 4), default=1)
    )


def _unit(blocks: Blocks, at: int) -> int:
    """What the extent of axis `at` should be a multiple of, to make whole vectors."""
    if at not in blocks.lanes:
        return 1
    return blocks.width // math.gcd(blocks.width, blocks.lane_length // blocks.extents[at])


def _smallest_blocks(work: DenseWork, swapped: bool, vectors: Vectors) -> Iterator[Blocks]:
    """One for each choice of lanes: a group's first few axes, in the order of a tensor that holds them."""
    full, found = vectors.nbytes // work.arithmetic.itemsize, {}
    for group in "M" if swapped else "MBK":
        for tensor in GROUPS[group]:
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


def _resized(blocks: Blocks, at: int, extent: int) -> Blocks:
    extents = (*blocks.extents[:at], extent, *blocks.extents[at + 1 :])
    return Blocks(blocks.work, blocks.swapped, blocks.vectors, blocks.lanes, blocks.width, extents)


def _directions(work: DenseWork) -> list[list[int]]:
    """Lists of axes, innermost first: a block grows along a tensor's runs, or along a group's list."""
    return [*([at for at, _ in work.axes_of[x]] for x in (*work.operands, OUT)), *work.list_order.values()]


def _larger(blocks: Blocks) -> Iterator[Blocks]:
    unfinished = ([at for at in axes if blocks.counts[at] > 1] for axes in _directions(blocks.work))
    for at in sorted({axes[0] for axes in unfinished if axes}):
        extent = _next_extent(blocks.work.axes[at].size, blocks.extents[at], _unit(blocks, at))
        if _fits(larger := _resized(blocks, at, extent)):
            yield larger


def _smaller(blocks: Blocks) -> Iterator[Blocks]:
    begun = (
        [x for x in axes if blocks.extents[x] > 1 and x not in blocks.lanes[:-1]]
        for axes in _directions(blocks.work)
    )
    for at in sorted({axes[-1] for axes in begun if axes}):
        size, unit = blocks.work.axes[at].size, _unit(blocks, at)
        extent = unit
        while (longer := _next_extent(size, extent, unit)) < blocks.extents[at]:
            extent = longer
        if extent < blocks.extents[at]:
            yield _resized(blocks, at, extent)


def _cycles(tiles: Tiles) -> float:
    return tiles.cycles


def _seeded(blocks: Blocks) -> Tiles:
    """Grow a block by rule until it is worth estimating: whole tiles, a long sum and long runs."""
    work = blocks.work
    wishes = [(work.list_order[group], least) for group, least in (("M", 12), ("N", 12), ("K", 32))]
    for tensor in sorted((*work.operands, OUT), key=lambda tensor: -work.nbytes[tensor]):
        if work.nbytes[tensor] > blocks.vectors.level2_bytes:
            wishes.append(
                ([at for at, _ in work.axes_of[tensor]], SEEDED_RUN_BYTES // work.itemsizes[tensor])
            )
    for axes, least in wishes:
        for at in axes:
            while blocks.counts[at] > 1 and blocks.extents[at] < least:
                extent = _next_extent(work.axes[at].size, blocks.extents[at], _unit(blocks, at))
                if not _fits(larger := _resized(blocks, at, extent)):
                    break
                blocks = larger
            least = ceil_div(least, blocks.extents[at])
    return complete(blocks)


def _panels(start: Blocks) -> Iterator[Blocks]:
    """A matmul's classic blocks, which doubling seldom reaches: whole tiles, and a sum as long as fits.

    One tile's rows, or its columns, stay in the first cache while the other operand passes from the second.
    """
    work, vectors, size = start.work, start.vectors, start.work.arithmetic.itemsize
    rows, columns = register_tile(vectors, LONGEST_LIST, LONGEST_LIST, 1 + (work.arithmetic.kind == "c"))
    rows *= start.width
    depth = min(work.extents["K"], vectors.level1_bytes // (rows * size))
    passing = vectors.level2_bytes // (depth * size)
    for lengths in ((rows, passing), (passing // 4, 3 * columns), (4 * rows, passing)):
        extents = list(start.extents)
        for group, most, unit in zip("MNK", (*lengths, depth), (rows, columns, 1)):
            inner = 1
            for at in dict.fromkeys([*start.lanes * (group == "M"), *work.list_order[group]]):
                if at not in start.lanes[:-1]:
                    even = _even_extent(work.axes[at].size, most // inner, unit // math.gcd(unit, inner))
                    extents[at] = max(even, extents[at])
                inner *= extents[at]
        if _fits(blocks := dataclasses.replace(start, extents=tuple(extents))):
            yield blocks


def _reordered(tiles: Tiles) -> Iterator[Tiles]:
    orders = ORDERS if tiles.blocks.lengths["B"] > 1 else ORDERS[:2]
    return (complete(tiles.blocks, order) for order in orders if order != tiles.order)


def _improved(tiles: Tiles, rounds: int) -> Tiles:
    """Take the best small change each time, until none helps."""
    for _ in range(rounds):
        grown = (complete(blocks, tiles.order) for blocks in _larger(tiles.blocks))
        best = min([tiles, *grown], key=_cycles)
        if best.cycles > SLIGHT_GAIN * tiles.cycles:
            shrunk = (complete(blocks, tiles.order) for blocks in _smaller(tiles.blocks))
            best = min([best, *shrunk, *_reordered(tiles)], key=_cycles)
        if best.cycles > NO_GAIN * tiles.cycles:
            return best
        tiles = best
    return tiles


@functools.lru_cache(4096)
def tilings(work: DenseWork, vectors: Vectors) -> list[Tiles]:
    """A plan for each choice of lanes, most promising first. Only the best few are searched to the end."""
    starts = [*_smallest_blocks(work, False, vectors)]
    if work.groups["N"]:
        starts += _smallest_blocks(work.swapped(), True, vectors)
    plans = sorted(map(_seeded, starts), key=_cycles)
    for count, rounds in SEARCH:
        plans[:count] = [_improved(tiles, rounds) for tiles in plans[:count]]
        plans.sort(key=_cycles)
    if min(work.extents[group] for group in "MNK") >= MATMUL_EXTENT:
        lanes = {(x.blocks.swapped, x.blocks.lanes) for x in plans[:PANELLED_PLANS]}
        chosen = (x for x in starts if x.lane_group == "M" and (x.swapped, x.lanes) in lanes)
        panels = sorted((complete(blocks) for start in chosen for blocks in _panels(start)), key=_cycles)
        plans += dict.fromkeys(x for tiles in panels[:2] if (x := _improved(tiles, 4)) not in plans)
    return sorted(plans, key=_cycles)
