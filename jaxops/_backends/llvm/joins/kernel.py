"""The kernel of a join: clear the totals, reduce each tuple's terms into them, and merge any copies."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
from llvmlite import ir

from jaxops._backends.llvm.code import I32, Code, Int, Value
from jaxops._backends.llvm.cpus import LINE_BYTES, Processor
from jaxops._backends.llvm.joins.walker import Positions, Walker
from jaxops._backends.llvm.joins.work import JoinWork, stored_dtype
from jaxops._backends.llvm.program import Program, Stage
from jaxops._backends.llvm.rows.numbers import Numbers
from jaxops._backends.llvm.rows.operations import OPERATIONS, REDUCTIONS
from jaxops._core.arrays import ceil_div
from jaxops._ir import reductions
from jaxops._ir.axes import strides_of
from jaxops._ir.body import CAST, CONSTANT, OPERAND
from jaxops._ir.labels import Label, Term, volume

BLOCK = 1 << 16  # elements that a task clears or merges
VECTOR_BYTES = 32
_RECORDS = {record.name: record for record in (reductions.ADD, reductions.MIN, reductions.MAX)}


def _load(code: Code, address: Int, dtype: np.dtype, width: int = 1) -> Numbers:
    kind = Numbers.filled(code, 0, stored := stored_dtype(dtype), width).value.type
    return Numbers(code, code.builder.load(code.pointer(address, kind), align=1), stored).converted(dtype)


def _store(address: Int, numbers: Numbers) -> None:
    numbers.code.builder.store(numbers.value, numbers.code.pointer(address, numbers.value.type), align=1)


def _converted(numbers: Numbers, dtype: np.dtype) -> Numbers:
    if dtype.kind != "c":
        return numbers.converted(dtype)
    parts = Numbers(numbers.code, numbers.value, np.finfo(numbers.dtype).dtype)
    return Numbers(numbers.code, parts.converted(np.finfo(dtype).dtype).value, dtype)


class _Terms:
    """The terms of the tuples, which loop over the window."""

    def __init__(self, work: JoinWork, walker: Walker, totals: Int) -> None:
        self.work, self.code, self.sizes = work, walker.code, work.route.sizes
        self._factors, self._totals, self._total = walker.rest, totals, np.dtype(work.total)
        self._known: dict[int, Numbers] = {}
        self._deliver: Callable[[Value, Value], None] = self._accumulate
        self._lanes = max(filter(self._is_contiguous, work.window), key=self.sizes.__getitem__, default=None)

    def _is_contiguous(self, label: Label) -> bool:
        tensors = (*self.work.factors, self.work.output)
        return self._total.kind != "c" and all(strides_of(x, self.sizes).get(label, 0) <= 1 for x in tensors)

    def _address(self, start: Int, term: Term, dtype: np.dtype, at: Positions) -> Int:
        strides = strides_of(term, self.sizes)
        return sum((at[label] * (strides[label] * dtype.itemsize) for label in term), start)

    def _values(self, at: Positions, width: int) -> dict[int, Numbers]:
        """Those of the body's operations for which these positions suffice."""
        known = dict(self._known)
        for number, op in enumerate(self.work.body.ops):
            term, dtype = self.work.factors[op.value] if op.name == OPERAND else (), np.dtype(op.dtype)
            if number in known or not (known.keys() >= set(op.arguments) and at.keys() >= set(term)):
                continue
            own = max((known[x].width for x in op.arguments), default=1)
            arguments = [known[x].repeated(own) for x in op.arguments]
            if op.name == OPERAND:
                address = self._address(self._factors[op.value], term, dtype, at)
                known[number] = _load(self.code, address, dtype, width if self._lanes in term else 1)
            elif op.name == CONSTANT:
                known[number] = Numbers.filled(self.code, op.number, dtype, 1)
            else:
                known[number] = (
                    arguments[0].converted(dtype) if op.name == CAST else OPERATIONS[op.name](*arguments)
                )
        return known

    def _joined(self, old: Numbers, new: Numbers) -> Numbers:
        return REDUCTIONS[self.work.reduction](old, new, True)

    def _reduce(self, at: Positions, width: int) -> None:
        term = self._values(at, width)[len(self.work.body.ops) - 1].repeated(width)
        while term.width > 1 and self._lanes not in self.work.output:
            half = term.width // 2
            masks = (ir.VectorType(I32, half)([*range(start, start + half)]) for start in (0, half))
            halves = (self.code.builder.shuffle_vector(term.value, term.value, mask) for mask in masks)
            term = self._joined(*(Numbers(self.code, value, term.dtype) for value in halves))
        self._deliver(self._address(self._totals, self.work.output, self._total, at).value, term.value)

    def _accumulate(self, address: Value, value: Value) -> None:
        place, term = Int(self.code, address), Numbers(self.code, value, self.work.body.dtype)
        old = _load(self.code, place, self._total, term.width)
        _store(place, self._joined(old, _converted(term, self._total)))

    def _along_lanes(self, label: Label, at: Positions) -> None:
        size, width = self.sizes[label], VECTOR_BYTES // self.work.body.dtype.itemsize
        if size >= width:
            with self.code.loop(0, size // width) as step:
                self._reduce({**at, label: step * width}, width)
        while width := width // 2:
            if size & width:
                self._reduce({**at, label: self.code.integer(size & -(2 * width))}, width)

    def _reach(self, at: Positions, is_whole: bool) -> None:
        """A value is computed in the outermost loop that has all its labels."""
        self._known = self._values(at, 1)
        if not is_whole:
            return
        with contextlib.ExitStack() as loops:
            for label in (label for label in self.work.window if label != self._lanes):
                at = {**at, label: loops.enter_context(self.code.loop(0, self.sizes[label]))}
            if self._lanes is None:
                self._reduce(at, 1)
            else:
                self._along_lanes(self._lanes, at)

    def of_root(self, walker: Walker, root: Int) -> None:
        """A window's stores lie side by side, and need no batch."""
        direct = contextlib.nullcontext(self._accumulate)
        with direct if self.work.window else walker.batched(self._accumulate) as self._deliver:
            walker.each_tuple(root, self._reach)


class _Totals:
    """Staged totals lie in shared memory, with each copy on cache lines of its own."""

    def __init__(self, module: ir.Module, work: JoinWork) -> None:
        self._module, self._work, self._dtype = module, work, np.dtype(work.total)
        self.elements, self._copies = volume(work.output, work.route.sizes), work.copies or 1
        self.stride = ceil_div(self.elements * self._dtype.itemsize, LINE_BYTES) * LINE_BYTES
        self.shared_bytes = self._copies * self.stride * work.is_staged

    def _stage(self, name: str, treat: Callable[[Code, Int, Int, Int, Int], None]) -> Stage:
        """`treat` takes the code, the totals, the result, and the bounds of some elements."""
        code, length = Code(self._module, name, 4), max(BLOCK // self._copies, 1)
        buffers, _, first, last = code.arguments
        shared, result = code.load(buffers), code.load(buffers + 8)
        totals = shared if self._work.is_staged else result
        treat(code, totals, result, first * length, (last * length).at_most(self.elements))
        code.finish()
        return Stage(name, tasks := ceil_div(self.elements, length), tasks, 0)

    @contextlib.contextmanager
    def _each_copy(self, code: Code, totals: Int, first: int) -> Iterator[Int]:
        with code.counting(first, self._copies) as copy:
            yield totals + copy * self.stride

    def _clear(self, code: Code, totals: Int, _: Int, start: Int, stop: Int) -> None:
        identity, size = _RECORDS[self._work.reduction].identity(self._dtype), self._dtype.itemsize
        with self._each_copy(code, totals, 0) as copy:
            if not identity:
                code.call("memset", copy + start * size, 0, (stop - start) * size)
                return
            with code.loop(start, stop) as element:
                _store(copy + element * size, Numbers.filled(code, identity.item(), self._dtype, 1))

    def _merge(self, code: Code, totals: Int, result: Int, start: Int, stop: Int) -> None:
        dtype, size, join = self._work.body.dtype, self._dtype.itemsize, REDUCTIONS[self._work.reduction]
        with self._each_copy(code, totals, 1) as copy, code.loop(start, stop) as element:
            old, new = (_load(code, array + element * size, self._dtype) for array in (totals, copy))
            _store(totals + element * size, join(old, new, True))
        with code.loop(start, stop) as element:
            total = _load(code, totals + element * size, self._dtype)
            _store(result + element * dtype.itemsize, _converted(total, dtype))

    def around(self, walk: Stage) -> list[Stage]:
        merging = [self._stage("merge", self._merge)] if self._work.is_staged else []
        return [self._stage("clear", self._clear), walk, *merging]


def program(text: str, processor: Processor) -> Program:
    """The operands are the route's, and then the factors."""
    work, module = JoinWork.parse(text), ir.Module()
    totals, walker = _Totals(module, work), Walker(module, "walk", work.route, len(work.factors))
    for level, visit in enumerate(work.route.visits):
        own_values = (at for at in work.body.operands if tuple(work.factors[at]) == visit.term)
        walker.beside[level] = [(walker.rest[at], work.body.operands[at].itemsize) for at in own_values]
    tasks = work.copies or work.route.tasks
    with walker.tasks() as task, walker.roots(task, tasks) as root:
        own = (
            walker.shared + task * (totals.stride if work.copies else 0) if work.is_staged else walker.result
        )
        _Terms(work, walker, own).of_root(walker, root)
    stages = totals.around(walker.finished(tasks))
    return Program(module, stages, totals.elements * work.body.dtype.itemsize, totals.shared_bytes)
