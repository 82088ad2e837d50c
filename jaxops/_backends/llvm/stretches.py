"""Share among tasks the rows that `sort` has put in the order of their targets.

They lie along a path, and a task has one of its equal stretches. So skew cannot unbalance the tasks, and the
number of threads cannot change a sum. A task finishes the targets that lie within its stretch. Of the others
it leaves parts in shared memory, which a second stage joins in order.
"""

from typing import NamedTuple

from jaxops._backends.llvm.code import I32, Int, Value
from jaxops._backends.llvm.cpus import in_lines
from jaxops._backends.llvm.program import StageCode
from jaxops._core.arrays import ceil_div


class Path(NamedTuple):
    rows: int
    targets: int
    length: int  # of a stretch
    part_bytes: int
    # Each target has a step of its own, before its rows, so that tasks also share out those with no rows.
    counts_targets: bool = False
    pooled: int = 0  # if not 0, every target has so many rows, which are in order and have no table
    is_in_order: bool = False  # the table has only the starts

    @property
    def stretches(self) -> int:
        return ceil_div(self.rows + self.counts_targets * self.targets, self.length)

    @property
    def can_split(self) -> bool:
        return self.stretches > 1 and not (self.pooled and self.length % self.pooled == 0)

    @property
    def shared_bytes(self) -> int:
        return self.can_split * self.stretches * 2 * in_lines(self.part_bytes)


class Share(NamedTuple):
    """The ranks of a target that lie in a stretch, and whether it begins there and ends there."""

    low: Int
    high: Int
    begins: Value
    ends: Value


class Stretches:
    def __init__(self, code: StageCode, path: Path, table: Int) -> None:
        self.code, self.path, self._table, self._step = code, path, table, int(path.counts_targets)

    def start(self, target: Int | int) -> Int:
        """The rank of a target's first row."""
        if self.path.pooled:
            return self.code.integer(target) * self.path.pooled
        return self.code.load(self._table + target * 4, I32)

    def row(self, rank: Int) -> Int:
        return rank if self.path.pooled or self.path.is_in_order else self.start(rank + self.path.targets + 1)

    def row_near(self, rank: Int) -> Int:
        """For a look ahead, which may go past the end."""
        return self.row(rank.at_most(self.path.rows - 1))

    def _position(self, target: Int) -> Int:
        return self.start(target) + target * self._step

    def targets_before(self, position: Int) -> Int:
        code, targets = self.code, self.path.targets
        with code.variables([0]) as found, code.loop(0, bits := targets.bit_length()) as step:
            reach = Int(code, code.builder.lshr(code.integer(1 << bits - 1).value, step.value))
            last = (found[0] + reach).at_most(targets) - 1
            found[0] = code.select(self._position(last).compared("<", position), last + 1, found[0])
        return found[0]

    def ranks(self, stretch: Int, first: Int | int, stop: Int | int) -> tuple[Int, Int]:
        """The bounds of those in a stretch, among some targets. Padding has none, so there may be none."""
        begin, length = stretch * self.path.length, self.path.length
        low, high = begin - (first + 1) * self._step, begin - stop * self._step + length
        return self.start(first).at_least(low), self.start(stop).at_most(high)

    def share(self, stretch: Int, target: Int) -> Share:
        low, high = self.ranks(stretch, target, target + 1)
        begins = self._position(target).compared(">=", stretch * self.path.length)
        return Share(low, high, begins, high.compared("==", self.start(target + 1)))

    def spanned(self, target: Int) -> tuple[Int, Int]:
        """The first stretch of a target, and its last."""
        first = self._position(target)
        return first // self.path.length, (self._position(target + 1) - 1).at_least(first) // self.path.length

    def part(self, stretch: Int, began_here: Int | int) -> Int:
        """Where a stretch leaves its part of a target that began before it, or that outlasts it."""
        return self.code.shared + (stretch * 2 + began_here) * in_lines(self.path.part_bytes)
