"""Rows times their matrices, summed into targets.

A stretch has the rows of neighbouring targets, so their sums stay in the cache. Within it rows go by group.
"""

from jaxops._backends.llvm.code import I32, Int
from jaxops._backends.llvm.grouped.blocks import most_targets
from jaxops._backends.llvm.grouped.frame import Frame
from jaxops._backends.llvm.grouped.products import FARTHEST, Products, Rows
from jaxops._backends.llvm.grouped.targets import Targets

AHEAD = 16  # rows whose numbers are on their way from memory


class _ByGroup:
    """A stretch's rows, ordered by group with a stable counting sort. Its targets get slots from 1 up."""

    def __init__(self, frame: Frame, stretches: Targets) -> None:
        self.frame, self.code, self.work, self.stretches = frame, frame.code, frame.work, stretches
        length = frame.blocks.stretches.block
        self.most_slots = most_targets(self.work, length)
        # A record holds the row of `left`, the slot, and the scale.
        self._record_bytes = 8 + frame.itemsize * self.work.is_scaled
        self._unsorted = frame.code.reserve(length * self._record_bytes)
        self._records = frame.code.reserve((length + FARTHEST) * self._record_bytes)
        self._groups, self._targets = (
            frame.code.reserve(4 * length),
            frame.code.reserve(4 * (self.most_slots + 1)),
        )
        self._bounds = frame.code.reserve(4 * (self.work.groups + 3))
        self._stretch, self._slots = map(self.code.remembered, range(2))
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
        return self.code.take_next(self._bounds + group * 4)

    def _copy_scale(self, source: Int, record: Int) -> None:
        self.frame.store(self.frame.load(source, 0, 1), record + 8, 0)

    def _collect(self, first: Int, count: Int) -> None:
        frame, code, work = self.frame, self.code, self.work
        carried = [code.integer(0), code.integer(-1)]
        with code.loop(0, count, carried) as at:
            if not work.pooled:
                later = self.stretches.row_near(first + at + AHEAD)
                for name in ("left_row", "group", "right_row"):
                    code.prefetch(frame.buffers[name] + later * 4)
            row, record = self.stretches.row(first + at), self._unsorted + at * self._record_bytes
            target = frame.number("right_row", row, work.rights - 1)
            slot = carried[0] + code.select(target.compared("!=", carried[1]), 1, 0)
            group = frame.number("group", row, work.groups)
            code.store(self._targets + slot * 4, target, I32)
            code.store(self._groups + at * 4, group, I32)
            code.store(record, frame.number("left_row", row, work.lefts - 1), I32)
            code.store(record + 4, slot, I32)
            if scale := frame.scale_of(row):
                self._copy_scale(scale, record)
            self._take_next(group + 2)
            carried[:] = slot, target
        code.store(self._slots, carried[0])

    def sort(self, stretch: Int, first: Int, count: Int) -> None:
        """Unless this thread's last task had the same stretch."""
        code, groups = self.code, self.work.groups
        with code.when(code.load(self._stretch).compared("!=", stretch + 1)):
            code.store(self._stretch, stretch + 1)
            self.frame.clear(self._bounds, 4 * (groups + 3))
            self._collect(first, count)
            # A group's counter lies one place after its start, where it ends up as the next group's start.
            total = [code.integer(0)]
            with code.loop(2, groups + 2, total) as at:
                total[0] += self.start(at)
                code.store(self._bounds + at * 4, total[0], I32)
            with code.loop(0, count) as at:
                source = self._unsorted + at * self._record_bytes
                record = self._record(self._take_next(code.load(self._groups + at * 4, I32) + 1))
                code.store(record, code.load(source))
                if self.work.is_scaled:
                    self._copy_scale(source + 8, record)


def sum_into_targets(frame: Frame, stretches: Targets) -> int:
    """A task has a stretch and a block of columns. Returns the number of tasks."""
    code, columns, order = frame.code, frame.blocks.columns, _ByGroup(frame, stretches)
    products = Products(frame, order.most_slots)
    with code.tasks() as task:
        stretch, column_block = task // columns.count, task % columns.count
        first, last = stretches.ranks(stretch, 0, frame.work.targets)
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
