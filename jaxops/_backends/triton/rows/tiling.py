"""How a gather or scatter is cut into programs."""

import math
from typing import NamedTuple

from jaxops._backends.triton.rows.layout import KeyedRows
from jaxops._core.arrays import ceil_div, ceil_power_of_two
from jaxops._core.devices import SECTOR_BYTES, Gpu

WARP_BYTES = 512  # 32 threads with 16 bytes each
SHORTEST_CHUNK = 32
COPY_SHAPES = ((2048, 4), (1024, 4), (4096, 8), (512, 2))  # elements and warps, where rows do not meet


class RowTiles(NamedTuple):
    """A chunk is `steps` tiles of `rows` by `columns`. A program takes `streams` chunks side by side."""

    method: str
    rows: int
    columns: int
    warps: int
    steps: int = 1
    streams: int = 1

    @property
    def chunk(self) -> int:
        return self.rows * self.steps

    def programs(self, entries: int, width: int) -> int:
        return ceil_div(entries, self.chunk * self.streams) * ceil_div(width, self.columns)

    def __str__(self) -> str:
        steps = f", {self.streams} x {self.steps} to a program" if self.steps * self.streams > 1 else ""
        warps = f"{self.warps} warp{'s' * (self.warps > 1)}"
        return f"{self.method}, {self.rows} rows by {self.columns}{steps}, {warps}"


def fitted(size: int, most: int, least: int = 1) -> int:
    return max(min(ceil_power_of_two(size), most), least)


def _columns(layout: KeyedRows, most: int) -> int:
    """Few where it is the rows that lie side by side in memory."""
    along_rows = layout.values.row and layout.values.row[0][2] == 1
    return fitted(layout.width, 4 if along_rows else most)


def copy_tilings(layout: KeyedRows, method: str) -> list[RowTiles]:
    """For kernels in which rows do not meet."""
    tilings = []
    for elements, warps in COPY_SHAPES:
        columns = _columns(layout, elements // 2)
        rows = fitted(layout.values.length, elements // columns // (2 if columns < 4 else 1))
        tilings.append(RowTiles(method, rows, columns, warps))
    return list(dict.fromkeys(tilings))


def run_tilings(layout: KeyedRows, method: str, words: int, gpu: Gpu) -> list[RowTiles]:
    """For kernels that combine runs of rows, in `words` registers for each element.

    One warp to a program keeps a scan free of barriers. Threads that a row leaves over take chunks of
    their own, so that each holds whole columns and the scan needs no shuffles either. Only rows of
    under a sector are spread over the warp, since separate chunks would waste most of each access.
    """
    entries, tilings = layout.values.length, []
    columns = _columns(layout, min(WARP_BYTES // layout.itemsize, 256 // words))
    vector = math.gcd(layout.width, WARP_BYTES // 32 // layout.itemsize)
    streams = max(32 * vector // columns, 1) if columns * layout.itemsize >= SECTOR_BYTES else 1
    for elements, programs_per_core in ((1024, 64), (512, 64), (1024, 16), (512, 256)):
        rows = fitted(entries, min(elements // words // columns // streams, 256 // words), 2)
        # Long chunks leave less to combine afterwards; short ones spread the work.
        wanted = entries * ceil_div(layout.width, columns) // (gpu.cores * programs_per_core * streams)
        chunk = fitted(entries, fitted(wanted, 1024, 4 * SHORTEST_CHUNK), SHORTEST_CHUNK)
        tilings.append(RowTiles(method, rows, columns, 1, max(chunk // rows, 1), streams))
    return list(dict.fromkeys(tilings))


def edge_tiles(method: str, entries: int, width: int) -> RowTiles:
    """For the edges that chunks leave. They are few, so latency rules: a program takes one tall tile."""
    rows = fitted(entries, 512 if width <= 4 else 256)
    return RowTiles(method, rows, fitted(width, 2048 // rows), 4)
