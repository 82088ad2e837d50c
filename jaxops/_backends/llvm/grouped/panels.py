"""Pack the two sides of a product, as the dtype of the arithmetic, and multiply them in register tiles."""

from collections.abc import Sequence

from jaxops._backends.llvm.code import Int, Value
from jaxops._backends.llvm.cpus import transposable
from jaxops._backends.llvm.grouped.frame import UNROLL, Frame, spaced
from jaxops._backends.llvm.grouped.lookahead import Lookahead
from jaxops._core.arrays import ceil_div


class Panels:
    """Rows of `left`, whose numbers are broadcast, and a block of columns, in panels as wide as a tile."""

    def __init__(self, frame: Frame, rows: int, terms: int) -> None:
        """There is room for so many rows of `left`, and for sums of so many terms."""
        self.frame, self.code, self.numbers, self.blocks = frame, frame.code, frame.numbers, frame.blocks
        blocks, itemsize = self.blocks, frame.itemsize
        self.count = ceil_div(blocks.columns.block, blocks.panel)
        self.term_bytes = blocks.panel * itemsize
        self.row_bytes = spaced(ceil_div(blocks.depths.block, blocks.height) * blocks.height * itemsize)
        self._panel_bytes = spaced(terms * self.term_bytes)
        # What lies beyond a tile's edge is multiplied and dropped. Stray subnormals would make that slow.
        self.rows = frame.code.reserve(rows * self.row_bytes + self.count * self._panel_bytes, 0)
        self._panels = self.rows + rows * self.row_bytes

    def panel(self, number: Int) -> Int:
        return self._panels + number * self._panel_bytes

    def count_in(self, column_block: Int) -> Int:
        columns, panel = self.blocks.columns, self.blocks.panel
        if ceil_div(columns.last, panel) == self.count:
            return self.code.integer(self.count)
        return (self.frame.length(columns, column_block) + (panel - 1)) // panel

    def pack_left(self, row: Int, source: Int, length: int, scale: Int | None) -> None:
        frame, lanes = self.frame, self.blocks.lanes
        factor = scale and self.numbers.load([scale] * lanes, frame.work.total, lanes)
        for position, some in frame.along(length):
            vector = frame.load(source, position, some, "left")
            if factor is not None:
                vector = self.numbers.multiply(vector, self.numbers.take(factor, None, range(some)))
            frame.store(vector, self.rows + row * self.row_bytes, position)

    def pack_term(self, term: Int, name: str, source: Int, length: int) -> None:
        """One row of the panels, from one row of a tensor."""
        frame, panel = self.frame, self.blocks.panel
        for number, within, lanes in frame.pieces(length, panel):
            vector = frame.load(source, number * panel + within, lanes, name)
            frame.store(vector, self.panel(number) + term * self.term_bytes, within)

    def pack_transposed(self, source: Int, terms: int, columns: Int) -> None:
        """All the panels, from a matrix in which each column's terms lie side by side."""
        frame, code, lanes, work = self.frame, self.code, self.blocks.lanes, self.frame.work
        together, dtype = transposable(lanes, frame.itemsize, terms), work.dtype("matrix")
        with code.loop(0, (columns + (lanes - 1)) // lanes) as vector:
            starts = [(vector * lanes + lane).at_most(columns - 1) * work.depth for lane in range(lanes)]
            starts = [frame.element("matrix", start, source) for start in starts]
            panel = self.panel(vector // self.blocks.vectors)
            destination = panel + vector % self.blocks.vectors * (lanes * frame.itemsize)

            def move(first: Int, count: int) -> None:
                places = [[start + (first + at) * dtype.itemsize for start in starts] for at in range(count)]
                for at, loaded in enumerate(self.numbers.load_all(places, dtype, lanes)):
                    frame.store(loaded, destination, (first + at) * self.blocks.panel)

            with code.loop(0, terms // together) as step:
                move(step * together, together)
            if rest := terms % together:
                move(code.integer(terms - rest), rest)

    def tile(
        self, left: Int, strides: tuple[int, int], panel: Int, terms: Int, multiple: int, ahead: Lookahead
    ) -> list[list[Value]]:
        """The vectors of each of a tile's rows.

        Args:
            left: the first number to broadcast.
            strides: the bytes from it to that of the tile's next row, and to that of the next term.
            panel: the panel's number.
            terms: how many there are.
            multiple: a known divisor of `terms`.
            ahead: what to fetch meanwhile, in a round for every `UNROLL` terms.
        """
        code, numbers, blocks, start = self.code, self.numbers, self.blocks, self.panel(panel)
        parts, total = numbers.parts, self.frame.work.total
        sums = [numbers.filled(blocks.lanes, 0)] * (blocks.height * blocks.vectors * parts)

        def add(term: Int, sums: Sequence[Value]) -> list[Value]:
            vectors = [
                self.frame.load(start, term * blocks.panel + within, blocks.lanes)
                for within in range(0, blocks.panel, blocks.lanes)
            ]
            earlier, later = iter(sums), []
            for row in range(blocks.height):
                address = left + term * strides[1] + row * strides[0]
                for factor in numbers.broadcast_components(address, total, blocks.lanes):
                    later += [numbers.multiply_add(vector, factor, next(earlier)) for vector in vectors]
            return later

        def add_rounds() -> list[Value]:
            carried = [progress, *sums]
            with code.loop(0, rounds, carried) as number:
                ahead.fetch(carried[0])
                carried[0] += pace
                for at in range(UNROLL):
                    carried[1:] = add(number * UNROLL + at, carried[1:])
            ahead.pause(carried[0])
            return carried[1:]

        def add_rest() -> list[Value]:
            carried = list(sums)
            with code.loop(rounds * UNROLL, terms, carried) as term:
                carried[:] = add(term, carried)
            return carried

        rounds, (progress, pace) = terms // UNROLL, ahead.resume()
        if multiple % UNROLL == 0:
            sums = add_rounds()
        else:
            sums = code.updated_when(rounds.compared(">", 0), sums, add_rounds)
            sums = code.updated_when((terms % UNROLL).compared(">", 0), sums, add_rest)
        each = blocks.vectors * parts
        return [
            [
                numbers.combined(sums[at + vector : at + each : blocks.vectors])
                for vector in range(blocks.vectors)
            ]
            for at in range(0, len(sums), each)
        ]

    def add(self, vectors: Sequence[Value], row: Int, panel: Int) -> None:
        """Add a row of a tile to a row of sums."""
        frame, lanes = self.frame, self.blocks.lanes
        for at, vector in enumerate(vectors):
            position = panel * self.blocks.panel + at * lanes
            frame.store(self.code.builder.fadd(frame.load(row, position, lanes), vector), row, position)
