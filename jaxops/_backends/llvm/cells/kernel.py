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
from jaxops._backends.llvm.code import Code, Int
from jaxops._backends.llvm.cpus import LINE_BYTES, Processor
from jaxops._backends.llvm.program import Program, Stage
from jaxops._backends.llvm.rows.walk import Walk
from jaxops._backends.llvm.vectors import Arithmetic
from jaxops._core.arrays import ceil_div
from jaxops._ir.axes import extent

TASK_TERMS, THREAD_TERMS = 1 << 15, 1 << 16
PAGE = 4096  # elements of the result, which one task joins


def _copy_bytes(work: CellWork) -> int:
    return ceil_div(work.size * np.dtype(work.copy_dtype).itemsize, LINE_BYTES) * LINE_BYTES


class _Cells:
    def __init__(self, code: Code, work: CellWork, processor: Processor) -> None:
        self.code, self.work, self.inner = code, work, frozenset(range(len(work.inner)))
        self.vector = processor.vectors.nbytes // np.dtype(work.total).itemsize
        dtypes = [x.dtype for x in work.tensors] + [x.dtype for x in work.indices]
        dtypes[work.result] = work.copy_dtype or dtypes[work.result]
        self.walk = Walk(code, [jnp.dtype(dtype).itemsize for dtype in dtypes])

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

    def emit(self, tasks: int) -> None:
        code, work, (buffers, _, first, last) = self.code, self.work, self.code.arguments
        count = len(work.tensors) + len(work.indices)
        shared, result, *operands = (code.load(buffers + 8 * at) for at in range(count + 1))
        with code.loop(first, last) as task:
            if work.copies:
                code.call("memset", result := shared + task * _copy_bytes(work), 0, _copy_bytes(work))
            bases = [*operands[: work.result], result, *operands[work.result :]]
            start, stop = ((task + at) * extent(work.outer) // tasks for at in (0, 1))
            if work.ways > 1:
                with code.counting(0, length := (stop - start) // work.ways) as turn:
                    for way in range(work.ways):
                        self._cell(self.walk.moved(bases, work.outer, start + length * way + turn))
                start += length * work.ways
            with code.counting(start, stop) as number:
                self._cell(self.walk.moved(bases, work.outer, number))
        code.finish()


def _join(code: Code, work: CellWork, width: int) -> None:
    (buffers, _, first, last), dtype = code.arguments, jnp.dtype(work.tensors[-1].dtype)
    shared, result, held = code.load(buffers), code.load(buffers + 8), np.dtype(work.copy_dtype)
    arithmetic, (whole, rest) = Arithmetic(code, held), divmod(work.size, width)

    def add_up(start: Int, width: int) -> None:
        total = [arithmetic.filled(width, 0)]
        with code.loop(0, work.copies, total) as copy:
            address = shared + copy * _copy_bytes(work) + start * held.itemsize
            total[0] = code.builder.fadd(total[0], arithmetic.load([address], held, width))
        arithmetic.store(total[0], [result + start * dtype.itemsize], dtype)

    with code.counting(first * (PAGE // width), (last * (PAGE // width)).at_most(whole)) as step:
        add_up(step * width, width)
    if rest:
        with code.when((last * PAGE).compared(">=", work.size)):
            add_up(code.integer(whole * width), rest)
    code.finish()


def program(text: str, processor: Processor) -> Program:
    """The operands are the factors and the indices."""
    work, module = CellWork.parse(text), ir.Module()
    terms = extent(work.outer) * extent(work.inner)
    tasks, threads = work.copies or ceil_div(terms, TASK_TERMS), max(terms // THREAD_TERMS, 1)
    cells = _Cells(Code(module, "cells", 4), work, processor)
    cells.emit(tasks)
    stages, nbytes = (
        [Stage("cells", tasks, threads, 0)],
        work.size * jnp.dtype(work.tensors[-1].dtype).itemsize,
    )
    if not work.copies:
        return Program(module, stages, nbytes, 0)
    _join(Code(module, "join", 4), work, 2 * cells.vector)
    joining = Stage(
        "join", ceil_div(work.size, PAGE), max(work.copies * work.size // THREAD_TERMS // 2, 1), 0
    )
    return Program(module, [*stages, joining], nbytes, work.copies * _copy_bytes(work))
