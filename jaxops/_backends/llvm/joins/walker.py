"""Emit the loops that visit each tuple of a join, along a route.

Another thread may change the coordinates meanwhile, since JAX shares an aligned NumPy array. So each is
checked as it is read, and only the tables, which are jaxops's own, are trusted.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from llvmlite import ir

from jaxops._backends.llvm.code import BYTE, I32, WORD, Code, Int, Value
from jaxops._backends.llvm.joins.batch import BATCH_BYTES, batched
from jaxops._backends.llvm.joins.route import Key, Route, Visit
from jaxops._backends.llvm.program import StageCode
from jaxops._ir.labels import Label, distinct, row_major_strides, volume

Positions = Mapping[Label, Int]
FEWEST_SLOTS, SLOTS_PER_ENTRY = 1 << 13, 32  # of a hashed probe, in which a collision costs a misprediction
BURST = 32  # rows that are fetched together


class _List(NamedTuple):
    visit: Visit
    table: Int
    is_shuffled: Value | None
    coordinates: dict[Label, Int]


class _Probed(NamedTuple):
    """A list's row for one root. A slot holds the last rank with its key, and `earlier` the one before that.

    What other roots have left in the slots lies outside this row, so they are never cleared.
    """

    slots: Int
    earlier: Int
    start: Int
    length: Int
    dropped_bits: Int  # of a hash


def number_of(code: Code, key: Key, at: Positions, dropped_bits: Int | None = None) -> Int:
    total = sum((at[label] * weight for label, weight in zip(key.labels, key.weights)), code.integer(0))
    if key.is_exact:
        return total
    shift = code.integer(key.dropped_bits if dropped_bits is None else dropped_bits)
    return Int(code, code.builder.lshr((total % 2**32).value, shift.value))


def roots_of(task: Int, tasks: int, roots: int) -> tuple[Int, Int]:
    """Their bounds. There are no more tasks than roots."""
    return task * roots // tasks, (task + 1) * roots // tasks


class Walker:
    """A stage of a kernel. `rest` gives the operands after the route's."""

    def __init__(self, module: ir.Module, route: Route) -> None:
        code = self.code = StageCode(module, "walk", hides_counters=False)
        self.route, self.rest, self._lists = route, map(code.operand, itertools.count()), []
        for visit in route.visits:
            table = next(self.rest)
            is_shuffled = code.load(next(self.rest), BYTE).compared("!=", 0) if visit.has_flag else None
            self._lists.append(_List(visit, table, is_shuffled, {x: next(self.rest) for x in visit.given}))
        self._batch, self._spreading = code.reserve(BATCH_BYTES), code.reserve(BATCH_BYTES)
        # For each list, any further arrays that have an item for each entry, and the item's bytes.
        self.beside: dict[int, list[tuple[Int, int]]] = {}
        self._probe_memory = {
            level: (
                code.reserve(4 * visit.probe.slots, -1),
                code.reserve(4 * volume(visit.term, route.sizes)),
            )
            for level, visit in enumerate(route.visits)
            if visit.probe
        }

    def roots(self, task: Int, tasks: int) -> contextlib.AbstractContextManager[Int]:
        return self.code.loop(*roots_of(task, tasks, self.route.root.slots))

    def batched(self, treat: Callable[..., None]) -> contextlib.AbstractContextManager[Callable[..., None]]:
        return batched(self.code, self._batch, treat)

    def _row(self, own: _List, number: Int) -> tuple[Int, Int]:
        return self.code.load(own.table + number * 4, I32), self.code.load(own.table + number * 4 + 4, I32)

    def _entry(self, own: _List, rank: Int) -> Int:
        if own.visit.is_sorted:
            return rank
        code, listed = self.code, own.table + (own.visit.table.slots + 1) * 4
        if own.is_shuffled is None:
            return code.load(listed + rank * 4, I32)
        return code.updated_when(own.is_shuffled, [rank], lambda: [code.load(listed + rank * 4, I32)])[0]

    def _digits(self, number: Int, labels: Sequence[Label]) -> dict[Label, Int]:
        shape = [self.route.sizes[label] for label in labels]
        return {
            label: number // stride % size if axis else number // stride
            for axis, (label, size, stride) in enumerate(zip(labels, shape, row_major_strides(shape)))
        }

    @contextlib.contextmanager
    def _agreeing(self, own: _List, rank: Int, labels: Sequence[Label], at: Positions) -> Iterator[Positions]:
        """With an entry's positions along `labels`, if they are in range and agree with those known."""
        entry, checks = self._entry(own, rank), list[Value]()
        found = self._digits(entry, own.visit.term)
        for label in labels:
            if label in own.coordinates:
                found[label] = self.code.load(own.coordinates[label] + entry * 4, I32)
            if label in at:
                checks.append(found[label].compared("==", at[label]))
            elif label in own.coordinates:
                checks.append(found[label].is_within(self.route.sizes[label]))
        holds = checks and functools.reduce(self.code.builder.and_, checks)
        with self.code.when(holds, likely=True) if checks else contextlib.nullcontext():
            yield {label: found[label] for label in labels} | dict(at)

    def _spread(self, level: int, key: Key, root: Int) -> _Probed:
        code, own, (slots, earlier) = self.code, self._lists[level], self._probe_memory[level]
        start, stop = self._row(own, root)

        wanted = ((stop - start) * SLOTS_PER_ENTRY).at_least(FEWEST_SLOTS).at_most(key.slots)
        dropped = Int(code, code.call_named("llvm.ctlz.i64", WORD, (wanted - 1).value, ir.IntType(1)(0))) - 32

        def link(number: Value, own_rank: Value) -> None:
            slot, rank = slots + Int(code, number) * 4, Int(code, own_rank)
            code.store(earlier + (rank - start) * 4, code.load(slot, I32), I32)
            code.store(slot, rank, I32)

        with (
            batched(code, self._spreading, link) as append,
            code.counting(start, stop) as rank,
            self._agreeing(own, rank, key.labels, {}) as at,
        ):
            append(number_of(code, key, at, dropped).value, rank.value)
        return _Probed(slots, earlier, start, stop - start, dropped)

    @contextlib.contextmanager
    def _chain(self, probed: _Probed, key: Key, at: Positions) -> Iterator[Int]:
        code, number = self.code, number_of(self.code, key, at, probed.dropped_bits)
        carried = [head := code.load(probed.slots + number * 4, I32)]
        with code.when((head - probed.start).is_within(probed.length)), code.repeat(carried) as leave_if:
            yield (rank := carried[0])
            carried[0] = following = code.load(probed.earlier + (rank - probed.start) * 4, I32)
            leave_if(code.builder.not_((following - probed.start).is_within(probed.length)))

    def _prefetch_rows(self, level: int, rank: Int, start: Int, stop: Int) -> None:
        """Those of the next list that the coming entries will walk. In a short loop their misses overlap."""
        code, sizes, (own, following) = self.code, self.route.sizes, self._lists[level : level + 2]
        key, entries = following.visit.table, volume(following.visit.term, sizes)
        if not following.visit.is_far or not {*key.labels} <= {*own.coordinates}:
            return
        arrays = [(array, 4) for label, array in following.coordinates.items() if label not in key.settles]
        with (
            code.when(((rank - start) % BURST).compared("==", 0)),
            code.loop(rank, (rank + BURST).at_most(stop)) as coming,
        ):
            entry = self._entry(own, coming)
            number = number_of(
                code, key, {x: code.load(own.coordinates[x] + entry * 4, I32) for x in key.labels}
            )
            low, high = self._row(following, code.select(number.is_within(key.slots), number, 0))
            for end in (low.at_most(entries - 1), (high - 1).at_least(0)):
                entry = self._entry(following, end)
                for array, itemsize in (*arrays, *self.beside.get(level + 1, ())):
                    code.prefetch(array + entry * itemsize)

    def each_tuple(self, root: Int, reach: Callable[[Positions, bool], None]) -> None:
        """`reach` is called in each list's loop, with the positions so far and whether the tuple is whole."""
        code, route = self.code, self.route
        start, stop = self._row(self._lists[0], root)

        def descend(level: int, at: Positions) -> None:
            own, visit = self._lists[level], route.visits[level]
            row = (
                self._row(own, number_of(code, visit.table, at))
                if level and not visit.probe
                else (start, stop)
            )
            settled = (*visit.table.settles, *(visit.probe.settles if visit.probe else ()))
            labels = [label for label in distinct(visit.given, visit.term) if label not in settled]
            is_whole = level + 1 == len(route.visits)
            ranks = self._chain(probed[level], visit.probe, at) if visit.probe else code.counting(*row)
            with ranks as rank:
                if not (is_whole or visit.probe):  # the first list's rows follow one another
                    whole = code.integer(0), code.integer(volume(visit.term, route.sizes))
                    self._prefetch_rows(level, rank, *(row if level else whole))
                with self._agreeing(own, rank, labels, at) as longer:
                    reach(longer, is_whole)
                    if not is_whole:
                        descend(level + 1, longer)

        with code.when(start.compared("<", stop)):
            probed = {at: self._spread(at, x.probe, root) for at, x in enumerate(route.visits) if x.probe}
            descend(0, self._digits(root, route.root.settles))
