"""Where a stretch's sums go. A second stage joins split targets, and clears those with no rows."""

import contextlib
from collections.abc import Iterator

from jaxops._backends.llvm.code import Int
from jaxops._backends.llvm.grouped.blocks import Cut
from jaxops._backends.llvm.grouped.frame import Frame
from jaxops._backends.llvm.grouped.work import MATRIX
from jaxops._backends.llvm.stretches import Path, Stretches

CLOSING_ELEMENTS = 1 << 14  # in one task of the second stage


class Targets(Stretches):
    def __init__(self, frame: Frame) -> None:
        self.frame, self.work, work = frame, frame.work, frame.work
        self.elements = work.width * (work.depth if work.form == MATRIX else 1)  # of a target
        length, nbytes = frame.blocks.stretches.block, self.elements * frame.itemsize
        path = Path(work.rows, work.targets, length, nbytes, pooled=work.pooled)
        super().__init__(frame.code, path, frame.buffers.get("table", frame.code.integer(0)))

    @contextlib.contextmanager
    def runs(self, stretch: Int) -> Iterator[tuple[Int, Int, Int]]:
        """Where targets are groups: each group in a stretch, and the bounds of its ranks there."""
        first, last = self.ranks(stretch, 0, self.work.targets)
        with self.code.repeat(carried := [first]) as leave_if:
            leave_if((start := carried[0]).compared(">=", last))
            group = self.frame.number("group", self.row(start), self.work.groups - 1)
            stop = self.start(group + 1).at_least(start + 1).at_most(last)
            yield group, start, stop
            carried[0] = stop

    def destinations(self, stretch: Int, target: Int) -> Iterator[tuple[Int, str]]:
        """Each place that a stretch's sum for a target may go to, and as what, within a branch for it."""
        code, name = self.code, self.work.form
        whole = self.frame.element(name, target * self.elements)
        if not self.path.can_split:
            yield whole, name
            return
        _, _, begins, ends = self.share(stretch, target)
        is_whole = code.builder.and_(begins, ends)
        with code.when(is_whole):
            yield whole, name
        with code.when(code.builder.not_(is_whole)):
            yield self.part(stretch, code.select(begins, 1, 0)), "total"

    def _join(self, first: Int, last: Int, offset: Int, length: int, destination: Int) -> None:
        frame = self.frame
        for position, lanes in frame.along(length):
            total = [frame.load(self.part(first, 1), offset + position, lanes)]
            with self.code.loop(first + 1, last + 1, total) as later:
                part = frame.load(self.part(later, 0), offset + position, lanes)
                total[0] = self.code.builder.fadd(total[0], part)
            frame.store(total[0], destination, position, self.work.form)

    def closing(self) -> int:
        """Returns the number of tasks."""
        frame, code, name = self.frame, self.code, self.work.form
        pieces = Cut(self.elements, min(self.elements, CLOSING_ELEMENTS))
        targets = Cut(self.work.targets, CLOSING_ELEMENTS // pieces.block)
        with code.tasks() as task:
            piece, lowest = task % pieces.count, task // pieces.count * targets.block
            with code.loop(lowest, (lowest + targets.block).at_most(targets.size)) as target:
                destination = frame.element(name, target * self.elements + piece * pieces.block)
                with code.when(self.start(target).compared("==", self.start(target + 1))):
                    frame.clear(destination, frame.length(pieces, piece) * self.work.dtype(name).itemsize)
                if self.path.can_split:
                    first, last = self.spanned(target)
                    with code.when(first.compared("<", last)):
                        for length in frame.lengths(pieces, piece):
                            self._join(first, last, piece * pieces.block, length, destination)
        return targets.count * pieces.count
