"""Multiply some rows of one group by a block of columns of its matrix."""

import math
from collections.abc import Callable
from typing import NamedTuple

from jaxops._backends.llvm.code import Int
from jaxops._backends.llvm.cpus import LINE_BYTES
from jaxops._backends.llvm.grouped.frame import UNROLL, Frame
from jaxops._backends.llvm.grouped.lookahead import Lookahead
from jaxops._backends.llvm.grouped.panels import Panels
from jaxops._core.arrays import ceil_div

# Rows are fetched about this many vector multiply-adds before they are needed.
AHEAD_PRODUCTS = 4096
FARTHEST = 64  # rows


class Rows(NamedTuple):
    """For each position in some order of rows, the addresses of its things. They may look past the end."""

    left: Callable[[Int], Int]
    scale: Callable[[Int], Int | None]
    slot: Callable[[Int], Int]


class Products:
    """Adds products to rows of sums, one block of columns wide. Each is a slot, and the first is dropped."""

    def __init__(self, frame: Frame, slots: int) -> None:
        self.frame, self.code, self.work, self.blocks = frame, frame.code, frame.work, frame.blocks
        work, blocks, depths, columns = self.work, self.blocks, self.blocks.depths, self.blocks.columns
        self.panels = Panels(frame, blocks.height, depths.block)
        self._places = frame.code.reserve(8 * blocks.height)
        self._slot_bytes = self.panels.count * self.panels.term_bytes
        self._sums = frame.code.reserve((slots + 1) * self._slot_bytes)
        # A block of a matrix lies in memory as so many pieces of rows, this long and this far apart.
        self._pieces, length, self._stride = (
            (columns.block, depths.block, work.depth)
            if work.is_transposed
            else (depths.block, columns.block, work.width)
        )
        self._piece_lines = frame.lines("matrix", length, self._stride)
        self._left_lines = frame.lines("left", depths.block, work.depth)
        self._slot_lines = list(range(0, self._slot_bytes, LINE_BYTES)) if blocks.streams_matrices else []
        own = blocks.height * (len(self._left_lines) + len(self._slot_lines))
        strips = ceil_div(blocks.stretches.block, work.groups * blocks.height)
        lines = own + len(self._piece_lines) * ceil_div(self._pieces, strips) * blocks.streams_matrices
        self._ahead = Lookahead(frame, lines, self.panels.count * ceil_div(depths.block, UNROLL))
        self._most_pieces = (self._ahead.capacity - own) // len(self._piece_lines)

    def sums(self, slot: Int) -> Int:
        return self._sums + slot * self._slot_bytes

    def clear(self, slots: Int) -> None:
        self.frame.clear(self._sums, (slots + 1) * self._slot_bytes)

    def _corner(self, group: Int, depth_block: Int, column_block: Int) -> Int:
        work, blocks = self.work, self.blocks
        steps = (1, work.depth) if work.is_transposed else (work.width, 1)
        corner = depth_block * (blocks.depths.block * steps[0]) + column_block * (
            blocks.columns.block * steps[1]
        )
        return self.frame.element("matrix", group * (work.depth * work.width) + corner)

    def _pack_matrix(self, source: Int, depth_block: Int, column_block: Int) -> None:
        frame, depths, columns = self.frame, self.blocks.depths, self.blocks.columns
        if self.work.is_transposed:
            for terms in frame.lengths(depths, depth_block):
                self.panels.pack_transposed(source, terms, frame.length(columns, column_block))
            return
        for length in frame.lengths(columns, column_block):
            with self.code.loop(0, frame.length(depths, depth_block)) as term:
                self.panels.pack_term(
                    term, "matrix", frame.element("matrix", term * self._stride, source), length
                )

    def _pack_rows(self, rows: Rows, first: Int, stop: Int, depth_block: Int) -> None:
        """And note which later rows to fetch."""
        frame, code, blocks, depths = self.frame, self.code, self.blocks, self.blocks.depths
        count = (stop - first).at_most(blocks.height)
        products = depths.block * self.panels.count * blocks.vectors
        distance = min(max(AHEAD_PRODUCTS // products, blocks.height), FARTHEST)
        for length in frame.lengths(depths, depth_block):
            with code.loop(0, count) as at:
                position, later = first + at, first + at + distance
                source, following = (
                    frame.element("left", depth_block * depths.block, rows.left(x)) for x in (position, later)
                )
                self.panels.pack_left(at, source, length, rows.scale(position))
                code.store(self._places + at * 8, self.sums(rows.slot(position)))
                self._ahead.add(following, self._left_lines)
                if self._slot_lines:
                    self._ahead.add(self.sums(rows.slot(later)), self._slot_lines)
        with code.counting(count, blocks.height) as at:
            code.store(self._places + at * 8, self._sums)

    def _fetch_share(self, corner: Int, strip: Int, strips: Int) -> None:
        """Each strip of rows fetches its share of the next block of a matrix."""
        share = ((strips + (self._pieces - 1)) // strips).at_most(self._most_pieces)
        with self.code.counting(strip * share, ((strip + 1) * share).at_most(self._pieces)) as piece:
            self._ahead.add(self.frame.element("matrix", piece * self._stride, corner), self._piece_lines)

    def add(
        self, rows: Rows, start: Int, stop: Int, block: tuple[Int, Int], following: tuple[Int, Int]
    ) -> None:
        """Multiply the rows at some positions, of which there is at least one.

        Args:
            block: their group, and a block of its columns.
            following: a guess at the next such.
        """
        code, panels, height, depths = self.code, self.panels, self.blocks.height, self.blocks.depths
        strides, multiple = (panels.row_bytes, self.frame.itemsize), math.gcd(depths.block, depths.last)
        (group, column_block), strips = block, (stop - start + (height - 1)) // height
        with code.loop(0, depths.count) as depth_block:
            terms, count = self.frame.length(depths, depth_block), panels.count_in(column_block)
            self._pack_matrix(self._corner(group, depth_block, column_block), depth_block, column_block)
            next_corner = code.select(
                depth_block.compared("<", depths.count - 1),
                self._corner(group, depth_block + 1, column_block),
                self._corner(following[0], code.integer(0), following[1]),
            )
            with code.loop(0, strips) as strip:
                self._ahead.clear()
                self._pack_rows(rows, start + strip * height, stop, depth_block)
                if self.blocks.streams_matrices:
                    self._fetch_share(next_corner, strip, strips)
                self._ahead.spread_over(count * (terms // UNROLL))
                with code.loop(0, count) as panel:
                    tile = panels.tile(panels.rows, strides, panel, terms, multiple, self._ahead)
                    for at, vectors in enumerate(tile):
                        panels.add(vectors, code.load(self._places + at * 8), panel)
