"""A stable counting sort of int32 keys, in two stages that each share out evenly and stay in the cache.

The result is a table: where the rows of each key start, where the last key's end, and then the row of each
rank. A key outside its range is padding, and goes last. Blocks of rows are first split into buckets of
neighbouring keys, and then each bucket is sorted.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from jaxops._backends.llvm.code import I32, Code, Int
from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.handler import SCRATCH_HEADER_BYTES
from jaxops._backends.llvm.program import Program, Stage
from jaxops._core.arrays import ceil_div, ceil_power_of_two

BLOCK = 1 << 14
MOST_BUCKETS, NARROWEST_BUCKET = 128, 1024
THREAD_ROWS = 1 << 15


class Sort(NamedTuple):
    rows: int
    keys: int
    block: int
    span: int  # the keys of a bucket

    @property
    def blocks(self) -> int:
        return ceil_div(self.rows, self.block)

    @property
    def buckets(self) -> int:
        return self.keys // self.span + 1

    def pair(self, code: Code, place: Int) -> Int:
        """In shared memory: a key within its bucket, and its row."""
        return code.load(code.arguments[0]) + place * 8

    def bound(self, code: Code, block: Int, bucket: Int | int) -> Int:
        """In shared memory: where a bucket starts within a block."""
        return code.load(code.arguments[0]) + self.rows * 8 + (block * (self.buckets + 1) + bucket) * 4


def _take_next(code: Code, counter: Int) -> Int:
    code.store(counter, (taken := code.load(counter, I32)) + 1, I32)
    return taken


def _zero(code: Code, counts: Int, length: int) -> None:
    with code.loop(0, length) as at:
        code.store(counts + at * 4, 0, I32)


def _to_starts(code: Code, counts: Int, length: Int | int, first: Int, copy: Int) -> None:
    """Replace each count by the sum of those before it, and write the same at `copy`."""
    total = [first.value]
    with code.loop(0, length, total) as at:
        count, before = code.load(counts + at * 4, I32), Int(code, total[0])
        for array in (counts, copy):
            code.store(array + at * 4, before, I32)
        total[0] = (before + count).value


def _split(code: Code, sort: Sort) -> None:
    buffers, scratch, first, last = code.arguments
    keys, counts, pairs = (
        code.load(buffers + 16),
        scratch + SCRATCH_HEADER_BYTES,
        sort.pair(code, code.integer(0)),
    )

    def key_of(row: Int) -> Int:
        key = code.load(keys + row * 4, I32)
        return code.select(
            code.builder.icmp_unsigned("<", key.value, code.integer(sort.keys).value), key, sort.keys
        )

    with code.loop(first, last) as block:
        start, stop = block * sort.block, ((block + 1) * sort.block).at_most(sort.rows)
        _zero(code, counts, sort.buckets + 1)
        with code.loop(start, stop) as row:
            _take_next(code, counts + key_of(row) // sort.span * 4)
        _to_starts(code, counts, sort.buckets + 1, code.integer(0), sort.bound(code, block, 0))
        with code.loop(start, stop) as row:
            key = key_of(row)
            pair = pairs + (start + _take_next(code, counts + key // sort.span * 4)) * 8
            code.store(pair, key % sort.span, I32)
            code.store(pair + 4, row, I32)
    code.finish()


def _order(code: Code, sort: Sort) -> None:
    buffers, scratch, first, last = code.arguments
    table, counts, pairs = (
        code.load(buffers + 8),
        scratch + SCRATCH_HEADER_BYTES,
        sort.pair(code, code.integer(0)),
    )

    def each_row(bucket: Int, visit: Callable[[Int, Int], object]) -> None:
        with code.loop(0, sort.blocks) as block:
            start, stop = (code.load(sort.bound(code, block, bucket + at), I32) for at in (0, 1))
            with code.counting(start, stop) as place:
                pair = pairs + (block * sort.block + place) * 8
                visit(counts + code.load(pair, I32) * 4, code.load(pair + 4, I32))

    def place(counter: Int, row: Int) -> None:
        code.store(table + (_take_next(code, counter) + sort.keys + 1) * 4, row, I32)

    with code.loop(first, last) as bucket:
        earlier = [code.integer(0).value]
        with code.loop(0, sort.blocks, earlier) as block:
            earlier[0] = (Int(code, earlier[0]) + code.load(sort.bound(code, block, bucket), I32)).value
        _zero(code, counts, sort.span)
        each_row(bucket, lambda counter, _: _take_next(code, counter))
        length = (code.integer(sort.keys + 1) - bucket * sort.span).at_most(sort.span)
        _to_starts(code, counts, length, Int(code, earlier[0]), table + bucket * (sort.span * 4))
        each_row(bucket, place)
    code.finish()


def generate(sort: Sort) -> Program:
    module, threads = ir.Module(), max(sort.rows // THREAD_ROWS, 1)
    _split(Code(module, "split", 4), sort)
    _order(Code(module, "order", 4), sort)
    stages = [
        Stage("split", sort.blocks, threads, 4 * (sort.buckets + 1)),
        Stage("order", sort.buckets, threads, 4 * sort.span),
    ]
    shared_bytes = 8 * sort.rows + 4 * sort.blocks * (sort.buckets + 1)
    return Program(module, stages, 4 * (sort.keys + 1 + sort.rows), shared_bytes)


def program(text: str, processor: Processor) -> Program:
    rows, keys = json.loads(text)
    return generate(Sort(rows, keys, BLOCK, max(ceil_power_of_two(keys) // MOST_BUCKETS, NARROWEST_BUCKET)))
