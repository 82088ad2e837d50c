"""The kernel of a join: clear the totals, reduce each tuple's terms into them, and merge any copies."""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from jaxops._backends.llvm.code import I32, Int, Value
from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.joins.walker import Positions, Walker
from jaxops._backends.llvm.joins.work import JoinWork, stored_dtype
from jaxops._backends.llvm.program import Program, Stage, StageCode
from jaxops._backends.llvm.rows.lanes import computed, lanes_of, read
from jaxops._backends.llvm.rows.numbers import Numbers
from jaxops._backends.llvm.rows.operations import REDUCTIONS
from jaxops._backends.llvm.totals import Totals
from jaxops._core.arrays import ceil_div
from jaxops._ir import reductions
from jaxops._ir.axes import strides_of
from jaxops._ir.body import OPERAND
from jaxops._ir.labels import Label, Term, volume

BLOCK = 1 << 16  # elements that a task clears
VECTOR_BYTES = 32
_RECORDS = {record.name: record for record in (reductions.ADD, reductions.MIN, reductions.MAX)}


class _Terms:
    """The terms of the tuples, which loop over the window."""

    def __init__(self, work: JoinWork, walker: Walker, factors: Sequence[Int], totals: Int) -> None:
        self.work, self.code, self.sizes = work, walker.code, work.route.sizes
        self._factors, self._totals, self._total = factors, totals, np.dtype(work.total)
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
            if op.name == OPERAND:
                address, own = self._address(self._factors[op.value], term, dtype, at), self._lanes in term
                known[number] = read(
                    self.code, [address], stored_dtype(dtype).name, dtype, width if own else 1
                )
            else:
                arguments = [known[x] for x in op.arguments]
                known[number] = computed(
                    self.code, op, arguments, max((x.width for x in arguments), default=1)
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
        lanes, place, dtype = lanes_of(self.code, self._total), [Int(self.code, address)], self.work.total
        old = lanes.load(place, dtype, lanes.numbers(value).width)
        lanes.store(lanes.combined(self.work.reduction, old, lanes.widened(value)), place, dtype)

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


def _clearing(module: ir.Module, work: JoinWork, totals: Totals) -> Stage:
    code, length, size = StageCode(module, "clear"), max(BLOCK // totals.copies, 1), totals.dtype.itemsize
    identity, lanes = _RECORDS[work.reduction].identity(totals.dtype), lanes_of(code, totals.dtype)
    start, stop = code.first * length, (code.last * length).at_most(totals.size)
    with code.loop(0, totals.copies) as copy:
        own = code.shared + copy * totals.copy_bytes if work.is_staged else code.result
        if not identity:
            code.call("memset", own + start * size, 0, (stop - start) * size)
        else:
            with code.loop(start, stop) as element:
                lanes.store(lanes.filled(identity.item(), 1), [own + element * size], work.total)
    return code.stage(tasks := ceil_div(totals.size, length), tasks)


def generate(work: JoinWork, processor: Processor) -> Program:
    """The operands are the route's, and then the factors."""
    totals = Totals(work.copies or 1, volume(work.output, work.route.sizes), np.dtype(work.total))
    code = (walker := Walker(module := ir.Module(), work.route)).code
    factors, tasks = [next(walker.rest) for _ in work.factors], work.copies or work.route.tasks
    for level, visit in enumerate(work.route.visits):
        own_values = (at for at in work.body.operands if work.factors[at] == visit.term)
        walker.beside[level] = [(factors[at], work.body.operands[at].itemsize) for at in own_values]
    with code.tasks() as task, walker.roots(task, tasks) as root:
        own = code.shared + task * (totals.copy_bytes * bool(work.copies)) if work.is_staged else code.result
        _Terms(work, walker, factors, own).of_root(walker, root)
    stages = [_clearing(module, work, totals), code.stage(tasks, work.route.threads)]
    stages += [totals.joining(module, work.reduction, work.body.dtype.name)] if work.is_staged else []
    shared_bytes = totals.copies * totals.copy_bytes * work.is_staged
    return Program(module, stages, totals.size * work.body.dtype.itemsize, shared_bytes)
