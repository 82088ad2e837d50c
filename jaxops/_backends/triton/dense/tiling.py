"""Search for the tiles that the cost model likes best."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from jaxops._backends.common.contraction_layout import GROUPS, TENSORS, ContractionAxis, ContractionLayout
from jaxops._backends.triton.dense.cost import tile_seconds
from jaxops._backends.triton.dense.tiles import ContractionTiles, Strand
from jaxops._core.devices import LINE_BYTES, SECTOR_BYTES, Gpu

SMALLEST_DOT = 16
LARGEST_DOT = 256
LARGEST_MULTIPLY_ADD = 4096  # words of the sum; past this ptxas may spill to fit one more program
MAX_REGISTERS = 240  # of 255, with a margin for the estimate


def _strands(layout: ContractionLayout, reach: int) -> tuple[Strand, ...]:
    """Start a strand at each tensor's innermost axes, as many as span `reach` bytes."""
    by_size = sorted(TENSORS, key=lambda tensor: -layout.nbytes[tensor])
    chains: list[list[ContractionAxis]] = []
    leaders = {axes[0] for axes in layout.axes_of if axes}
    for tensor in by_size:
        axes = layout.axes_of[tensor]
        for position, axis in enumerate(axes):
            if axis.strides[tensor] * layout.itemsizes[tensor] >= reach:
                break
            if any(axis in chain for chain in chains):
                continue
            before = [c for c in chains if c[-1] in axes[:position] and c[-1].group == axis.group]
            if before and axis not in leaders:
                before[0].append(axis)
            else:
                chains.append([axis])
    for axis in dict.fromkeys(axis for tensor in by_size for axis in layout.axes_of[tensor]):
        if not any(axis in chain for chain in chains):
            if home := next((chain for chain in chains if chain[0].group == axis.group), None):
                home.append(axis)
            else:
                chains.append([axis])
    return tuple(
        Strand(chain[0].group, tuple(chain), math.prod(a.size for a in chain)) for chain in chains[::-1]
    )


def _resized(tiles: ContractionTiles, factors: dict[int, float]) -> ContractionTiles:
    strands = (s._replace(tile=int(s.tile * factors.get(i, 1))) for i, s in enumerate(tiles.strands))
    return dataclasses.replace(tiles, strands=tuple(strands))


def _fits(tiles: ContractionTiles) -> bool:
    if min(tiles.shape.values()) < 1:
        return False
    if tiles.layout.is_matrix_work and not all(SMALLEST_DOT <= tiles.shape[g] <= LARGEST_DOT for g in "MNK"):
        return False
    if not tiles.layout.is_matrix_work and tiles.accumulator_words > LARGEST_MULTIPLY_ADD:
        return False
    return tiles.shared_memory <= tiles.gpu.shared_memory and tiles.registers <= MAX_REGISTERS


def _smallest(tiles: ContractionTiles) -> ContractionTiles:
    if not tiles.layout.is_matrix_work:
        return tiles
    fastest = {strand.group: position for position, strand in enumerate(tiles.strands)}
    return _resized(tiles, {fastest[group]: SMALLEST_DOT for group in GROUPS if group != "B"})


def _neighbours(tiles: ContractionTiles) -> Iterator[ContractionTiles]:
    growing = [i for i, strand in enumerate(tiles.strands) if strand.tile < strand.extent]
    shrinking = [i for i, strand in enumerate(tiles.strands) if strand.tile > 1]
    moves: list[dict[int, float]] = [{i: factor} for i in growing for factor in (2, 4)]
    moves += [{i: 0.5} for i in shrinking]
    moves += [{i: 2, j: 0.5} for i in growing for j in shrinking if i != j]
    moves += [{i: 2, j: 2} for i, j in itertools.combinations(growing, 2)]
    for move in moves:
        if all(
            factor < 4 or 2 * tiles.strands[i].tile < tiles.strands[i].extent for i, factor in move.items()
        ):
            yield _resized(tiles, move)


def _descend(start: ContractionTiles) -> list[tuple[float, ContractionTiles]]:
    """Every tile met on the way down to a local minimum, with its time."""
    best = (tile_seconds(start), start)
    met = {start.strands: best}
    while True:
        for tiles in _neighbours(best[1]):
            if tiles.strands not in met and _fits(tiles):
                met[tiles.strands] = (tile_seconds(tiles), tiles)
        leader = min(met.values(), key=lambda entry: entry[0])
        if leader is best:
            return list(met.values())
        best = leader


@functools.lru_cache(1024)
def ranked_tiles(layout: ContractionLayout, gpu: Gpu, most: int = 12) -> tuple[ContractionTiles, ...]:
    # Only tensor cores treat their two operands differently.
    sides = [(layout, False), *[(layout.swapped(), True)] * layout.is_matrix_work]
    starts = dict.fromkeys(
        _smallest(ContractionTiles(side, gpu, _strands(side, reach), swapped))
        for side, swapped in sides
        for reach in (SECTOR_BYTES, LINE_BYTES)
    )
    met = sorted((entry for start in starts for entry in _descend(start)), key=lambda entry: entry[0])
    return tuple(tiles for _, tiles in met[:most])
