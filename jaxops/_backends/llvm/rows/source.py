"""Make rows. A row in the making is held in registers or, if it is too wide, in a dense array."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from jaxops._backends.llvm.code import Int, Value
from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.program import StageCode
from jaxops._backends.llvm.rows.effort import instructions_of
from jaxops._backends.llvm.rows.lanes import lanes_of
from jaxops._backends.llvm.rows.states import state_of
from jaxops._backends.llvm.rows.terms import Terms, load_index
from jaxops._backends.llvm.rows.walk import UNROLL, Addresses, Walk
from jaxops._backends.llvm.rows.work import FEWEST_LANES, RowWork
from jaxops._core.arrays import ceil_div
from jaxops._ir.axes import Axis, extent

# A sum whose terms take no more vectors than this in all is written out.
UNROLLED_VECTORS = 8
UNROLLED_INSTRUCTIONS = 256  # of a row's terms, beyond which a loop over its columns costs nothing


class Registers(NamedTuple):
    values: list[Value]
    slots: dict[int, slice]  # the state of the vector that starts at each column


Row = Int | Registers
Adder = Callable[[Row, Int], None]


class Source:
    """Addresses come in lists: one for each array of the work, and then the number of a column."""

    def __init__(
        self,
        code: StageCode,
        work: RowWork,
        processor: Processor,
        rolled: bool = False,
        has_nans: bool = True,
    ) -> None:
        """`rolled` is for code that seldom runs, and should compile quickly.

        Without `has_nans`, no value that is compared may be NaN.
        """
        self.code, self.work, self.state = code, work, state_of(code, work, has_nans)
        length = max(instructions_of(work.body), 1)
        unroll = min(max(UNROLLED_INSTRUCTIONS // UNROLL // length, 1), UNROLL)
        self.walk = Walk(code, [*(array.itemsize for array in work.arrays), 1], unroll)
        total = np.dtype(work.total)
        self.vector = max(processor.vectors.nbytes // max(total.itemsize, 2), 1)
        buffers = [*map(code.operand, range(count := len(work.arrays) - 1)), code.result]
        self.bases = [at + array.start * array.itemsize for at, array in zip(buffers, work.arrays)]
        self.bases.append(code.integer(0))
        has_keys = work.targets is not None or work.schedule.has_nan_flag
        self.keys = code.operand(count) if has_keys else code.integer(0)
        self._to_old = code.operand(count + 1) - code.result if work.schedule.copies_old else 0
        axes = [*work.block, *work.columns]
        axes = [Axis(size, [*strides, extent(axes[at + 1 :])]) for at, (size, strides) in enumerate(axes)]
        single = [Axis(1, [1] * len(self.walk.itemsizes))]
        self._whole, self._columns = axes or single, axes[len(work.block) :] or single
        origin = [code.integer(0)] * len(self.bases)
        # How far each result of the body lies from the first, in the result and in the row.
        self.shifts = [
            [x.constant for x in self.walk.moved(origin, axes[: len(work.block)], place)[-2:]]
            for place in work.places or [0]
        ]
        # Where a row's sum runs along memory, vectors run along it too.
        last, factors = work.depth[-1:], len(work.factors)
        is_dot = last and 1 in last[0].strides[:factors] and not any(last[0].strides[len(work.arrays) - 1 :])
        is_dot = is_dot and all(
            x.masks_lanes or not step for x, step in zip(work.indices, last[0].strides[factors:])
        )
        is_dot = (
            is_dot
            and not work.schedule.tile
            and total.kind in "fc"
            and last[0].size >= min(work.width, self.vector)
            and (
                work.width < FEWEST_LANES
                or work.scattered_along(last[0]) <= work.scattered_along(work.columns[-1])
            )
        )
        self._dot, self._depth = (last, work.depth[:-1]) if is_dot else ([], work.depth)
        self.terms = Terms(code, work, self.walk, [*work.columns, *self._dot], has_nans)
        self._column_vector = 1 if is_dot else self.vector
        vectors = extent(self._columns[:-1]) * ceil_div(self._columns[-1].size, self._column_vector)
        widening = ceil_div(work.row_bytes, work.row_size * total.itemsize)
        is_short = vectors * length <= UNROLLED_INSTRUCTIONS or vectors == 1 or bool(work.schedule.tile)
        has_slots = not work.block or bool(work.places and work.columns and not is_dot)
        fits = vectors * widening * extent(work.block) <= processor.vectors.registers
        self.in_registers = fits and is_short and has_slots and not rolled
        unrolled = extent(self._depth) * vectors
        self._unrolls_depth = unrolled <= UNROLLED_VECTORS and unrolled * length <= UNROLLED_INSTRUCTIONS

    def _over(
        self,
        axes: Sequence[Axis],
        addresses: Sequence[Int],
        body: Callable[[Addresses, int], None],
        vector: int,
    ) -> None:
        def along(starts: Sequence[Int]) -> None:
            self.walk.along(starts, axes[-1], vector, body, self.in_registers)

        self.walk.each(addresses, axes[:-1], along, self.in_registers)

    def _over_columns(self, addresses: Sequence[Int], body: Callable[[Addresses, int], None]) -> None:
        """All of a row."""
        self._over(self._whole, addresses, body, self._column_vector if self.in_registers else self.vector)

    def _parts_in_memory(self, row: Int, column: Int) -> Iterator[tuple[list[Int], str]]:
        starts = itertools.accumulate(
            (self.work.row_size * part.itemsize for part in self.work.parts), initial=0
        )
        return (([row + start + column * x.itemsize], x.name) for start, x in zip(starts, self.work.parts))

    def _held(self, row: Row, places: Addresses, width: int) -> list[Value]:
        if isinstance(row, Registers):
            return row.values[row.slots[places[-1][0].constant]]
        parts = self._parts_in_memory(row, places[-1][0])
        return [lanes.load(*part, width) for lanes, part in zip(self.state.lanes, parts)]

    def _hold(self, row: Row, places: Addresses, state: list[Value]) -> None:
        if isinstance(row, Registers):
            row.values[row.slots[places[-1][0].constant]] = state
            return
        for lanes, value, part in zip(self.state.lanes, state, self._parts_in_memory(row, places[-1][0])):
            lanes.store(value, *part)

    def _join(self, row: Row, places: Addresses, width: int, state: list[Value]) -> None:
        self._hold(row, places, self.state.joined(self._held(row, places, width), state))

    @contextlib.contextmanager
    def new_row(self, memory: Int) -> Iterator[Row]:
        """An empty row, which lies at `memory` unless it fits in registers."""
        if not self.in_registers:
            self.clear(memory)
            yield memory
            return
        with self.code.variables([]) as values:
            row = Registers(values, {})

            def add_slot(places: Addresses, width: int) -> None:
                row.slots[places[-1][0].constant] = slice(len(values), len(values) + len(self.work.parts))
                values.extend(self.state.start(width))

            self._over_columns(self.bases, add_slot)
            yield row

    def clear(self, row: Row) -> None:
        self._over_columns(self.bases, lambda places, width: self._hold(row, places, self.state.start(width)))

    def spill(self, row: Row, memory: Int) -> None:
        """See that a row from `new_row(memory)` lies there."""
        if isinstance(row, Registers):
            self._over_columns(
                self.bases, lambda at, width: self._hold(memory, at, self._held(row, at, width))
            )

    def merge(self, row: Row, later: Row) -> None:
        self._over_columns(
            self.bases, lambda at, width: self._join(row, at, width, self._held(later, at, width))
        )

    def _if_all(self, checks: Sequence[Value]) -> contextlib.AbstractContextManager[None]:
        return (
            self.code.when(functools.reduce(self.code.builder.and_, checks), likely=True)
            if checks
            else contextlib.nullcontext()
        )

    def _each_term(
        self, addresses: Sequence[Int], number: Int, use: Callable[[Addresses, int, list[Value]], None]
    ) -> None:
        """Hand over the state of each vector of a live term."""
        shared = self.terms.shared(addresses)

        def make(places: Addresses, width: int) -> None:
            values: Iterable[Value]
            if self._dot:
                values = self.terms.dots([pieces[0] for pieces in places], self._dot[0], self.vector, shared)
            else:
                values = self.terms.values(places, width, shared)
            for shift, value in zip(self.shifts, values):
                moved = ([piece + step for piece in pieces] for pieces, step in zip(places[-2:], shift))
                use([*places[:-2], *moved], width, self.state.term(value, number))

        self._over(self._columns, addresses, make, self._column_vector)

    def add(self, row: Row, number: Int) -> None:
        """Combine the row of this number into a row in the making."""

        def add_term(addresses: Sequence[Int]) -> None:
            addresses, checks = self.terms.followed(addresses)
            with self._if_all(checks):
                self._each_term(addresses, number, functools.partial(self._join, row))

        addresses = self.walk.moved(self.bases, self.work.rows, number)
        self.walk.each(addresses, self._depth, add_term, self._unrolls_depth)

    def ready(
        self, spare: Int, first: Int, stop: Int, number_of: Callable[[Int], Int] = lambda at: at
    ) -> Adder:
        """What adds the row `number_of(position)` to another, for the positions from `first` up to `stop`."""

        def add(row: Row, position: Int) -> None:
            with self.fetching(position, number_of):
                self.add(row, number_of(position))

        return add

    def fetching(self, position: Int, number_of: Callable[[Int], Int] = lambda at: at) -> Any:
        """A context in which the reads of one row fetch those of the next."""
        if not self.work.reads:
            return contextlib.nullcontext()
        positions = position, (position + 1).at_most(extent(self.work.rows) - 1)
        return self.terms.fetching(
            *(self.walk.moved(self.bases, self.work.rows, number_of(x)) for x in positions)
        )

    def spare_bytes(self, rows: int) -> int:
        """The memory at `spare` that `ready` needs for so many rows."""
        return 0

    @property
    def has_one_term(self) -> bool:
        is_filled = len(self.work.places or [0]) == extent(self.work.block)
        return is_filled and not (self._depth or self.work.schedule.across_rows)

    def _old(self, places: Addresses, width: int) -> list[Value]:
        pieces = [piece + self._to_old for piece in places[-2]]
        return [self.state.lanes[0].load(pieces, self.work.result.dtype, width)]

    def _copy_old(self, places: Addresses, width: int) -> None:
        """As integers, since even a conversion may change the bits of a float."""
        size = self.work.result.itemsize
        bits = np.dtype(f"uint{8 * size}" if size <= 8 else "complex128")
        lanes, old = lanes_of(self.code, bits), [piece + self._to_old for piece in places[-2]]
        lanes.store(lanes.load(old, bits.name, width), places[-2], bits.name)

    def _is_identity(self, state: list[Value], width: int) -> Value:
        builder, lanes = self.code.builder, state[0].type.count
        bits = ir.VectorType(ir.IntType(8 * self.work.parts[0].itemsize * width // lanes), lanes)
        pair = (builder.bitcast(vector, bits) for vector in (state[0], self.state.start(width)[0]))
        same = builder.bitcast(builder.icmp_unsigned("==", *pair), ir.IntType(lanes))
        return builder.icmp_signed("==", same, same.type(-1))

    def write(self, row: Row, axes: Sequence[Axis] | None, position: Int) -> None:
        """Put a finished row at a position of some axes of the result."""

        def put(places: Addresses, width: int, state: list[Value]) -> None:
            if self.work.reads_old:
                state = self.state.joined(self._old(places, width), state)
            self.state.put(state, places[-2])

        def store(places: Addresses, width: int) -> None:
            state = self._held(row, places, width)
            if not (self.work.schedule.copies and self.work.reads_old):
                put(places, width, state)
                return
            # The copies also write the targets that got no row, whose old values must skip the arithmetic.
            with self.code.builder.if_else(self._is_identity(state, width)) as (empty, filled):
                with empty:
                    self._copy_old(places, width)
                with filled:
                    put(places, width, state)

        self._over_columns(self.walk.moved(self.bases, axes or (), position), store)

    def write_old(self, target: Int) -> None:
        self._over_columns(self.walk.moved(self.bases, self.work.targets or (), target), self._copy_old)

    def _nearest(self, number: Int) -> list[Int]:
        """The addresses of a gather's row, with each index clamped."""
        work, (x,) = self.work, self.work.factors
        addresses = self.walk.moved(self.bases, work.rows, number)
        for array, address, step in zip(work.indices, addresses[1:], x.steps):
            index = load_index(self.code, address, array.itemsize, array.classes * array.wraps)
            addresses[0] += index.at_least(0).at_most(array.classes - 1) * (step * x.itemsize)
        return addresses

    def write_term(self, number: Int) -> None:
        """Put a row that `has_one_term` straight in its own place."""
        addresses, checks = self.terms.followed(self.walk.moved(self.bases, self.work.rows, number))

        def put(places: Addresses, width: int, state: list[Value]) -> None:
            self.state.put(state, places[-2])

        if self.work.clamps or not checks:
            self._each_term(self._nearest(number) if self.work.clamps else addresses, number, put)
            return
        is_live = functools.reduce(self.code.builder.and_, checks)
        with self.code.builder.if_else(is_live, likely=True) as (live, padding):
            with live:
                self._each_term(addresses, number, put)
            with padding:
                self._over_columns(addresses, lambda at, width: put(at, width, self.state.start(width)))

    def prefetch_indices(self, number: Int) -> None:
        for address in self.walk.moved(self.bases, self.work.rows, number)[len(self.work.factors) : -2]:
            self.code.prefetch(address)

    def prefetch(self, number: Int, everything: bool) -> None:
        """What the row of this number reads first: through indices, or in every factor."""
        addresses = self.walk.moved(self.bases, self.work.rows, number)
        self.terms.prefetch(addresses, everything)
