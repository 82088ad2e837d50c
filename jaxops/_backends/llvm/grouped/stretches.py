"""The rows in the order of their targets, cut into equal stretches, and the targets that outlast one.

A task has one stretch, so skew cannot unbalance it and the number of threads cannot change a sum. It writes
the targets that lie within it. A second stage adds up the parts of the others, and clears those with no rows.
"""

import contextlib
from collections.abc import Iterator

from jaxops._backends.llvm.code import I32, Int
from jaxops._backends.llvm.grouped.blocks import Cut
from jaxops._backends.llvm.grouped.frame import Frame
from jaxops._backends.llvm.grouped.work import MATRIX

CLOSING_ELEMENTS = 1 << 14  # in one task of the second stage


class Stretches:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.code, self.work, self.cut = frame, frame.code, frame.work, frame.blocks.stretches
        work = self.work
        self.elements = work.width * (work.depth if work.form == MATRIX else 1)  # of a target
        self.can_split = self.cut.count > 1 and not (work.pooled and self.cut.block % work.pooled == 0)
        self.needs_closing = self.can_split or not work.pooled
        self.shared_bytes = self.can_split * self.cut.count * 2 * self.elements * frame.itemsize
        self._pieces = Cut(self.elements, min(self.elements, CLOSING_ELEMENTS))
        self._targets = Cut(work.targets, CLOSING_ELEMENTS // self._pieces.block)
        self.closing_tasks = self._targets.count * self._pieces.count

    def start(self, target: Int | int) -> Int:
        """The rank of a target's first row."""
        if self.work.pooled:
            return self.code.integer(target) * self.work.pooled
        return self.code.load(self.frame.buffers["table"] + target * 4, I32)

    def row(self, rank: Int) -> Int:
        if self.work.pooled:
            return rank
        return self.code.load(self.frame.buffers["table"] + (rank + self.work.targets + 1) * 4, I32)

    def row_near(self, rank: Int) -> Int:
        """For a look ahead, which may go past the end."""
        return self.row(rank.at_most(self.work.rows - 1))

    def ranks(self, stretch: Int) -> tuple[Int, Int]:
        """Padding belongs to no target, so the second may not be greater."""
        first = stretch * self.cut.block
        return first.at_least(self.start(0)), (first + self.cut.block).at_most(self.start(self.work.targets))

    @contextlib.contextmanager
    def runs(self, stretch: Int) -> Iterator[tuple[Int, Int, Int]]:
        """Where targets are groups: each group in a stretch, and the bounds of its ranks there."""
        first, last = self.ranks(stretch)
        carried = [first.value]
        with self.code.repeat(carried) as leave_if:
            start = Int(self.code, carried[0])
            leave_if(start.compared(">=", last))
            group = self.frame.number("group", self.row(start), self.work.groups - 1)
            stop = self.start(group + 1).at_least(start + 1).at_most(last)
            yield group, start, stop
            carried[0] = stop.value

    def _part(self, stretch: Int, began_here: Int | int) -> Int:
        return self.frame.buffers["shared"] + (stretch * 2 + began_here) * (
            self.elements * self.frame.itemsize
        )

    def destinations(self, stretch: Int, target: Int) -> Iterator[tuple[Int, str]]:
        """Each place that a stretch's sum for a target may go to, and as what, within a branch for it."""
        code, name = self.code, self.work.form
        whole = self.frame.element(name, target * self.elements)
        if not self.can_split:
            yield whole, name
            return
        begins = self.start(target).compared(">=", stretch * self.cut.block)
        ends = self.start(target + 1).compared("<=", (stretch + 1) * self.cut.block)
        is_whole = code.builder.and_(begins, ends)
        with code.when(is_whole):
            yield whole, name
        with code.when(code.builder.not_(is_whole)):
            yield self._part(stretch, code.select(begins, 1, 0)), "total"

    def _join(self, first: Int, last: Int, offset: Int, length: int, destination: Int) -> None:
        frame = self.frame
        for position, lanes in frame.along(length):
            total = [frame.load(self._part(first, 1), offset + position, lanes)]
            with self.code.loop(first + 1, last + 1, total) as later:
                part = frame.load(self._part(later, 0), offset + position, lanes)
                total[0] = self.code.builder.fadd(total[0], part)
            frame.store(total[0], destination, position, self.work.form)

    def close(self) -> None:
        """The second stage."""
        frame, code, name, pieces = self.frame, self.code, self.work.form, self._pieces
        with code.loop(frame.first_task, frame.last_task) as task:
            piece, lowest = task % pieces.count, task // pieces.count * self._targets.block
            with code.loop(lowest, (lowest + self._targets.block).at_most(self.work.targets)) as target:
                start, stop = self.start(target), self.start(target + 1)
                destination = frame.element(name, target * self.elements + piece * pieces.block)
                with code.when(start.compared("==", stop)):
                    frame.clear(destination, frame.length(pieces, piece) * self.work.dtype(name).itemsize)
                if self.can_split:
                    first, last = start // self.cut.block, (stop - 1).at_least(start) // self.cut.block
                    with code.when(first.compared("<", last)):
                        for length in frame.lengths(pieces, piece):
                            self._join(first, last, piece * pieces.block, length, destination)
