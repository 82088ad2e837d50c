"""The sink that gives each row a place of its own."""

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
from jaxops._backends.llvm.rows.source import Adder
from jaxops._backends.llvm.rows.work import RowWork
from jaxops._core.arrays import ceil_div
from jaxops._ir.axes import extent


def generate(work: RowWork, processor: Processor, length: int | None) -> Program:
    module, rows = ir.Module(), extent(work.rows)
    length = length or max(TASK_BYTES // bytes_a_row(work), 1)
    source = source_of(code := StageCode(module, "store", hides_counters=False), work, processor)
    scratch, spare = code.reserve(work.row_bytes), code.reserve(source.spare_bytes(length))

    def store_row(add: Adder, number: Int) -> None:
        if work.row_bytes * extent(work.depth) >= PREFETCHED_FROM_BYTES:
            source.prefetch((number + rows_ahead(work)).at_most(rows - 1), everything=False)
        if source.has_one_term:
            with source.fetching(number):
                source.write_term(number)
        else:
            with source.new_row(scratch) as row:
                add(row, number)
                source.write(row, work.rows, number)

    with code.tasks() as task:
        start, stop = task * length, ((task + 1) * length).at_most(rows)
        add = source.ready(spare, start, stop)
        with code.loop(start, stop) as number:
            store_row(add, number)
    stage = code.stage(ceil_div(rows, length), threads_for(rows * bytes_a_row(work)))
    return Program(module, [stage], result_bytes(work), 0)
