"""How a written-out nest is cut into programs, each of one warp."""

from typing import NamedTuple

from jaxops._backends.triton.rows.launches import STORES
from jaxops._backends.triton.rows.tiling import fitted
from jaxops._backends.triton.sparse.tiling import shared_terms
from jaxops._backends.triton.straight.layout import StraightLayout
from jaxops._core.arrays import ceil_div
from jaxops._core.devices import Gpu

WARP = 32
# Of a thread's 255. The rest hold addresses, and the loads that the assembler moves forward.
REGISTERS = 160
# With atomics, short chunks spread the work. Without them each chunk leaves a row to be stored.
CHUNKS_PER_CORE = {True: 64, False: 16}
SHORTEST_CHUNK, LONGEST_CHUNK = 8, 256


class StraightTiles(NamedTuple):
    """The lanes are `streams` by `columns` by `terms`. A stream walks a chunk of `steps` rows."""

    method: str
    streams: int
    columns: int
    terms: int
    steps: int

    def programs(self, length: int, width: int) -> int:
        return ceil_div(length, self.streams * self.steps) * ceil_div(width, self.columns)

    def __str__(self) -> str:
        terms = f", {self.terms} terms at a time" * (self.terms > 1)
        steps = f", {self.steps} steps" * (self.steps > 1)
        return f"straight-line code, {self.method}, {self.streams} rows by {self.columns}{terms}{steps}"


def tilings_of(layout: StraightLayout, method: str, has_atomics: bool, gpu: Gpu) -> list[StraightTiles]:
    """Most channels to a thread first: they share its addresses and scalars, and make its loads wide."""
    axes, registers, tilings = layout.axes, layout.registers, []
    length, width = axes.size(axes.row), axes.size(axes.column)
    for lanes in (WARP * each for each in (4, 2, 1) if each == 1 or each * registers <= REGISTERS):
        terms = fitted(shared_terms(layout.rest), lanes)
        columns = fitted(width, lanes // terms)
        streams = fitted(length, lanes // terms // columns)
        tiles = StraightTiles(method, streams, columns, terms, 1)
        if method != STORES:
            wanted = ceil_div(tiles.programs(length, width), gpu.cores * CHUNKS_PER_CORE[has_atomics])
            tiles = tiles._replace(steps=fitted(wanted, LONGEST_CHUNK, SHORTEST_CHUNK))
        tilings.append(tiles)
    return list(dict.fromkeys(tilings))
