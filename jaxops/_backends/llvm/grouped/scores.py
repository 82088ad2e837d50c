"""For each row, its `left` times its matrix times its `right`: the gradient of a scale."""

import functools

from jaxops._backends.llvm.code import Int, Value
from jaxops._backends.llvm.grouped.frame import Frame
from jaxops._backends.llvm.grouped.products import Products, Rows
from jaxops._backends.llvm.grouped.targets import Targets

AHEAD = 8  # rows; about one trip to memory


def _dot(frame: Frame, sums: Int, right: Int, length: int) -> Value:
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


class _Run:
    """The scores of some rows that have one group."""

    def __init__(self, frame: Frame, stretches: Targets) -> None:
        self.frame, self.code, self.stretches, self.columns = (
            frame,
            frame.code,
            stretches,
            frame.blocks.columns,
        )
        longest = frame.blocks.stretches.block
        self._products, self._totals = Products(frame, longest), frame.code.reserve(longest * frame.itemsize)

    def _left(self, rank: Int) -> Int:
        return self.frame.left_of(self.stretches.row_near(rank))

    def _right(self, rank: Int, column_block: Int) -> Int:
        row = self.frame.right_of(self.stretches.row_near(rank))
        return self.frame.element("right", column_block * self.columns.block, row)

    def _add_dots(self, start: Int, stop: Int, column_block: Int) -> None:
        frame, code = self.frame, self.code
        for length in frame.lengths(self.columns, column_block):
            with code.loop(0, stop - start) as at:
                later = self._right(start + at + AHEAD, column_block)
                for offset in frame.lines("right", length, frame.work.width):
                    code.prefetch(later + offset)
                part = _dot(frame, self._products.sums(at + 1), self._right(start + at, column_block), length)
                frame.store(code.builder.fadd(frame.load(self._totals, at, 1), part), self._totals, at)

    def write(self, group: Int, start: Int, stop: Int) -> None:
        frame, count = self.frame, self.columns.count
        rows = Rows(self._left, lambda rank: None, lambda rank: rank - start + 1)
        frame.clear(self._totals, (stop - start) * frame.itemsize)
        with self.code.loop(0, count) as column_block:
            following = group + (column_block + 1) // count, (column_block + 1) % count
            self._products.clear(stop - start)
            self._products.add(rows, start, stop, (group, column_block), following)
            self._add_dots(start, stop, column_block)
        with self.code.loop(start, stop) as rank:
            score = frame.load(self._totals, rank - start, 1)
            frame.store(score, frame.buffers["score"], self.stretches.row(rank))


def scores(frame: Frame, stretches: Targets) -> int:
    """A task has a stretch. The score of padding is left unwritten. Returns the number of tasks."""
    run = _Run(frame, stretches)
    with frame.code.tasks() as stretch, stretches.runs(stretch) as bounds:
        run.write(*bounds)
    return frame.blocks.stretches.count
