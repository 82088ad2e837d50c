"""Rows times their matrices: added into targets, or multiplied by other rows to give scores."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from jaxops._backends.llvm.code import I32, Int
from jaxops._backends.llvm.cpus import LINE_BYTES
from jaxops._backends.llvm.grouped.blocks import most_targets
from jaxops._backends.llvm.grouped.frame import UNROLL, Frame
from jaxops._backends.llvm.grouped.lookahead import Lookahead
from jaxops._backends.llvm.grouped.panels import Panels
from jaxops._backends.llvm.grouped.stretches import Stretches
from jaxops._core.arrays import ceil_div

# Rows are fetched about this many vector multiply-adds before they are needed.
AHEAD_PRODUCTS = 4096
AHEAD_ROWS, FARTHEST = 8, 64


class Rows(NamedTuple):
    """For each position in some order of rows, the addresses of its things. They may look past the end."""

    left: Callable[[Int], Int]
    scale: Callable[[Int], Int | None]
    slot: Callable[[Int], Int]


class _Products:
    """Adds products to rows of sums, one block of columns wide. Each is a slot, and the first is dropped."""

    def __init__(self, frame: Frame, slots: int) -> None:
        self.frame, self.code, self.work, self.blocks = frame, frame.code, frame.work, frame.blocks
        work, blocks, depths, columns = self.work, self.blocks, self.blocks.depths, self.blocks.columns
        self.panels = Panels(frame, blocks.height, depths.block)
        self._places = frame.reserve(8 * blocks.height)
        self._slot_bytes = self.panels.count * self.panels.term_bytes
        self._sums = frame.reserve((slots + 1) * self._slot_bytes)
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
        corner = depth_block * (blocks.depths.block * steps[0]) + column_block * (blocks.columns.block * steps[1])
        return self.frame.element("matrix", group * (work.depth * work.width) + corner)

    def _pack_matrix(self, source: Int, depth_block: Int, column_block: Int) -> None:
        frame, depths, columns = self.frame, self.blocks.depths, self.blocks.columns
        if self.work.is_transposed:
            for terms in frame.lengths(depths, depth_block):
                self.panels.pack_transposed(source, terms, frame.length(columns, column_block))
            return
        for length in frame.lengths(columns, column_block):
            with self.code.loop(0, frame.length(depths, depth_block)) as term:
                self.panels.pack_term(term, "matrix", frame.element("matrix", term * self._stride, source), length)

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

    def add(self, rows: Rows, start: Int, stop: Int, block: tuple[Int, Int], following: tuple[Int, Int]) -> None:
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


class _ByGroup:
    """A stretch's rows, ordered by group with a stable counting sort. Its targets get slots from 1 up."""

    def __init__(self, frame: Frame, stretches: Stretches) -> None:
        self.frame, self.code, self.work, self.stretches = frame, frame.code, frame.work, stretches
        length = frame.blocks.stretches.block
        self.most_slots = most_targets(self.work, length)
        # A record holds the row of `left`, the slot, and the scale.
        self._record_bytes = 8 + frame.itemsize * self.work.is_scaled
        self._unsorted = frame.reserve(length * self._record_bytes)
        self._records = frame.reserve((length + FARTHEST) * self._record_bytes)
        self._groups, self._targets = frame.reserve(4 * length), frame.reserve(4 * (self.most_slots + 1))
        self._bounds = frame.reserve(4 * (self.work.groups + 3))
        self._stretch, self._slots = frame.header + 8, frame.header + 16
        self.rows = Rows(self._left, self._scale, lambda at: self.code.load(self._record(at) + 4, I32))

    def _record(self, position: Int) -> Int:
        return self._records + position * self._record_bytes

    def _left(self, position: Int) -> Int:
        return self.frame.element("left", self.code.load(self._record(position), I32) * self.work.depth)

    def _scale(self, position: Int) -> Int | None:
        return self._record(position) + 8 if self.work.is_scaled else None

    def start(self, group: Int) -> Int:
        return self.code.load(self._bounds + group * 4, I32)

    def slots(self) -> Int:
        return self.code.load(self._slots)

    def target(self, slot: Int) -> Int:
        return self.code.load(self._targets + slot * 4, I32)

    def _take_next(self, group: Int) -> Int:
        self.code.store(self._bounds + group * 4, (taken := self.start(group)) + 1, I32)
        return taken

    def _copy_scale(self, source: Int, record: Int) -> None:
        self.frame.store(self.frame.load(source, 0, 1), record + 8, 0)

    def _collect(self, first: Int, count: Int) -> None:
        frame, code, work = self.frame, self.code, self.work
        carried = [code.integer(0).value, code.integer(-1).value]
        with code.loop(0, count, carried) as at:
            if not work.pooled:
                later = self.stretches.row_near(first + at + 2 * AHEAD_ROWS)
                for name in ("left_row", "group", "right_row"):
                    code.prefetch(frame.buffers[name] + later * 4)
            row, record = self.stretches.row(first + at), self._unsorted + at * self._record_bytes
            target = frame.number("right_row", row, work.rights - 1)
            slot = Int(code, carried[0]) + code.select(target.compared("!=", Int(code, carried[1])), 1, 0)
            group = frame.number("group", row, work.groups)
            code.store(self._targets + slot * 4, target, I32)
            code.store(self._groups + at * 4, group, I32)
            code.store(record, frame.number("left_row", row, work.lefts - 1), I32)
            code.store(record + 4, slot, I32)
            if scale := frame.scale_of(row):
                self._copy_scale(scale, record)
            self._take_next(group + 2)
            carried[:] = slot.value, target.value
        code.store(self._slots, Int(code, carried[0]))

    def sort(self, stretch: Int, first: Int, count: Int) -> None:
        """Unless this thread's last task had the same stretch."""
        code, groups = self.code, self.work.groups
        with code.when(code.load(self._stretch).compared("!=", stretch + 1)):
            code.store(self._stretch, stretch + 1)
            self.frame.clear(self._bounds, 4 * (groups + 3))
            self._collect(first, count)
            # A group's counter lies one place after its start, where it ends up as the next group's start.
            total = [code.integer(0).value]
            with code.loop(2, groups + 2, total) as at:
                total[0] = (Int(code, total[0]) + self.start(at)).value
                code.store(self._bounds + at * 4, Int(code, total[0]), I32)
            with code.loop(0, count) as at:
                source = self._unsorted + at * self._record_bytes
                record = self._record(self._take_next(code.load(self._groups + at * 4, I32) + 1))
                code.store(record, code.load(source))
                if self.work.is_scaled:
                    self._copy_scale(source + 8, record)


