"""The two sinks: each row to a place of its own, or all rows of a key to one target.

Reducing walks a path on which each target is followed by its rows, in their first order. A task is a fixed
stretch of that path, so skew cannot unbalance it and the number of threads cannot change a sum. A target that
outlasts its task is finished in a second stage.
"""

import contextlib

from llvmlite import ir

from jaxops._backends.llvm.code import I32, Code, Int
from jaxops._backends.llvm.cpus import LINE_BYTES, Processor
from jaxops._backends.llvm.handler import SCRATCH_HEADER_BYTES
from jaxops._backends.llvm.program import Program, Stage
from jaxops._backends.llvm.rows.pairs import PairSource
from jaxops._backends.llvm.rows.source import Source
from jaxops._backends.llvm.rows.work import Work, extent
from jaxops._core.arrays import ceil_div

TASK_BYTES = 1 << 18
# A task leaves two unfinished rows, which should be a small share of its own. The longest bounds rounding.
SHORTEST_TASK, LONGEST_TASK = 64, 4096
THREAD_BYTES = 1 << 19  # less work than this does not repay waking a thread
AHEAD = 8  # rows; about one trip to memory


def _source(code: Code, work: Work, processor: Processor) -> Source:
    return (PairSource if work.pair else Source)(code, work, processor)


def _bytes_a_row(work: Work) -> int:
    return work.row_bytes * extent(work.depth) + LINE_BYTES


def _store(code: Code, work: Work, processor: Processor, length: int) -> None:
    source, (_, scratch, first, last), rows = (
        _source(code, work, processor),
        code.arguments,
        extent(work.rows),
    )
    row = scratch + SCRATCH_HEADER_BYTES
    with code.loop(first * length, (last * length).at_most(rows)) as number:
        source.prefetch((number + AHEAD).at_most(rows - 1), everything=False)
        source.clear(row)
        source.add(row, number)
        source.write(row, work.rows, number)
    code.finish()


class _Path:
    """Target t lies at t + start(t), and the row of rank r among its own at t + 1 + r."""

    def __init__(self, code: Code, work: Work, length: int) -> None:
        self.code, self.length, self.targets = code, length, extent(work.targets or ())
        self.tasks = ceil_div(self.targets + extent(work.rows), length)
        self._row_bytes = ceil_div(work.row_bytes, LINE_BYTES) * LINE_BYTES
        self.shared_bytes = self.tasks * (2 * self._row_bytes + 8)
        self._shared = code.load(code.arguments[0])
        self._table = code.load(code.arguments[0] + 8 * (len(work.arrays) + 1))

    def start(self, target: Int) -> Int:
        return self.code.load(self._table + target * 4, I32)

    def row_of_rank(self, rank: Int) -> Int:
        return self.code.load(self._table + (rank + self.targets + 1) * 4, I32)

    def head(self, task: Int) -> Int:
        """A task's part of a target that began before it."""
        return self._shared + task * (2 * self._row_bytes)

    def tail(self, task: Int) -> Int:
        """A task's part of a target that it began and left unfinished."""
        return self.head(task) + self._row_bytes

    def unfinished(self, task: Int) -> Int:
        """Where that target's number is kept, or -1."""
        return self._shared + self.tasks * 2 * self._row_bytes + task * 8

    def target_at(self, position: Int) -> Int:
        """The last that lies at or before `position`. Past the path's end it is the number of targets."""
        code, found = self.code, [self.code.integer(0).value]
        with code.loop(0, (bits := self.targets.bit_length()), found) as step:
            reach = Int(code, code.builder.lshr(code.integer(1 << bits - 1).value, step.value))
            low = Int(code, found[0])
            trial = (low + reach).at_most(self.targets)
            found[0] = code.select((trial + self.start(trial)).compared("<=", position), trial, low).value
        return Int(code, found[0])


def _reduce(code: Code, work: Work, processor: Processor, path: _Path) -> None:
    source, (_, scratch, first, last), rows = (
        _source(code, work, processor),
        code.arguments,
        extent(work.rows),
    )
    both = code.builder.and_
    with code.loop(first, last) as task:
        begin, end = task * path.length, (task + 1) * path.length
        code.store(path.unfinished(task), -1)
        following = (path.target_at(end - 1) + 1).at_most(path.targets)
        with code.counting(path.target_at(begin), following) as target:
            start, stop = path.start(target), path.start(target + 1)
            low, high = start.at_least(begin - target - 1), stop.at_most(end - target - 1)
            begins, ends = (target + start).compared(">=", begin), high.compared("==", stop)
            whole = code.select(ends, scratch + SCRATCH_HEADER_BYTES, path.tail(task))
            row = code.select(begins, whole, path.head(task))
            with code.when(start.compared("<", stop)) if work.in_place else contextlib.nullcontext():
                source.clear(row)
                with code.counting(low, high) as rank:
                    source.prefetch_indices(path.row_of_rank((rank + 2 * AHEAD).at_most(rows - 1)))
                    source.prefetch(path.row_of_rank((rank + AHEAD).at_most(rows - 1)), everything=True)
                    source.add(row, path.row_of_rank(rank))
                with code.when(both(begins, ends)):
                    source.write(row, work.targets or (), target)
                with code.when(both(begins, code.builder.not_(ends))):
                    code.store(path.unfinished(task), target)
    code.finish()


def _finish(code: Code, work: Work, processor: Processor, path: _Path) -> None:
    source, (_, _, first, last) = _source(code, work, processor), code.arguments
    with code.loop(first, last) as task:
        target = code.load(path.unfinished(task))
        with code.when(target.compared(">=", 0)):
            with code.loop(task + 1, (target + path.start(target + 1)) // path.length + 1) as later:
                source.merge(path.tail(task), path.head(later))
            source.write(path.tail(task), work.targets or (), target)
    code.finish()


def generate(work: Work, processor: Processor, length: int | None = None) -> Program:
    """After the factors and the indices, a reducing kernel takes the table that `sort` makes of the keys."""
    module, rows = ir.Module(), extent(work.rows)
    threads = max(
        (rows * _bytes_a_row(work) + extent(work.targets or ()) * work.row_bytes) // THREAD_BYTES, 1
    )
    places = rows if work.targets is None else extent(work.targets)
    result_bytes = places * work.width * work.result.itemsize
    if work.targets is None:
        length = length or max(TASK_BYTES // _bytes_a_row(work), 1)
        _store(Code(module, "store", 4), work, processor, length)
        return Program(
            module, [Stage("store", ceil_div(rows, length), threads, work.row_bytes)], result_bytes, 0
        )
    length = length or min(max(4 * TASK_BYTES // _bytes_a_row(work), SHORTEST_TASK), LONGEST_TASK)
    for name, write in (("reduce", _reduce), ("finish", _finish)):
        path = _Path(code := Code(module, name, 4), work, length)
        write(code, work, processor, path)
    stages = [
        Stage("reduce", path.tasks, threads, work.row_bytes),
        Stage("finish", path.tasks, max(path.shared_bytes // THREAD_BYTES, 1), 0),
    ]
    return Program(module, stages, result_bytes, path.shared_bytes)


def program(text: str, processor: Processor) -> Program:
    return generate(Work.parse(text), processor)
