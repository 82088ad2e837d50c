"""Make rows. A row in the making is a dense array of `Work.total`, small enough to stay in the cache."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from llvmlite import ir

from jaxops._backends.llvm.code import Code, Int, Value
from jaxops._backends.llvm.cpus import LINE_BYTES, Processor
from jaxops._backends.llvm.rows.lanes import Floats, lanes_of
from jaxops._backends.llvm.rows.work import Axis, Work, extent

UNROLL = 4
# Past this much of a row, the CPU's own prefetcher has seen where the reads go.
PREFETCHED_BYTES = 512
# For each array and then the row in the making, the addresses of one vector's pieces.
Places = list[list[Int]]


class Source:
    def __init__(self, code: Code, work: Work, processor: Processor) -> None:
        self.code, self.work, self.dtype = code, work, np.dtype(work.total)
        self.lanes = lanes_of(code, self.dtype)
        self.vector = max(processor.vectors.nbytes // max(self.dtype.itemsize, 2), 1)
        self.itemsizes = [*(array.itemsize for array in work.arrays), self.dtype.itemsize]
        self.identity = np.frombuffer(bytes.fromhex(work.identity), self.dtype)[0]
        buffers = (*range(2, len(work.arrays) + 1), 1)  # the result comes before the operands
        self.bases = [
            code.load(code.arguments[0] + 8 * buffer) + array.start * array.itemsize
            for buffer, array in zip(buffers, work.arrays)
        ]
        self.columns = [
            Axis(axis.size, [*axis.strides, extent(work.columns[at + 1 :])])
            for at, axis in enumerate(work.columns)
        ]
        # Where a row's sum runs along memory, vectors run along it too.
        last, factors = work.depth[-1:], len(work.factors)
        is_dot = last and 1 in last[0].strides[:factors] and not any(last[0].strides[factors:])
        is_dot = is_dot and isinstance(self.lanes, Floats) and last[0].size >= min(work.width, self.vector)
        self.dot: Axis | None = last[0] if is_dot else None
        self.depth = work.depth[:-1] if is_dot else work.depth

    def moved(self, addresses: Sequence[Int], axes: Sequence[Axis], count: Int) -> list[Int]:
        """The addresses at position `count` of `axes`."""
        addresses = list(addresses)
        for at, axis in reversed(list(enumerate(axes))):
            digit, count = (count % axis.size, count // axis.size) if at else (count, count)
            for array, stride in enumerate(axis.strides):
                addresses[array] += digit * (stride * self.itemsizes[array])
        return addresses

    @contextlib.contextmanager
    def _nest(self, addresses: Sequence[Int], axes: Sequence[Axis]) -> Iterator[Sequence[Int]]:
        with contextlib.ExitStack() as loops:
            for axis in axes:
                addresses = self.moved(addresses, [axis], loops.enter_context(self.code.loop(0, axis.size)))
            yield addresses

    def _places(self, addresses: Sequence[Int], axis: Axis, first: int, width: int) -> Places:
        return [
            [address + (first + lane) * stride * size for lane in range(1 if stride == 1 else width)]
            for address, stride, size in zip(addresses, axis.strides, self.itemsizes)
        ]

    def _along(
        self, addresses: Sequence[Int], axis: Axis, body: Callable[[Places, int], None], carried: list[Value]
    ) -> None:
        """Whole vectors, and then ever shorter ones, so that nothing past the axis is touched."""
        span, done = UNROLL * self.vector, 0
        if axis.size >= 2 * span:
            with self.code.loop(0, axis.size // span, carried) as step:
                inside = self.moved(addresses, [axis], step * span)
                for first in range(0, span, self.vector):
                    body(self._places(inside, axis, first, self.vector), self.vector)
            done = axis.size // span * span
        while left := axis.size - done:
            width = min(1 << left.bit_length() - 1, self.vector)
            body(self._places(addresses, axis, done, width), width)
            done += width

    def _over_columns(self, addresses: Sequence[Int], row: Int, body: Callable[[Places, int], None]) -> None:
        *outer, inner = self.columns or [Axis(1, [1] * len(self.itemsizes))]
        with self._nest([*addresses, row], outer) as inside:
            self._along(inside, inner, body, [])

    # A row's state is a list of vectors, which `PairSource` lengthens.
    def _state(self, pieces: list[Int], width: int) -> list[Value]:
        return [self.lanes.load(pieces, self.work.total, width)]

    def _keep(self, pieces: list[Int], state: list[Value]) -> None:
        self.lanes.store(state[0], pieces, self.work.total)

    def _start(self, width: int) -> list[Value]:
        return [self.lanes.filled(self.identity, width)]

    def _term(self, value: Value, number: Int) -> list[Value]:
        return [value]

    def _joined(self, old: list[Value], new: list[Value]) -> list[Value]:
        return [self.lanes.combined(self.work.reduction, old[0], new[0])]

    def _put(self, state: list[Value], places: Places) -> None:
        self.lanes.store(state[0], places[-2], self.work.result.dtype)

    def _combine_into(self, pieces: list[Int], new: list[Value], width: int) -> None:
        self._keep(pieces, self._joined(self._state(pieces, width), new))

    def _product(self, places: Places, width: int) -> Value:
        factors = [self.lanes.load(at, array.dtype, width) for at, array in zip(places, self.work.factors)]
        ones = self.lanes.filled(self.dtype.type(1), width)
        return functools.reduce(functools.partial(self.lanes.combined, "mul"), factors or [ones])

    def _follow_indices(self, addresses: Sequence[Int]) -> tuple[list[Int], Value]:
        """The addresses with the indices' steps taken, and whether they are safe to read."""
        code, work, addresses = self.code, self.work, list(addresses)
        checks = [ir.IntType(1)(1)]
        for at, (array, classes) in enumerate(zip(work.indices, work.classes)):
            index = code.load(addresses[len(work.factors) + at], ir.IntType(8 * array.itemsize))
            checks.append(code.builder.icmp_unsigned("<", index.value, code.integer(classes).value))
            for number, factor in enumerate(work.factors):
                addresses[number] += index * (factor.steps[at] * factor.itemsize)
        return addresses, functools.reduce(code.builder.and_, checks)

    def _add_dot(self, addresses: Sequence[Int], axis: Axis) -> None:
        assert isinstance(self.lanes, Floats)
        arithmetic, builder = self.lanes.arithmetic, self.code.builder
        wide, sums = [arithmetic.filled(self.vector, 0)], []

        def add(places: Places, width: int) -> None:
            if width == self.vector:
                wide[0] = builder.fadd(wide[0], self._product(places, width))
            else:
                sums.append(arithmetic.summed(self._product(places, width)))

        self._along(addresses, axis, add, wide)
        sums += [arithmetic.summed(wide[0])] if axis.size >= self.vector else []
        self._combine_into([addresses[-1]], [functools.reduce(builder.fadd, sums)], 1)

    def clear(self, row: Int) -> None:
        self._over_columns(self.bases, row, lambda places, width: self._keep(places[-1], self._start(width)))

    def add(self, row: Int, number: Int) -> None:
        """Combine the row of this number into the row in the making."""

        def add_product(places: Places, width: int) -> None:
            self._combine_into(places[-1], self._term(self._product(places, width), number), width)

        with self._nest(self.moved(self.bases, self.work.rows, number), self.depth) as term:
            addresses, is_live = self._follow_indices(term)
            with self.code.when(is_live):
                if self.dot is None:
                    self._over_columns(addresses, row, add_product)
                else:
                    with self._nest([*addresses, row], self.columns) as column:
                        self._add_dot(column, self.dot)

    def merge(self, row: Int, later: Int) -> None:
        """Combine two rows in the making."""

        def add(places: Places, width: int) -> None:
            pieces = [piece + (later - row) for piece in places[-1]]
            self._combine_into(places[-1], self._state(pieces, width), width)

        self._over_columns(self.bases, row, add)

    def write(self, row: Int, axes: Sequence[Axis], position: Int) -> None:
        """Put a finished row at a position of some axes of the result."""
        work = self.work

        def store(places: Places, width: int) -> None:
            state = self._state(places[-1], width)
            if work.reads_old:
                state = self._joined([self.lanes.load(places[-2], work.result.dtype, width)], state)
            self._put(state, places)

        self._over_columns(self.moved(self.bases, axes, position), row, store)

    def _run_bytes(self, array: int) -> int:
        """How much of an array one term reads in one piece."""
        axes = [*self.work.columns, *[self.dot] * (self.dot is not None)]
        spans = sorted((axis.strides[array], axis.size) for axis in axes if axis and axis.strides[array] > 0)
        reaches = list(itertools.accumulate((size for _, size in spans), operator.mul, initial=1))
        whole = len(list(itertools.takewhile(lambda pair: pair[0][0] == pair[1], zip(spans, reaches))))
        return reaches[whole] * self.itemsizes[array]

    def prefetch_indices(self, number: Int) -> None:
        addresses = self.moved(self.bases, self.work.rows, number)
        for address in addresses[len(self.work.factors) : -1]:
            self.code.prefetch(address)

    def prefetch(self, number: Int, everything: bool) -> None:
        """What the row of this number reads first: through indices, or in every factor."""
        addresses, _ = self._follow_indices(self.moved(self.bases, self.work.rows, number))
        for at, factor in enumerate(self.work.factors):
            if everything or any(factor.steps):
                for offset in range(0, min(self._run_bytes(at), PREFETCHED_BYTES), LINE_BYTES):
                    self.code.prefetch(addresses[at] + offset)
