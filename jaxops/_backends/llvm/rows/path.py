"""The sink that reduces sorted rows. It takes the table that `sort` makes of their keys."""

import contextlib

from llvmlite import ir

from jaxops._backends.llvm.code import Int
from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.program import Program, StageCode
from jaxops._backends.llvm.rows.effort import (
    PREFETCHED_FROM_BYTES,
    TASK_BYTES,
    bytes_a_row,
    result_bytes,
    rows_ahead,
    threads_for,
)
from jaxops._backends.llvm.rows.narrow import source_of
from jaxops._backends.llvm.rows.source import Adder, Source
from jaxops._backends.llvm.rows.work import RowWork
from jaxops._backends.llvm.stretches import Path, Stretches
from jaxops._ir.axes import extent

# A task leaves two unfinished rows, which should be a small share of its own. The longest bounds rounding.
SHORTEST_TASK, LONGEST_TASK = 64, 4096
UNFINISHED_BYTES, WANTED_TASKS = 16, 128  # the first is for each row of a task


class _SortedRows:
    def __init__(self, source: Source, path: Path) -> None:
        self.source, self.code, self.work, self.length = source, source.code, source.work, path.length
        self.stretches = Stretches(self.code, path, source.keys)

    def _prefetch(self, rank: Int) -> None:
        ahead = rows_ahead(self.work)
        if self.work.schedule.follows_pointers:
            if self.work.row_bytes * extent(self.work.depth) >= PREFETCHED_FROM_BYTES:
                self.source.prefetch(self.stretches.row_near(rank + ahead), everything=False)
            return
        if self.work.indices:
            self.source.prefetch_indices(self.stretches.row_near(rank + 2 * ahead))
        self.source.prefetch(self.stretches.row_near(rank + ahead), everything=True)

    def _reduce_target(self, add: Adder, task: Int, target: Int, own: Int) -> None:
        code, source, work = self.code, self.source, self.work
        low, high, begins, ends = self.stretches.share(task, target)
        if work.reduction == "update":  # the last write wins, so the others need not be read
            low = low.at_least(high - 1)
        is_whole, part = code.builder.and_(begins, ends), self.stretches.part(task, code.select(begins, 1, 0))
        with source.new_row(memory := code.select(is_whole, own, part)) as row:
            with code.counting(low, high) as rank:
                self._prefetch(rank)
                add(row, rank)
            with code.builder.if_else(is_whole, True) as (whole, in_part):
                with whole:
                    source.write(row, work.targets, target)
                with in_part:
                    source.spill(row, memory)

    def reduce(self) -> None:
        code, work, stretches = self.code, self.work, self.stretches
        own, spare = code.reserve(work.row_bytes), code.reserve(self.source.spare_bytes(self.length))
        with code.tasks() as task:
            # The first is the last to lie at or before the task's start.
            earliest = (stretches.targets_before(task * self.length + 1) - 1).at_least(0)
            end = stretches.targets_before((task + 1) * self.length)
            add = self.source.ready(spare, *stretches.ranks(task, earliest, end), stretches.row)
            with code.counting(earliest, end) as target:
                has_rows = stretches.start(target).compared("<", stretches.start(target + 1))
                if work.schedule.copies_old:
                    with (
                        code.when(code.builder.not_(has_rows)),
                        code.when(stretches.share(task, target).begins),
                    ):
                        self.source.write_old(target)
                with code.when(has_rows) if work.keeps_old else contextlib.nullcontext():
                    self._reduce_target(add, task, target, own)

    def finish(self) -> None:
        """A task joins the parts of any target that began in its stretch and outlasted it."""
        code, stretches = self.code, self.stretches
        with code.tasks() as task:
            target = (stretches.targets_before((task + 1) * self.length) - 1).at_least(0)
            first, last = stretches.spanned(target)
            with code.when(code.builder.and_(first.compared("==", task), first.compared("<", last))):
                with code.loop(first + 1, last + 1) as later:
                    self.source.merge(stretches.part(first, 1), stretches.part(later, 0))
                self.source.write(stretches.part(first, 1), self.work.targets, target)


def generate(work: RowWork, processor: Processor, length: int | None) -> Program:
    module, rows, targets = ir.Module(), extent(work.rows), extent(work.targets)
    shortest = max(min(work.row_bytes // UNFINISHED_BYTES, rows // WANTED_TASKS), SHORTEST_TASK)
    length = length or min(max(4 * TASK_BYTES // bytes_a_row(work), shortest), LONGEST_TASK)
    path = Path(
        rows, targets, length, work.row_bytes, counts_targets=True, is_in_order=work.schedule.follows_pointers
    )
    _SortedRows(source_of(code := StageCode(module, "reduce"), work, processor), path).reduce()
    stages = [code.stage(path.stretches, threads_for(rows * bytes_a_row(work) + targets * work.row_bytes))]
    if path.can_split:
        _SortedRows(Source(code := StageCode(module, "finish"), work, processor, rolled=True), path).finish()
        stages.append(code.stage(path.stretches, threads_for(path.shared_bytes)))
    return Program(module, stages, result_bytes(work), path.shared_bytes)
