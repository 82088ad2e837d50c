"""Make narrow rows several at a time, one in each lane, and hold them until a sink takes them."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from jaxops._backends.llvm.code import I32, WORD, Int, Value
from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.program import StageCode
from jaxops._backends.llvm.rows.lanes import read
from jaxops._backends.llvm.rows.numbers import Numbers
from jaxops._backends.llvm.rows.source import Adder, Source
from jaxops._backends.llvm.rows.walk import Addresses
from jaxops._backends.llvm.rows.work import RowWork
from jaxops._ir.axes import extent


def _pieces(addresses: Sequence[Int], itemsize: int) -> list[Int]:
    """One, if the lanes lie side by side."""
    adjoin = all(x.distance_from(addresses[0]) == lane * itemsize for lane, x in enumerate(addresses))
    return list(addresses[:1] if adjoin else addresses)


class NarrowSource(Source):
    def _followed(self, lanes: Addresses) -> tuple[Addresses, Numbers | None]:
        """`lanes` has each array's address in each lane. Padding reads the first row, and is then masked."""
        code, work, lanes, live = self.code, self.work, list(lanes), None
        for at, array in enumerate(work.indices):
            dtype, pieces = np.dtype(array.dtype), _pieces(lanes[len(work.factors) + at], array.itemsize)
            index = read(code, pieces, array.dtype, dtype, self.vector)
            index = (index < 0).select(index + array.classes, index) if array.wraps else index
            inside = index.view("uint") < array.classes
            live, safe = inside if live is None else live & inside, inside.select(index, 0).value
            chosen = (code.builder.extract_element(safe, I32(lane)) for lane in range(self.vector))
            words = [Int(code, x if x.type == WORD else code.builder.zext(x, WORD)) for x in chosen]
            for number, factor in enumerate(work.factors):
                step = factor.steps[at] * factor.itemsize
                lanes[number] = [address + word * step for address, word in zip(lanes[number], words)]
        return lanes, live

    def _make(self, numbers: Sequence[Int], memory: Int) -> None:
        """Put the rows of these numbers one after another."""
        code, work, (held,) = self.code, self.work, self.state.lanes
        starts = list(zip(*(self.walk.moved(self.bases, work.rows, number) for number in numbers)))
        origin, empty = [code.integer(0)] * len(self.bases), self.state.start(self.vector)[0]
        columns = [self.walk.moved(origin, work.columns, column) for column in range(work.width)]

        def add_terms(totals: list[Value], offsets: Sequence[Int]) -> None:
            lanes, live = self._followed([[x + offset for x in own] for own, offset in zip(starts, offsets)])
            for column, shifts in enumerate(columns):
                moved = ([x + shift for x in own] for own, shift in zip(lanes, shifts))
                places = list(map(_pieces, moved, self.walk.itemsizes))
                for (_, first), value in zip(self.shifts, self.terms.values(places, self.vector, {})):
                    term = held.numbers(held.widened(value))
                    term = term if live is None else live.select(term, held.numbers(empty))
                    total = totals[first + column]
                    totals[first + column] = (
                        held.combined(work.reduction, total, term.value) if work.depth else term.value
                    )

        with code.variables([empty] * work.row_size) as totals:
            self.walk.each(origin, work.depth, functools.partial(add_terms, totals))
        (part,) = work.parts
        for element, total in enumerate(totals):
            rows = [memory + lane * work.row_bytes + element * part.itemsize for lane in range(self.vector)]
            held.store(total, _pieces(rows, part.itemsize), part.name)

    def ready(
        self, spare: Int, first: Int, stop: Int, number_of: Callable[[Int], Int] = lambda at: at
    ) -> Adder:
        code, vector, row_bytes = self.code, self.vector, self.work.row_bytes

        def memory(position: Int) -> Int:
            return spare + (position - first + vector) * row_bytes

        with code.counting(0, (stop - first + (vector - 1)).at_least(0) // vector) as step:
            # The last vector moves back, so that every lane has a row.
            start = (first + step * vector).at_most(extent(self.work.rows) - vector)
            self._make([number_of(start + lane) for lane in range(vector)], memory(start))
        return lambda row, position: self.merge(row, memory(position))

    def spare_bytes(self, rows: int) -> int:
        return (rows + 2 * self.vector) * self.work.row_bytes

    def prefetch_indices(self, number: Int) -> None:
        """The lanes' loads do not wait for each other, so the CPU runs ahead by itself."""

    def prefetch(self, number: Int, everything: bool) -> None:
        """As `prefetch_indices`."""


def source_of(code: StageCode, work: RowWork, processor: Processor) -> Source:
    return (NarrowSource if work.schedule.across_rows else Source)(code, work, processor)
