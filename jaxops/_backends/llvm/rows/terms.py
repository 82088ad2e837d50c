"""Read the terms of a row: follow its indices, and evaluate its body on the factors."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from llvmlite import ir

from jaxops._backends.llvm.code import Code, Int, Value
from jaxops._backends.llvm.cpus import LINE_BYTES
from jaxops._backends.llvm.rows.effort import effort
from jaxops._backends.llvm.rows.lanes import Floats, computed, read
from jaxops._backends.llvm.rows.numbers import Numbers
from jaxops._backends.llvm.rows.walk import Addresses, Walk
from jaxops._backends.llvm.rows.work import RowWork
from jaxops._ir.axes import Axis, extent
from jaxops._ir.body import CONSTANT, OPERAND, STACK, Body, Op, constant

# Past this much of a row, the CPU's own prefetcher has seen where the reads go.
PREFETCHED_BYTES = 512


def load_index(code: Code, address: Int, itemsize: int, wrap: int) -> Int:
    index = code.load(address, ir.IntType(8 * itemsize))
    return code.select(index.compared("<", 0), index + wrap, index) if wrap else index


class Terms:
    def __init__(self, code: Code, work: RowWork, walk: Walk, across: Sequence[Axis], has_nans: bool) -> None:
        """`across` holds the axes that one term covers."""
        self.code, self.work, self.walk, self._across = code, work, walk, across
        self._is_shared = [
            extent(across) > 1 and not any(x.strides[at] for x in across) for at in range(len(work.factors))
        ]
        self._body = work.body
        self._ahead: dict[int, Int] = {}  # for some factors, the distance to what a later row reads
        if work.is_product:  # the factors that every lane shares are multiplied first, and once
            order = sorted(range(len(work.factors)), key=lambda at: not self._is_shared[at])
            self._body = Body.product(tuple(order), work.body.dtype)
        elif not has_nans:
            self._body = Body.of(
                work.body.ops, change=lambda op: constant(0, bool) if op.name == "ne" else op
            )

    def followed(self, addresses: Sequence[Int]) -> tuple[list[Int], list[Value]]:
        """The addresses with the indices' steps taken, and what must hold for them to be safe to read."""
        work, addresses, checks = self.work, list(addresses), []
        for at, array in enumerate(work.indices):
            if array.masks_lanes:
                continue
            index = load_index(
                self.code, addresses[len(work.factors) + at], array.itemsize, array.classes * array.wraps
            )
            checks.append(index.is_within(array.classes))
            for number, factor in enumerate(work.factors):
                addresses[number] += index * (factor.steps[at] * factor.itemsize)
            addresses[-1] += index * (work.block_steps[at] if work.block else 0)
        return addresses, checks

    def _operand(self, op: Op, places: Addresses, width: int) -> Numbers:
        at, offset = self.work.read(op.value)
        factor, dtype = self.work.factors[at], np.dtype(op.dtype)
        pieces = [piece + offset * factor.itemsize for piece in places[at]]
        if at in self._ahead and width > 1:
            self.code.prefetch(pieces[0] + self._ahead[at])
        return read(self.code, pieces, factor.dtype, dtype, width)

    def _is_seldom_needed(self, op: Op) -> bool:
        """A matmul serves most dense exponentials, unless scores lie far apart. Then few have weight."""
        is_choice = op.name == "select_n" and bool(self.work.schedule.packed) and op == self._body.ops[-1]
        return is_choice and effort(self._body.part(op.arguments[2])) >= 1

    def _emit(self, wanted: int, known: dict[int, Numbers], places: Addresses, width: int) -> Numbers:
        """The value of an operation of the body. `known` has those that have been emitted, and gains more."""
        waiting = [wanted]
        while waiting:
            if (at := waiting.pop()) in known:
                continue
            op = self._body.ops[at]
            needed = op.arguments[:2] if self._is_seldom_needed(op) else op.arguments
            if missing := [x for x in needed if x not in known]:
                waiting += [at, missing[0]]
                continue
            if op.name == OPERAND:
                known[at] = self._operand(op, places, width)
            elif needed == op.arguments:
                known[at] = computed(self.code, op, [known[x] for x in needed], width)
            else:
                holds, otherwise = (known[x].repeated(width) for x in needed)
                chosen = functools.partial(self._emit, op.arguments[2], dict(known), places, width)
                known[at] = self._only_if_any(holds, otherwise, chosen)
        return known[wanted].repeated(width)

    def _only_if_any(self, holds: Numbers, otherwise: Numbers, chosen: Callable[[], Numbers]) -> Numbers:
        (value,) = self.code.updated_when(
            holds.any(), [otherwise.value], lambda: [holds.select(chosen(), otherwise).value]
        )
        return Numbers(self.code, value, otherwise.dtype)

    def shared(self, addresses: Sequence[Int]) -> dict[int, Numbers]:
        """The values that are the same in every lane of a term, as vectors of one."""
        known: dict[int, Numbers] = {}
        for at, op in enumerate(self._body.ops):
            reads_shared = op.name == OPERAND and self._is_shared[self.work.read(op.value)[0]]
            is_known = [x in known or self._body.ops[x].name == CONSTANT for x in op.arguments]
            if reads_shared or (op.arguments and all(is_known) and op.name != STACK):
                self._emit(at, known, [[address] for address in addresses], 1)
        return {at: value for at, value in known.items() if self._body.ops[at].name != CONSTANT}

    def values(self, places: Addresses, width: int, shared: dict[int, Numbers]) -> Iterator[Value]:
        """Each result of the body. The next is emitted once this one is used, which frees a register."""
        known = dict(shared)
        for result in self._body.results:
            term = self._emit(result, known, places, width)
            for array, pieces in zip(self.work.indices, places[len(self.work.factors) :]):
                if array.masks_lanes:
                    indices = read(self.code, pieces, array.dtype, np.dtype(array.dtype), width)
                    term = (indices.view("uint") < array.classes).select(term, 0)
            yield term.value

    def dots(
        self, addresses: Sequence[Int], axis: Axis, vector: int, shared: dict[int, Numbers]
    ) -> list[Value]:
        """The reduction of each result along `axis`, as a vector of one."""
        lanes = Floats(self.code, self.work.parts[0])
        # Only -0 changes no sum, so that an addition can be left out.
        nothing = float(self.work.empty.real) or -0.0
        arithmetic, join = lanes.arithmetic, functools.partial(lanes.combined, self.work.reduction)
        vector = min(vector, 1 << axis.size.bit_length() - 1)
        with self.code.variables([arithmetic.filled(vector, nothing)] * len(self._body.results)) as totals:

            def add_values(places: Addresses, width: int) -> None:
                padding, order = arithmetic.filled(width, nothing), [min(at, width) for at in range(vector)]
                for at, value in enumerate(self.values(places, width, shared)):
                    totals[at] = join(totals[at], arithmetic.take(lanes.widened(value), padding, order))

            self.walk.along(addresses, axis, vector, add_values)
        return [arithmetic.summed(total, join) for total in totals]

    def _run_bytes(self, array: int) -> int:
        """How much of an array one term reads in one piece."""
        spans = sorted((axis.strides[array], axis.size) for axis in self._across if axis.strides[array] > 0)
        reaches = list(itertools.accumulate((size for _, size in spans), operator.mul, initial=1))
        whole = len(list(itertools.takewhile(lambda pair: pair[0][0] == pair[1], zip(spans, reaches))))
        offsets = [offset for at, offset in self.work.reads if at == array]
        return (reaches[whole] + max(offsets, default=0)) * self.walk.itemsizes[array]

    def _is_long(self, factor: int) -> bool:
        return bool(self.work.reads) and self._run_bytes(factor) > PREFETCHED_BYTES

    @contextlib.contextmanager
    def fetching(self, addresses: Sequence[Int], later: Sequence[Int]) -> Iterator[None]:
        """A body that reads many places of a long row outwits the CPU, so each read fetches a later row's."""
        if long := list(filter(self._is_long, range(len(self.work.factors)))):
            now, then = (self.followed(x)[0] for x in (addresses, later))
            self._ahead = {at: then[at] - now[at] for at in long}
        yield
        self._ahead = {}

    def prefetch(self, addresses: Sequence[Int], everything: bool) -> None:
        """What a term reads first: through indices, or in every factor."""
        addresses, _ = self.followed(addresses)
        for at, factor in enumerate(self.work.factors):
            if (everything or any(factor.steps)) and not self._is_long(at):
                for offset in range(0, min(self._run_bytes(at), PREFETCHED_BYTES), LINE_BYTES):
                    self.code.prefetch(addresses[at] + offset)