def sum_into_targets(frame: Frame, stretches: Stretches) -> int:
    """A task has a stretch and a block of columns. Returns the number of tasks."""
    code, columns, order = frame.code, frame.blocks.columns, _ByGroup(frame, stretches)
    products = _Products(frame, order.most_slots)
    with code.loop(frame.first_task, frame.last_task) as task:
        stretch, column_block = task // columns.count, task % columns.count
        first, last = stretches.ranks(stretch)
        with code.when(first.compared("<", last)):
            order.sort(stretch, first, last - first)
            products.clear(order.slots())
            with code.loop(0, frame.work.groups) as group:
                start, stop = order.start(group), order.start(group + 1)
                with code.when(start.compared("<", stop)):
                    products.add(order.rows, start, stop, (group, column_block), (group + 1, column_block))
            for length in frame.lengths(columns, column_block):
                with code.loop(1, order.slots() + 1) as slot:
                    for destination, name in stretches.destinations(stretch, order.target(slot)):
                        for position, lanes in frame.along(length):
                            vector = frame.load(products.sums(slot), position, lanes)
                            frame.store(vector, destination, column_block * columns.block + position, name)
    return frame.blocks.stretches.count * columns.count


def _dot(frame: Frame, sums: Int, right: Int, length: int) -> Int:
    numbers, add = frame.numbers, frame.code.builder.fadd
    wide, short = [numbers.filled(frame.blocks.lanes, 0)], []
    for position, lanes in frame.along(length, wide):
        product = numbers.multiply(
            frame.load(sums, position, lanes), frame.load(right, position, lanes, "right")
        )
        if lanes == frame.blocks.lanes:
            wide[0] = add(wide[0], product)
        else:
            short.append(numbers.summed(product))
    return functools.reduce(add, short, numbers.summed(wide[0]))


def scores(frame: Frame, stretches: Stretches) -> int:
    """A task has a stretch. The score of padding is left unwritten. Returns the number of tasks."""
    code, blocks, columns = frame.code, frame.blocks, frame.blocks.columns
    products, totals = (
        _Products(frame, blocks.stretches.block),
        frame.reserve(blocks.stretches.block * frame.itemsize),
    )
    with (
        code.loop(frame.first_task, frame.last_task) as stretch,
        stretches.runs(stretch) as (group, start, stop),
    ):
        rows = Rows(
            lambda rank: frame.left_of(stretches.row_near(rank)),
            lambda _: None,
            lambda rank: rank - start + 1,
        )
        frame.clear(totals, (stop - start) * frame.itemsize)
        with code.loop(0, columns.count) as column_block:
            products.clear(stop - start)
            following = group + (column_block + 1) // columns.count, (column_block + 1) % columns.count
            products.add(rows, start, stop, (group, column_block), following)

            def right(rank: Int) -> Int:
                return frame.element(
                    "right", column_block * columns.block, frame.right_of(stretches.row_near(rank))
                )

            for length in frame.lengths(columns, column_block):
                with code.loop(start, stop) as rank:
                    later = right(rank + AHEAD_ROWS)
                    for offset in frame.lines("right", length, frame.work.width):
                        code.prefetch(later + offset)
                    part = _dot(frame, products.sums(rows.slot(rank)), right(rank), length)
                    frame.store(
                        code.builder.fadd(frame.load(totals, rank - start, 1), part), totals, rank - start
                    )
        with code.loop(start, stop) as rank:
            frame.store(frame.load(totals, rank - start, 1), frame.buffers["score"], stretches.row(rank))
    return blocks.stretches.count
