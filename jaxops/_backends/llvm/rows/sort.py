"""A stable counting sort of int32 keys, in stages that each share out evenly and stay in the cache.

A key outside its range is padding, whose rows lie before the first start or after the last.

The first stage checks whether the rows are in order already, as they lie or as a second operand lists them.
If not, blocks of rows are split into buckets of neighbouring keys, and then each bucket is sorted.

Another thread may change the keys meanwhile, since JAX shares an aligned NumPy array. So each pass that
depends on an earlier one reads that one's copy of the keys, and the table is always that of some keys.
"""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from jaxops._backends.llvm.code import I32, Int, Value
from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.program import Program, StageCode
from jaxops._backends.llvm.rows.terms import load_index
from jaxops._backends.llvm.structs import At, struct
from jaxops._backends.llvm.tables import Sort
from jaxops._core.arrays import ceil_div, ceil_power_of_two

BLOCK = 1 << 14
MOST_BUCKETS, NARROWEST_BUCKET = 128, 1024
THREAD_ROWS = 1 << 15
# The places in the order of a block's first and last rows, and the key of the last.
Ends = struct("first", "last", "last_key")
OUT_OF_ORDER, BEFORE_ALL = -(2**63), -(2**63) + 1


class _Blocks(NamedTuple):
    rows: int
    keys: int
    wrap: int
    has_order: bool
    block: int
    narrowest: int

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
    """Shared memory holds each block's ends, then its buckets' bounds, and then a pair for each row."""

    def __init__(self, code: StageCode, sort: _Blocks) -> None:
        self.code, self.sort = code, sort
        self.counts = code.reserve(4 * max(sort.buckets + 1 + sort.block, sort.span))
        self.shared, self.table, self.keys = code.shared, code.result, code.operand(0)
        self.claimed = code.operand(1) if sort.has_order else None
        self.bounds = self.shared + sort.blocks * ctypes.sizeof(Ends)
        self.pairs = self.bounds + 4 * sort.blocks * (sort.buckets + 1)

    def _ends(self, block: Int) -> At:
        return At(Ends, self.shared + block * ctypes.sizeof(Ends))

    def _listed(self, rank: Int) -> Int:
        """Where the table has the row of a rank. The check leaves that row's key there."""
        return self.table + (rank + self.sort.keys + 1) * 4

    def _bound(self, block: Int, bucket: Int | int) -> Int:
        """Where a bucket starts within a block."""
        return self.bounds + (block * (self.sort.buckets + 1) + bucket) * 4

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

    def _place_and_key(self, rank: Int) -> tuple[Int, Int]:
        """The first rises with the rank if the order holds. No row can then be named twice."""
        row = self._claimed_row(rank)
        if self.claimed is None:
            return (key := self._key(row)), key
        return (key := self._raw_key(row)) * 2**31 + row, key.at_least(-1).at_most(self.sort.keys)

    def _falls(self, place: Int, before: Int) -> Value:
        return place.compared("<" if self.claimed is None else "<=", before)

    def check(self) -> None:
        code = self.code
        with code.tasks() as block:
            (start, stop), ends = self._ranks(block), self._ends(block)
            first, key = self._place_and_key(start)
            ends["first"], carried = first, [start, first, key]
            with code.repeat(carried) as leave_if:
                rank, before, key = carried
                code.store(self._listed(rank), key, I32)
                leave_if((rank + 1).compared("==", stop))
                place, following = self._place_and_key(rank + 1)
                with code.when(falls := self._falls(place, before), likely=False):
                    ends["first"] = OUT_OF_ORDER
                leave_if(falls)
                carried[:] = rank + 1, place, following
            ends.fill(last=before, last_key=key)

    def _is_in_order(self) -> Value:
        code, carried = self.code, [self.code.integer(x) for x in (1, BEFORE_ALL)]
        with code.loop(0, self.sort.blocks, carried) as block:
            (holds, before), ends = carried, self._ends(block)
            carried[:] = code.select(self._falls(ends["first"], before), 0, holds), ends["last"]
        return carried[0].compared("!=", 0)

    def _list_in_order(self, block: Int) -> None:
        code, sort, (start, stop) = self.code, self.sort, self._ranks(block)

        def start_keys(low: Int, high: Int | int, rank: Int | int) -> None:
            with code.counting(low, high, likely=False) as key:
                code.store(self.table + key * 4, rank, I32)

        earlier = self._ends((block - 1).at_least(0))["last_key"]
        previous = [code.select(start.compared("==", 0), -1, earlier)]
        with code.loop(start, stop, previous) as rank:
            key, before = code.load(self._listed(rank), I32), previous[0]
            code.store(self._listed(rank), self._claimed_row(rank), I32)
            # A branch here would be mispredicted for every key.
            code.store(code.select(key.compared(">", before), self.table + key * 4, self.counts), rank, I32)
            start_keys(before + 1, key, rank)
            previous[0] = key
        with code.when(stop.compared("==", sort.rows)):
            start_keys(previous[0] + 1, sort.keys + 1, sort.rows)

    def _zero_counts(self, length: int) -> None:
        self.code.call("memset", self.counts, 0, 4 * length)

    def _to_starts(self, length: Int | int, first: Int, copy: Int) -> None:
        """Replace each count by the sum of those before it, and write the same at `copy`."""
        code, total = self.code, [first]
        with code.loop(0, length, total) as at:
            count, before = code.load(self.counts + at * 4, I32), total[0]
            for array in (self.counts, copy):
                code.store(array + at * 4, before, I32)
            total[0] = before + count

    def _split(self, block: Int) -> None:
        code, sort, (start, stop) = self.code, self.sort, self._ranks(block)
        self._zero_counts(sort.buckets + 1)
        copied = self.counts + (sort.buckets + 1) * 4 - start * 4
        with code.loop(start, stop) as row:
            code.store(copied + row * 4, key := self._key(row), I32)
            code.take_next(self.counts + key // sort.span * 4)
        self._to_starts(sort.buckets + 1, code.integer(0), self._bound(block, 0))
        with code.loop(start, stop) as row:
            key = code.load(copied + row * 4, I32)
            pair = self.pairs + (start + code.take_next(self.counts + key // sort.span * 4)) * 8
            code.store(pair, row * 2**32 + key % sort.span)

    def split(self) -> None:
        with self.code.builder.if_else(self._is_in_order()) as branches:
            for branch, treat in zip(branches, (self._list_in_order, self._split)):
                with branch, self.code.tasks() as block:
                    treat(block)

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
            code.store(self._listed(code.take_next(counter)), row, I32)

        with code.when(code.builder.not_(self._is_in_order())), code.tasks() as bucket:
            earlier = [code.integer(0)]
            with code.loop(0, sort.blocks, earlier) as block:
                earlier[0] = earlier[0] + code.load(self._bound(block, bucket), I32)
            self._zero_counts(sort.span)
            self._each_row(bucket, lambda counter, _: code.take_next(counter))
            length = (code.integer(sort.keys + 1) - bucket * sort.span).at_most(sort.span)
            self._to_starts(length, earlier[0], self.table + bucket * (sort.span * 4))
            self._each_row(bucket, place)


def generate(
    work: Sort, processor: Processor, block: int = BLOCK, narrowest: int = NARROWEST_BUCKET
) -> Program:
    sort, module, threads = _Blocks(*work, block, narrowest), ir.Module(), work.rows // THREAD_ROWS
    check, split, order = (StageCode(module, name) for name in ("check", "split", "order"))
    _Stage(check, sort).check()
    _Stage(split, sort).split()
    _Stage(order, sort).order()
    stages = [
        check.stage(sort.blocks, threads // 4),
        split.stage(sort.blocks, threads),
        order.stage(sort.buckets, threads),
    ]
    shared_bytes = 8 * sort.rows + sort.blocks * (ctypes.sizeof(Ends) + 4 * (sort.buckets + 1))
    return Program(module, stages, 4 * (sort.keys + 1 + sort.rows), shared_bytes)
