"""The sum of one tile over one block, in registers."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jaxops._backends.common.contraction_layout import LHS, RHS
from jaxops._backends.llvm.code import Int, Value
from jaxops._backends.llvm.dense.tiles import Tiles
from jaxops._backends.llvm.dense.views import LANES, View, digits_of
from jaxops._backends.llvm.vectors import Arithmetic, Pieces

# The loads and multiply-adds in one round of the innermost loop, beyond which it is not unrolled.
UNROLLED_INSTRUCTIONS = 80
MOST_PREFETCHES = 12
FRACTION = 2**16


@dataclasses.dataclass(frozen=True, eq=False)
class Prefetch:
    """The cache lines of a later block, to be asked for at an even pace over this block's tiles."""

    start: Int
    lines: np.ndarray


class MicroKernel:
    def __init__(self, numbers: Arithmetic, tiles: Tiles, views: Sequence[View]) -> None:
        self.numbers, self.code, self.tiles, self.views = numbers, numbers.code, tiles, views
        blocks = self.blocks = tiles.blocks
        # The digits of each loop. One that may start late is the outermost of its loop.
        self.loops: list[list[int]] = [[]]
        for at in digits_of(blocks, "K"):
            if self.loops[-1] and (self._skips(at) or (at == LANES and self.blocks.masks_lanes)):
                self.loops.append([])
            self.loops[-1].append(at)
        self.unrolled = self._unrolling()

    def _skips(self, digit: int) -> bool:
        return self.blocks.is_ragged(self.blocks.lanes[-1] if digit == LANES else digit)

    def _unrolling(self) -> int:
        digits, (rows, columns) = self.loops[-1], self.tiles.tile
        length = len(self.views[LHS].table(digits))
        if self.blocks.masks_lanes:
            return 1
        if digits and self._skips(digits[0]):
            extent, size = self.blocks.extents[digits[0]], self.blocks.work.axes[digits[0]].size
            length = math.gcd(length, length // extent * (-size % extent))
        loads = sum(view.pieces * count for view, count in zip(self.views, (rows, columns)))
        most = max(UNROLLED_INSTRUCTIONS // (rows * columns * self.numbers.parts + loads), 1)
        return max(count for count in range(1, min(most, 4) + 1) if length % count == 0)

    def _prefetch(self, prefetch: Prefetch, rounds_done: Int, rounds: int) -> None:
        count = min(math.ceil(len(prefetch.lines) / rounds), MOST_PREFETCHES)
        pace = min(len(prefetch.lines) * FRACTION // rounds, count * FRACTION)
        lines = np.pad(prefetch.lines[:, 0], (0, count), "edge")
        for offset in self.code.items(lines, rounds_done * pace // FRACTION, count):
            self.code.prefetch(prefetch.start + offset)

    def _multiply(self, places: Sequence[Sequence[Pieces]], totals: list[Value], mask: Value | None) -> None:
        """Add one term to each of `totals`, which go by row, then by column, then by component."""
        numbers, width = self.numbers, self.blocks.width

        def masked(vector: Value) -> Value:
            return vector if mask is None else numbers.builder.select(mask, vector, numbers.filled(width, 0))

        rows = [masked(numbers.load(place, self.views[LHS].dtype, width)) for place in places[LHS]]
        if len(places) == 1:
            totals[: len(rows)] = map(numbers.builder.fadd, totals, rows)
            return
        for column, place in enumerate(places[RHS]):
            if self.blocks.is_vector(RHS):
                factors = numbers.components(masked(numbers.load(place, self.views[RHS].dtype, width)))
            else:
                factors = numbers.broadcast_components(place[0], self.views[RHS].dtype, width)
            for part, factor in enumerate(factors):
                for row, vector in enumerate(rows):
                    at = (row * len(places[RHS]) + column) * numbers.parts + part
                    totals[at] = numbers.multiply_add(vector, factor, totals[at])

    def _mask(self, vector: Int, seen: Int) -> Value:
        """The lanes of this vector that neither an earlier vector nor an earlier block has held."""
        width, first = self.blocks.width, vector * self.blocks.width
        return self.numbers.lanes_from(
            first.at_least(seen) - first.at_most(self.blocks.lane_length - width), width
        )

    def emit(
        self,
        places: Sequence[Sequence[Pieces]],
        skips: dict[int, Int],
        tile: Int,
        prefetches: Sequence[Prefetch],
    ) -> list[Value]:
        """The tile's sums, row by row.

        Args:
            places: where each row of lhs and each column of rhs starts.
            skips: for each ragged axis of the sum, how much of it the previous block covered.
            tile: how many of the block's tiles came before.
        """
        code, numbers, blocks = self.code, self.numbers, self.blocks
        parts = numbers.parts if len(places) > 1 else 1
        # Only -0 leaves every number as it is, and a permutation must.
        totals = [numbers.filled(blocks.width, -0.0 if blocks.work.extents["K"] == 1 else 0.0)]
        totals *= math.prod(self.tiles.tile) * parts
        count, tile_count = len(totals), math.prod(self.tiles.tile_counts.values())
        rounds = blocks.lengths["K"] // self.unrolled
        # A few lines are asked for ahead of the loop, which then holds nothing but arithmetic.
        paced = [x for x in prefetches if len(x.lines) > MOST_PREFETCHES * tile_count]
        for prefetch in prefetches:
            if prefetch not in paced:
                self._prefetch(prefetch, tile, tile_count)
        if paced:
            totals.append(tile * rounds)
        with contextlib.ExitStack() as stack:
            for digits in self.loops:
                unrolled = self.unrolled if digits is self.loops[-1] else 1
                tables = [view.table(digits) for view in self.views]
                length, first, seen = len(tables[LHS]), code.integer(0), code.integer(0)
                if digits and self._skips(digits[0]):
                    at = blocks.lanes[-1] if digits[0] == LANES else digits[0]
                    seen = skips[at] * (
                        (blocks.lane_length if digits[0] == LANES else length) // blocks.extents[at]
                    )
                    first = seen // (blocks.width if digits[0] == LANES else unrolled)
                index = stack.enter_context(code.loop(first, length // unrolled, totals))
                rows = [code.row(table.reshape(length // unrolled, -1), index) for table in tables]
                terms = [
                    [
                        [
                            [start + row[term * view.pieces + at] for at, start in enumerate(place)]
                            for place in operand
                        ]
                        for operand, view, row in zip(places, self.views, rows)
                    ]
                    for term in range(unrolled)
                ]
                places = terms[0]
            if paced:
                for prefetch in paced:
                    self._prefetch(prefetch, totals[-1], tile_count * rounds)
                totals[-1] += 1
            for term in terms:
                self._multiply(term, totals, self._mask(index, seen) if self.blocks.masks_lanes else None)
        sums = (
            totals[:count]
            if parts == 1
            else [numbers.combined(totals[at : at + 2]) for at in range(0, count, 2)]
        )
        return [numbers.summed(vector) for vector in sums] if blocks.lane_group == "K" else sums
