"""Fetch scattered rows at an even pace while tiles are multiplied. Asking for many at once would stall."""

from llvmlite import ir

from jaxops._backends.llvm.code import WORD, Int
from jaxops._backends.llvm.grouped.frame import Frame
from jaxops._core.arrays import ceil_div

FRACTION = 2**16
MOST_A_ROUND = 4


class Lookahead:
    """A list of cache lines, which the rounds of the innermost loop work through."""

    def __init__(self, frame: Frame, lines: int, rounds: int) -> None:
        """At least so many lines fit, and are meant for about so many rounds."""
        self.code, self._each = frame.code, min(ceil_div(lines, rounds), MOST_A_ROUND)
        self.capacity = max(lines, rounds * self._each)
        self._lines = frame.code.reserve(8 * (self.capacity + self._each))
        self._length, self._pace, self._progress = (frame.code.reserve(8) for _ in range(3))

    def clear(self) -> None:
        self.code.store(self._length, 0)

    def _write(self, position: Int, start: Int, offsets: list[int]) -> None:
        builder, kind = self.code.builder, ir.VectorType(WORD, len(offsets))
        lines = builder.add(self.code.every_lane(start, kind), kind(offsets))
        builder.store(lines, self.code.pointer(self._lines + position * 8, kind), 8)

    def add(self, start: Int, offsets: list[int]) -> None:
        length = self.code.load(self._length)
        self._write(length, start, offsets)
        self.code.store(self._length, length + len(offsets))

    def spread_over(self, rounds: Int) -> None:
        """No more rounds than these may follow."""
        length = self.code.load(self._length)
        self._write(length, self._lines, [0] * self._each)
        self.code.store(self._pace, (length * FRACTION // rounds.at_least(1)).at_most(self._each * FRACTION))
        self.code.store(self._progress, 0)

    def resume(self) -> tuple[Int, Int]:
        """The progress so far, and what each round adds to it."""
        return self.code.load(self._progress), self.code.load(self._pace)

    def fetch(self, progress: Int) -> None:
        for at in range(self._each):
            self.code.prefetch(self.code.load(self._lines + (progress // FRACTION + at) * 8))

    def pause(self, progress: Int) -> None:
        self.code.store(self._progress, progress)
