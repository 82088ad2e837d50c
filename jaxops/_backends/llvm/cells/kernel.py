"""Walk the cells. One whose indices are all in range is straight-line code; any other loops over its entries.

Cells that share places need no keys and no sort: each of a fixed number of tasks adds a stretch of them into
its own copy of the result, and a second stage adds the copies in order.
"""

import contextlib
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from jaxops._backends.llvm.cells.terms import Terms
from jaxops._backends.llvm.cells.work import CellWork
from jaxops._backends.llvm.code import Int
from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.program import Program, StageCode
from jaxops._backends.llvm.rows.walk import Walk
from jaxops._backends.llvm.totals import Totals
from jaxops._core.arrays import ceil_div
from jaxops._ir.axes import extent

TASK_TERMS, THREAD_TERMS = 1 << 15, 1 << 16
# The places that indices choose within so many bytes are fetched early, by about so many places.
FAR_BYTES, AHEAD_PLACES = 4 << 20, 64


class _Cells:
    def __init__(self, code: StageCode, work: CellWork, processor: Processor) -> None:
        self.code, self.work, self.inner = code, work, frozenset(range(len(work.inner)))
        self.vector = processor.vectors.nbytes // np.dtype(work.total).itemsize
        dtypes = [x.dtype for x in work.tensors] + [x.dtype for x in work.indices]
        dtypes[work.result] = work.copy_dtype or dtypes[work.result]
        self.dtypes = list(map(jnp.dtype, dtypes))
        self.walk = Walk(code, [dtype.itemsize for dtype in self.dtypes])

    def _terms(self, addresses: Sequence[Int], free: frozenset[int]) -> Terms:
        return Terms(self.code, self.work, addresses, free, self.vector)

    @contextlib.contextmanager
    def _along(self, addresses: Sequence[Int], axes: frozenset[int]) -> Iterator[Sequence[Int]]:
        with contextlib.ExitStack() as loops:
            for axis in (self.work.inner[at] for at in sorted(axes)):
                count = loops.enter_context(self.code.loop(0, axis.size))
                addresses = self.walk.moved(addresses, [axis], count)
            yield addresses

    def _with_padding(self, addresses: Sequence[Int]) -> None:
        code, work = self.code, self.work
        kept, window = work.reach(work.result), self.inner - work.entries
        choosing = [at for at, step in enumerate(work.tensors[-1].steps) if step]
        with self._along(addresses, work.entries & kept) as place:
            outer = self._terms(place, window)
            with code.when(outer.are_present(choosing)), code.variables(outer.zeros()) as totals:
                with self._along(place, work.entries - kept) as entry:
                    terms = self._terms(entry, window)
                    with code.when(terms.are_present(range(len(work.indices)))):
                        totals[:] = [code.builder.fadd(*pair) for pair in zip(totals, terms.sums())]
                outer.put(iter(totals))

    def _cell(self, addresses: Sequence[Int]) -> None:
        terms = self._terms(addresses, self.inner)
        is_whole = terms.are_present(range(len(self.work.indices)))
        if self.work.copies and not self.work.entries:  # padding is then a whole cell, and adds nothing
            with self.code.when(is_whole, likely=True):
                terms.put(terms.sums())
            return
        with self.code.builder.if_else(is_whole, likely=True) as (whole, padded):
            with whole:
                terms.put(terms.sums())
            with padded:
                self._with_padding(addresses)

    def _visit(self, bases: Sequence[Int], number: Int) -> None:
        work, sizes = self.work, self.walk.itemsizes
        if far := [at for at in range(len(work.tensors)) if work.span(at) * sizes[at] >= FAR_BYTES]:
            ahead = ceil_div(AHEAD_PLACES, sum(work.volume(work.reach(at) & work.entries) for at in far))
            later = self.walk.moved(bases, work.outer, (number + ahead).at_most(extent(work.outer) - 1))
            for at in far:
                self._terms(later, self.inner).prefetch(at, self.dtypes[at])
        self._cell(self.walk.moved(bases, work.outer, number))

    def emit(self, tasks: int, copy_bytes: int) -> None:
        code, work, result = self.code, self.work, self.code.result
        operands = [code.operand(at) for at in range(work.result + len(work.indices))]
        with code.tasks() as task:
            if work.copies:
                code.call("memset", result := code.shared + task * copy_bytes, 0, copy_bytes)
            bases = [*operands[: work.result], result, *operands[work.result :]]
            start, stop = ((task + at) * extent(work.outer) // tasks for at in (0, 1))
            if work.ways > 1:
                with code.counting(0, length := (stop - start) // work.ways) as turn:
                    for way in range(work.ways):
                        self._visit(bases, start + length * way + turn)
                start += length * work.ways
            with code.counting(start, stop) as number:
                self._visit(bases, number)


def generate(work: CellWork, processor: Processor) -> Program:
    """The operands are the factors and the indices."""
    module, terms, result = ir.Module(), extent(work.outer) * extent(work.inner), work.tensors[-1].dtype
    tasks = work.copies or ceil_div(terms, TASK_TERMS)
    totals = Totals(work.copies, work.size, np.dtype(work.copy_dtype or work.total))
    code = StageCode(module, "cells", hides_counters=False)
    _Cells(code, work, processor).emit(tasks, totals.copy_bytes)
    stages = [code.stage(tasks, terms // THREAD_TERMS)]
    stages += [totals.joining(module, "add", result)] if work.copies else []
    return Program(module, stages, work.size * jnp.dtype(result).itemsize, work.copies * totals.copy_bytes)
