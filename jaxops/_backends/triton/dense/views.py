"""Turn tiles into the compile-time constants from which the kernel forms its addresses."""

import math
from typing import NamedTuple

from jaxops._backends.common.contraction_layout import ADDEND, GROUPS, LHS, OUT, RHS, TENSORS
from jaxops._backends.triton.dense.tiles import ContractionTiles, Strand
from jaxops._compat.triton_versions import THREADS_TAKE_FIRST_AXIS


class Span(NamedTuple):
    """A strand in one tensor. Its tile is number // period % tiles, of the program or of the step."""

    summed: bool
    period: int
    tiles: int
    tile: int
    extent: int
    lane_period: int
    digits: tuple[tuple[int, int, int], ...]  # the period, size and stride of each axis


class Side(NamedTuple):
    """One axis of a tile in registers."""

    lanes: int
    spans: tuple[Span, ...]
    contiguous: int  # the elements in one vector access, or 0 where this side's stride is not 1


class View(NamedTuple):
    """A tensor's tile in memory order, so that neighbouring threads touch neighbouring addresses.

    Reshaping to `split`, permuting by `order` and reshaping to `shape` takes an operand from memory
    order to the order of the product, and the result the other way.
    """

    sides: tuple[Side, ...]
    split: tuple[int, ...]
    order: tuple[int, ...]
    shape: tuple[int, ...]
    wide: bool  # offsets need 64 bits


def _periods(tiles: ContractionTiles) -> dict[Strand, int]:
    """Neighbouring programs walk the largest tensor in memory order, and reuse its tile first."""
    largest = max(TENSORS, key=lambda tensor: tiles.layout.nbytes[tensor])
    operand = max((LHS, RHS), key=lambda tensor: tiles.layout.nbytes[tensor])
    periods = {}
    for summed, tensor in ((False, largest), (True, operand)):
        period = 1
        strands = (strand for strand in tiles.strands if (strand.group == "K") == summed)
        for strand in sorted(strands, key=lambda strand: strand.axes[0].strides[tensor]):
            periods[strand] = period
            period *= strand.count
    return periods


def _side(strands: list[Strand], tensor: int, periods: dict[Strand, int], vector: int) -> Side:
    spans, lanes, contiguous = [], 1, 0
    for strand in strands[::-1]:
        sizes = [axis.size for axis in strand.axes]
        digits = tuple((math.prod(sizes[:i]), a.size, a.strides[tensor]) for i, a in enumerate(strand.axes))
        spans.append(
            Span(
                strand.group == "K", periods[strand], strand.count, strand.tile, strand.extent, lanes, digits
            )
        )
        if lanes == 1 and strand.tile > 1 and strand.axes[0].strides[tensor] == 1:
            contiguous = math.gcd(strand.tile, sizes[0], vector)
        lanes *= strand.tile
    return Side(lanes, tuple(spans), contiguous)


def _view(tiles: ContractionTiles, tensor: int, groups: str, addressed: int) -> View:
    """`groups` is the order of the product; `addressed` is the tensor whose strides are followed."""

    def stride(strand: Strand) -> float:
        return strand.axes[0].strides[tensor] if strand.tile > 1 else math.inf

    held = [strand for strand in tiles.strands if tensor in GROUPS[strand.group]]
    in_product = [[strand for strand in held if strand.group == group] for group in groups]
    in_memory = [sorted(strands, key=stride, reverse=True) for strands in in_product]
    # Vector loads tell Triton the order by themselves, and it pipelines them best with no transpose.
    vector = tiles.vector_length(tensor)
    if tensor == OUT or vector == 1 or not tiles.layout.is_matrix_work:
        in_memory.sort(key=lambda strands: min(map(stride, strands), default=math.inf), reverse=True)
        if THREADS_TAKE_FIRST_AXIS and (vector == 1 or len(groups) > 2):
            in_memory.reverse()
    # A batch tile of one is no axis in registers, but it still moves the addresses.
    in_memory[0] = [strand for strand in held if strand.group not in groups] + in_memory[0]
    sides = tuple(_side(strands, addressed, _periods(tiles), vector) for strands in in_memory)

    source, target = (in_product, in_memory) if tensor == OUT else (in_memory, in_product)
    before, after = ([s for strands in side for s in strands if s.tile > 1] for side in (source, target))
    shape = tuple(math.prod(strand.tile for strand in strands) for strands in target)
    reach = math.prod(strand.extent for strand in held) * (tiles.splits if tensor == OUT else 1)
    wide = max([reach, *(strand.count * strand.tile for strand in held)]) >= 2**31
    order = tuple(map(before.index, after))
    if order == tuple(range(len(order))):
        return View(sides, (), (), shape, wide)
    return View(sides, tuple(strand.tile for strand in before), order, shape, wide)


def views(tiles: ContractionTiles) -> tuple[View, View, View, View]:
    """Of lhs, rhs, the result and the addend."""
    if not tiles.layout.is_matrix_work:
        lhs, rhs, out = "KBM", "KBN", "BMN"  # with K first, each thread sums lanes of its own
    else:
        batch = "B" * (tiles.shape["B"] > 1)
        lhs, rhs, out = batch + "MK", batch + "KN", batch + "MN"
    factors = _view(tiles, LHS, lhs, LHS), _view(tiles, RHS, rhs, RHS)
    return *factors, _view(tiles, OUT, out, OUT), _view(tiles, OUT, out, ADDEND)
