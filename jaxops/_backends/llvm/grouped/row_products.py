"""Rows times their matrices: added into targets, or multiplied by other rows to give scores."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from jaxops._backends.llvm.code import I32, Int
from jaxops._backends.llvm.cpus import LINE_BYTES
from jaxops._backends.llvm.grouped.frame import Frame
from jaxops._backends.llvm.grouped.panels import Panels
from jaxops._backends.llvm.grouped.stretches import Stretches
from jaxops._core.arrays import ceil_div

# Rows are fetched about this many vector multiply-adds before they are needed.
AHEAD_PRODUCTS = 4096
AHEAD_ROWS = 8


class Rows(NamedTuple):
    """For each position in some order of rows, the addresses of its things. `left` may look past the end."""

    left: Callable[[Int], Int]
    scale: Callable[[Int], Int | None]
    slot: Callable[[Int], Int]


class _Products:
    """Adds products to rows of sums, one block of columns wide. Each is a slot, and the first is dropped."""

    def __init__(self, frame: Frame, slots: int) -> None:
        self.frame, self.code, self.work, self.blocks = frame, frame.code, frame.work, frame.blocks
        self.panels = Panels(frame, self.blocks.height, self.blocks.depths.block)
        self._places = frame.reserve(8 * self.blocks.height)
        self._slot_bytes = self.panels.count * self.panels.term_bytes
        self._sums = frame.reserve((slots + 1) * self._slot_bytes)

    def sums(self, slot: Int) -> Int:
        return self._sums + slot * self._slot_bytes

    def clear(self, slots: Int) -> None:
        self.frame.clear(self._sums, (slots + 1) * self._slot_bytes)

    def _pack_matrix(self, group: Int, depth_block: Int, column_block: Int) -> None:
        frame, work, depths, columns = self.frame, self.work, self.blocks.depths, self.blocks.columns
        steps = (1, work.depth) if work.is_transposed else (work.width, 1)
        corner = depth_block * (depths.block * steps[0]) + column_block * (columns.block * steps[1])
        source = frame.element("matrix", group * (work.depth * work.width) + corner)
        if work.is_transposed:
            for terms in frame.lengths(depths, depth_block):
                self.panels.pack_transposed(source, terms, frame.length(columns, column_block))
            return
        for length in frame.lengths(columns, column_block):
            with self.code.loop(0, frame.length(depths, depth_block)) as term:
                row = frame.element("matrix", term * work.width, source)
                frame.prefetch(
                    "matrix", row + AHEAD_ROWS * work.width * work.dtype("matrix").itemsize, length
                )
                self.panels.pack_term(term, "matrix", row, length)

    def _pack_rows(self, rows: Rows, first: Int, stop: Int, depth_block: Int) -> None:
        code, depths = self.code, self.blocks.depths
        count = (stop - first).at_most(self.blocks.height)
        for length in self.frame.lengths(depths, depth_block):
            with code.loop(0, count) as at:
                source = self.frame.element("left", depth_block * depths.block, rows.left(first + at))
                self.panels.pack_left(at, source, length, rows.scale(first + at))
                code.store(self._places + at * 8, self.sums(rows.slot(first + at)))
        with code.counting(count, self.blocks.height) as at:
            code.store(self._places + at * 8, self._sums)

    def _look_ahead(self, rows: Rows, first: Int, panel: Int, depth_block: Int) -> None:
        """Each tile fetches its share of some later rows, and the sums that it will add to."""
        blocks, count = self.blocks, self.panels.count
        products = blocks.depths.block * count * blocks.vectors
        ahead = max(AHEAD_PRODUCTS // products, blocks.height)
        share = ceil_div(blocks.height, count)
        with self.code.when((panel * share).compared("<", blocks.height)):
            for at in range(share):
                row = rows.left(first + panel * share + (ahead + at))
                start = self.frame.element("left", depth_block * blocks.depths.block, row)
                self.frame.prefetch("left", start, blocks.depths.block)
        if blocks.depths.block * blocks.vectors * blocks.height >= AHEAD_PRODUCTS // 8:
            for at in range(blocks.height):
                start = self.code.load(self._places + at * 8) + panel * self.panels.term_bytes
                for offset in range(0, self.panels.term_bytes, LINE_BYTES):
                    self.code.prefetch(start + offset)

    def add(self, rows: Rows, group: Int, start: Int, stop: Int, column_block: Int) -> None:
        """The rows at some positions, of which there is at least one, times one block of a group's matrix."""
        code, panels, height, depths = self.code, self.panels, self.blocks.height, self.blocks.depths
        strides, multiple = (panels.row_bytes, self.frame.itemsize), math.gcd(depths.block, depths.last)
        with code.loop(0, depths.count) as depth_block:
            self._pack_matrix(group, depth_block, column_block)
            with code.loop(0, (stop - start + (height - 1)) // height) as number:
                first = start + number * height
                self._pack_rows(rows, first, stop, depth_block)
                with code.loop(0, panels.count_in(column_block)) as panel:
                    self._look_ahead(rows, first, panel, depth_block)
                    terms = self.frame.length(depths, depth_block)
                    for at, vectors in enumerate(panels.tile(panels.rows, strides, panel, terms, multiple)):
                        panels.add(vectors, code.load(self._places + at * 8), panel)


class _ByGroup:
    """A stretch's rows, ordered by group with a stable counting sort. Its targets get slots from 1 up."""

    def __init__(self, frame: Frame, stretches: Stretches) -> None:
        self.frame, self.code, self.work, self.stretches = frame, frame.code, frame.work, stretches
        length = frame.blocks.stretches.block
        self.most_slots = min(length, self.work.targets, length // max(self.work.pooled, 1) + 2)
        # A record holds the row of `left`, the slot, and the scale.
        self._record_bytes = 8 + frame.itemsize * self.work.is_scaled
        self._unsorted, self._records = (frame.reserve(length * self._record_bytes) for _ in range(2))
        self._groups, self._targets = frame.reserve(4 * length), frame.reserve(4 * (self.most_slots + 1))
        self._bounds = frame.reserve(4 * (self.work.groups + 3))
        self._stretch, self._slots = frame.header + 8, frame.header + 16
        self.rows = Rows(self._left, self._scale, lambda at: self.code.load(self._record(at) + 4, I32))

    def _record(self, position: Int) -> Int:
        return self._records + position * self._record_bytes

    def _left(self, position: Int) -> Int:
        record = self._record(position.at_most(self.frame.blocks.stretches.block - 1))
        return self.frame.element("left", self.code.load(record, I32) * self.work.depth)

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
                    products.add(order.rows, group, start, stop, column_block)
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
            products.add(rows, group, start, stop, column_block)

            def right(rank: Int) -> Int:
                return frame.element(
                    "right", column_block * columns.block, frame.right_of(stretches.row_near(rank))
                )

            for length in frame.lengths(columns, column_block):
                with code.loop(start, stop) as rank:
                    frame.prefetch("right", right(rank + AHEAD_ROWS), length)
                    part = _dot(frame, products.sums(rows.slot(rank)), right(rank), length)
                    frame.store(
                        code.builder.fadd(frame.load(totals, rank - start, 1), part), totals, rank - start
                    )
        with code.loop(start, stop) as rank:
            frame.store(frame.load(totals, rank - start, 1), frame.buffers["score"], stretches.row(rank))
    return blocks.stretches.count
