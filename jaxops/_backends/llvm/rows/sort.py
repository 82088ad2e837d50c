"""A stable counting sort of int32 keys, in stages that each share out evenly and stay in the cache.

The result is a table: where the rows of each key start, where the last key's end, and then the row of each
rank. A key outside its range is padding, whose rows lie before the first start or after the last.

The first stage checks whether the rows are in order already, as they lie or as a second operand lists them.
If not, blocks of rows are split into buckets of neighbouring keys, and then each bucket is sorted.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from jaxops._backends.llvm.code import I32, WORD, Code, Int
from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.handler import SCRATCH_HEADER_BYTES
from jaxops._backends.llvm.program import Program, Stage
from jaxops._backends.llvm.rows.terms import load_index
from jaxops._core.arrays import ceil_div, ceil_power_of_two

BLOCK = 1 << 14
MOST_BUCKETS, NARROWEST_BUCKET = 128, 1024
THREAD_ROWS = 1 << 15


class Sort(NamedTuple):
    rows: int
    keys: int
    wrap: int = 0  # what is added to a negative key
    has_order: bool = False
    block: int = BLOCK
    narrowest: int = NARROWEST_BUCKET

    @property
    def span(self) -> int:
        """The keys of a bucket."""
        return max(ceil_power_of_two(self.keys) // MOST_BUCKETS, self.narrowest)

    @property
    def blocks(self) -> int:
        return ceil_div(self.rows, self.block)

    @property
    def buckets(self) -> int:
        return self.keys // self.span + 1


class _Stage:
    """Shared memory holds a flag and the buckets' bounds for each block, and then a pair for each row."""

    def __init__(self, module: ir.Module, name: str, sort: Sort) -> None:
        code = self.code = Code(module, name, 4)
        buffers, scratch, self.first, self.last = code.arguments
        self.sort, self.counts = sort, scratch + SCRATCH_HEADER_BYTES
        self.shared, self.table, self.keys = (code.load(buffers + 8 * at) for at in range(3))
        self.claimed = code.load(buffers + 24) if sort.has_order else None
        self.pairs = self.shared + 4 * sort.blocks * (sort.buckets + 2)

    def _bound(self, block: Int, bucket: Int | int) -> Int:
        """Where a bucket starts within a block."""
        return self.shared + (block * (self.sort.buckets + 1) + bucket + self.sort.blocks) * 4

    def _ranks(self, block: Int) -> tuple[Int, Int]:
        return block * self.sort.block, ((block + 1) * self.sort.block).at_most(self.sort.rows)

    def _raw_key(self, row: Int) -> Int:
        return load_index(self.code, self.keys + row * 4, 4, self.sort.wrap)

    def _key(self, row: Int) -> Int:
        """Padding goes last."""
        key = self._raw_key(row)
        return self.code.select(key.is_within(self.sort.keys), key, self.sort.keys)

    def _claimed_row(self, rank: Int) -> Int:
        if self.claimed is None:
            return rank
        row = self.code.load(self.claimed + rank * 4, I32)
        return self.code.select(row.is_within(self.sort.rows), row, 0)

    def _place_in_order(self, rank: Int) -> Int:
        """A number that rises with the rank if the order holds. No row can then be named twice."""
        row = self._claimed_row(rank)
        return self._key(row) if self.claimed is None else self._raw_key(row) * 2**31 + row

    def check(self) -> None:
        code = self.code
        with code.loop(self.first, self.last) as block:
            start, stop = self._ranks(block)
            code.store(self.shared + block * 4, 1, I32)
            carried = [start.at_least(1).value, self._place_in_order((start - 1).at_least(0)).value]
            with code.repeat(carried) as leave_if:
                rank, before = (Int(code, value) for value in carried)
                leave_if(rank.compared(">=", stop))
                place = self._place_in_order(rank)
                falls = place.compared("<" if self.claimed is None else "<=", before)
                with code.when(falls, likely=False):
                    code.store(self.shared + block * 4, 0, I32)
                leave_if(falls)
                carried[:] = (rank + 1).value, place.value
        code.finish()

    def _is_in_order(self) -> object:
        code, holds = self.code, [WORD(1)]
        with code.loop(0, self.sort.blocks, holds) as block:
            holds[0] = code.builder.and_(holds[0], code.load(self.shared + block * 4, I32).value)
        return Int(code, holds[0]).compared("!=", 0)

    def _list_in_order(self, block: Int) -> None:
        code, sort, (start, stop) = self.code, self.sort, self._ranks(block)

        def key_of(row: Int) -> Int:
            return (
                self._key(row) if self.claimed is None else self._raw_key(row).at_least(-1).at_most(sort.keys)
            )

        def start_keys(low: Int, high: Int | int, rank: Int | int) -> None:
            with code.counting(low, high, likely=False) as key:
                code.store(self.table + key * 4, rank, I32)

        earlier = key_of(self._claimed_row((start - 1).at_least(0)))
        previous = [code.select(start.compared("==", 0), -1, earlier).value]
        with code.loop(start, stop, previous) as rank:
            key, before = key_of(row := self._claimed_row(rank)), Int(code, previous[0])
            code.store(self.table + (rank + sort.keys + 1) * 4, row, I32)
            # A branch here would be mispredicted for every key.
            code.store(code.select(key.compared(">", before), self.table + key * 4, self.counts), rank, I32)
            start_keys(before + 1, key, rank)
            previous[0] = key.value
        with code.when(stop.compared("==", sort.rows)):
            start_keys(Int(code, previous[0]) + 1, sort.keys + 1, sort.rows)

    def _take_next(self, counter: Int) -> Int:
        self.code.store(counter, (taken := self.code.load(counter, I32)) + 1, I32)
        return taken

    def _zero_counts(self, length: int) -> None:
        self.code.call("memset", self.counts, 0, 4 * length)

    def _to_starts(self, length: Int | int, first: Int, copy: Int) -> None:
        """Replace each count by the sum of those before it, and write the same at `copy`."""
        code, total = self.code, [first.value]
        with code.loop(0, length, total) as at:
            count, before = code.load(self.counts + at * 4, I32), Int(code, total[0])
            for array in (self.counts, copy):
                code.store(array + at * 4, before, I32)
            total[0] = (before + count).value

    def _split(self, block: Int) -> None:
        code, sort, (start, stop) = self.code, self.sort, self._ranks(block)
        self._zero_counts(sort.buckets + 1)
        with code.loop(start, stop) as row:
            self._take_next(self.counts + self._key(row) // sort.span * 4)
        self._to_starts(sort.buckets + 1, code.integer(0), self._bound(block, 0))
        with code.loop(start, stop) as row:
            key = self._key(row)
            pair = self.pairs + (start + self._take_next(self.counts + key // sort.span * 4)) * 8
            code.store(pair, row * 2**32 + key % sort.span)

    def split(self) -> None:
        with self.code.builder.if_else(self._is_in_order()) as branches:
            for branch, treat in zip(branches, (self._list_in_order, self._split)):
                with branch, self.code.loop(self.first, self.last) as block:
                    treat(block)
        self.code.finish()

    def _each_row(self, bucket: Int, visit: Callable[[Int, Int], object]) -> None:
        """Visit its counter and its number."""
        code, sort = self.code, self.sort
        with code.loop(0, sort.blocks) as block:
            start, stop = (code.load(self._bound(block, bucket + at), I32) for at in (0, 1))
            later = (block + 2).at_most(sort.blocks - 1)
            code.prefetch(self.pairs + (later * sort.block + code.load(self._bound(later, bucket), I32)) * 8)
            with code.counting(start, stop) as place:
                pair = code.load(self.pairs + (block * sort.block + place) * 8)
                visit(self.counts + pair % 2**32 * 4, pair // 2**32)

    def order(self) -> None:
        code, sort = self.code, self.sort

        def place(counter: Int, row: Int) -> None:
            code.store(self.table + (self._take_next(counter) + sort.keys + 1) * 4, row, I32)

        with code.when(code.builder.not_(self._is_in_order())), code.loop(self.first, self.last) as bucket:
            earlier = [code.integer(0).value]
            with code.loop(0, sort.blocks, earlier) as block:
                earlier[0] = (Int(code, earlier[0]) + code.load(self._bound(block, bucket), I32)).value
            self._zero_counts(sort.span)
            self._each_row(bucket, lambda counter, _: self._take_next(counter))
            length = (code.integer(sort.keys + 1) - bucket * sort.span).at_most(sort.span)
            self._to_starts(length, Int(code, earlier[0]), self.table + bucket * (sort.span * 4))
            self._each_row(bucket, place)
        code.finish()


def generate(sort: Sort) -> Program:
    module, threads = ir.Module(), max(sort.rows // THREAD_ROWS, 1)
    _Stage(module, "check", sort).check()
    _Stage(module, "split", sort).split()
    _Stage(module, "order", sort).order()
    stages = [
        Stage("check", sort.blocks, max(threads // 4, 1), 0),
        Stage("split", sort.blocks, threads, 4 * (sort.buckets + 1)),
        Stage("order", sort.buckets, threads, 4 * sort.span),
    ]
    shared_bytes = 8 * sort.rows + 4 * sort.blocks * (sort.buckets + 2)
    return Program(module, stages, 4 * (sort.keys + 1 + sort.rows), shared_bytes)


def program(text: str, processor: Processor) -> Program:
    return generate(Sort(*json.loads(text)))
