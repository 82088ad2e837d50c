"""The sink that reduces sorted rows. It takes the table that `sort` makes of their keys.

It walks a path on which each target is followed by its rows, in their first order. A task is a fixed stretch
of that path, so skew cannot unbalance it and the number of threads cannot change a sum. A target that
outlasts its task is finished in a second stage.
"""

import contextlib

from llvmlite import ir

from jaxops._backends.llvm.code import I32, Code, Int
from jaxops._backends.llvm.cpus import LINE_BYTES, Processor
from jaxops._backends.llvm.handler import SCRATCH_HEADER_BYTES
from jaxops._backends.llvm.program import Program, Stage
from jaxops._backends.llvm.rows.effort import TASK_BYTES, bytes_a_row, result_bytes, rows_ahead, threads_for
from jaxops._backends.llvm.rows.narrow import source_of
from jaxops._backends.llvm.rows.source import Adder, Source
from jaxops._backends.llvm.rows.work import RowWork
from jaxops._core.arrays import ceil_div
from jaxops._ir.axes import extent

# A task leaves two unfinished rows, which should be a small share of its own. The longest bounds rounding.
SHORTEST_TASK, LONGEST_TASK = 64, 4096
UNFINISHED_BYTES, WANTED_TASKS = 16, 128  # the first is for each row of a task


class _Path:
    """Target t lies at t + start(t), and the row of rank r among its own at t + 1 + r."""

    def __init__(self, source: Source, length: int) -> None:
        self.source, self.code, self.work, self.length = source, source.code, source.work, length
        self.targets, self.rows = extent(self.work.targets), extent(self.work.rows)
        self.tasks = ceil_div(self.targets + self.rows, length)
        self._row_bytes = ceil_div(self.work.row_bytes, LINE_BYTES) * LINE_BYTES
        self.shared_bytes = self.tasks * (2 * self._row_bytes + 8)
        self._shared = self.code.load(self.code.arguments[0])

    def start(self, target: Int) -> Int:
        return self.code.load(self.source.keys + target * 4, I32)

    def row_of_rank(self, rank: Int) -> Int:
        return self.code.load(self.source.keys + (rank + self.targets + 1) * 4, I32)

    def head(self, task: Int) -> Int:
        """A task's part of a target that began before it."""
        return self._shared + task * (2 * self._row_bytes)

    def tail(self, task: Int) -> Int:
        """A task's part of a target that it began and left unfinished."""
        return self.head(task) + self._row_bytes

    def unfinished(self, task: Int) -> Int:
        """Where that target's number is kept, or -1."""
        return self._shared + self.tasks * 2 * self._row_bytes + task * 8

    def targets_before(self, position: Int) -> Int:
        code, found = self.code, [self.code.integer(0).value]
        with code.loop(0, (bits := self.targets.bit_length()), found) as step:
            reach = Int(code, code.builder.lshr(code.integer(1 << bits - 1).value, step.value))
            count = Int(code, found[0])
            last = (count + reach).at_most(self.targets) - 1
            found[0] = code.select((last + self.start(last)).compared("<", position), last + 1, count).value
        return Int(code, found[0])

    def _prefetch(self, rank: Int) -> None:
        ahead = rows_ahead(self.work)
        if self.work.indices:
            self.source.prefetch_indices(self.row_of_rank((rank + 2 * ahead).at_most(self.rows - 1)))
        self.source.prefetch(self.row_of_rank((rank + ahead).at_most(self.rows - 1)), everything=True)

    def _reduce_target(self, add: Adder, task: Int, target: Int, start: Int, stop: Int) -> None:
        code, source, work = self.code, self.source, self.work
        begin = task * self.length
        low, high = start.at_least(begin - target - 1), stop.at_most(begin - target + (self.length - 1))
        if work.reduction == "update":  # the last write wins, so the others need not be read
            low = low.at_least(high - 1)
        begins, ends = (target + start).compared(">=", begin), high.compared("==", stop)
        own = code.select(ends, code.arguments[1] + SCRATCH_HEADER_BYTES, self.tail(task))
        with source.new_row(memory := code.select(begins, own, self.head(task))) as row:
            with code.counting(low, high) as rank:
                self._prefetch(rank)
                add(row, rank)
            with code.builder.if_else(code.builder.and_(begins, ends), True) as (whole, in_part):
                with whole:
                    source.write(row, work.targets, target)
                with in_part:
                    source.spill(row, memory)
                    with code.when(begins):
                        code.store(self.unfinished(task), target)

    def reduce(self) -> None:
        code, work, (_, _, first, last) = self.code, self.work, self.code.arguments
        with code.loop(first, last) as task:
            code.store(self.unfinished(task), -1)
            # The first is the last to lie at or before the task's start.
            earliest = (self.targets_before(task * self.length + 1) - 1).at_least(0)
            begin = task * self.length
            first_rank = self.start(earliest).at_least(begin - earliest - 1)
            end = self.targets_before(begin + self.length)
            spare = code.arguments[1] + SCRATCH_HEADER_BYTES + work.row_bytes
            stop_rank = self.start(end).at_most(begin - end + self.length)
            add = self.source.ready(spare, first_rank, stop_rank, self.row_of_rank)
            with code.counting(earliest, end) as target:
                start, stop = self.start(target), self.start(target + 1)
                if work.schedule.copies_old:
                    is_here = (target + start).compared(">=", task * self.length)
                    with code.when(code.builder.and_(start.compared("==", stop), is_here)):
                        self.source.write_old(target)
                with code.when(start.compared("<", stop)) if work.keeps_old else contextlib.nullcontext():
                    self._reduce_target(add, task, target, start, stop)
        code.finish()

    def finish(self) -> None:
        code, (_, _, first, last) = self.code, self.code.arguments
        with code.loop(first, last) as task:
            target = code.load(self.unfinished(task))
            with code.when(target.compared(">=", 0)):
                with code.loop(task + 1, (target + self.start(target + 1)) // self.length + 1) as later:
                    self.source.merge(self.tail(task), self.head(later))
                self.source.write(self.tail(task), self.work.targets, target)
        code.finish()


def generate(work: RowWork, processor: Processor, length: int | None) -> Program:
    module = ir.Module()
    shortest = max(min(work.row_bytes // UNFINISHED_BYTES, extent(work.rows) // WANTED_TASKS), SHORTEST_TASK)
    length = length or min(max(4 * TASK_BYTES // bytes_a_row(work), shortest), LONGEST_TASK)
    path = _Path(source_of(Code(module, "reduce", 4, hides_counters=True), work, processor), length)
    path.reduce()
    _Path(
        Source(Code(module, "finish", 4, hides_counters=True), work, processor, rolled=True), length
    ).finish()
    threads = threads_for(path.rows * bytes_a_row(work) + path.targets * work.row_bytes)
    stages = [
        Stage("reduce", path.tasks, threads, work.row_bytes + path.source.spare_bytes(length)),
        Stage("finish", path.tasks, threads_for(path.shared_bytes), 0),
    ]
    return Program(module, stages, result_bytes(work), path.shared_bytes)
