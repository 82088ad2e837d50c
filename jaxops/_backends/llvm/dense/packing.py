"""Copy one block of an operand into the order in which its tiles read it, as the dtype of the arithmetic."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from jaxops._backends.common.contraction_layout import RHS
from jaxops._backends.llvm.code import Int
from jaxops._backends.llvm.cpus import transposable
from jaxops._backends.llvm.dense.views import (
    LANES,
    View,
    axis_offsets,
    digits_of,
    flattened,
    runs_of,
    vector_offsets,
)
from jaxops._backends.llvm.vectors import Arithmetic

# Shorter loops are joined with the next one out, through a table.
SHORTEST_LOOP = 12
LONGEST_TABLE = 4096


@contextlib.contextmanager
def _walk(tables: Sequence[np.ndarray], starts: Sequence[Int]) -> Iterator[list[Int]]:
    """Loop over all combinations of the rows of `tables`, innermost first, and add them to `starts`."""
    code, loops = starts[0].code, list(tables[:1])
    for table in tables[1:]:
        if len(loops[-1]) < SHORTEST_LOOP and len(loops[-1]) * len(table) <= LONGEST_TABLE:
            loops[-1] = flattened([table, loops[-1]])
        else:
            loops.append(table)
    with contextlib.ExitStack() as stack:
        for table in reversed(loops):
            row = code.row(table, stack.enter_context(code.loop(0, len(table))))
            starts = [start + offset for start, offset in zip(starts, row)]
        yield list(starts)


def pack(numbers: Arithmetic, view: View, operand: int, source: Int, destination: Int) -> None:
    """Reads in the order of the source's memory. Where that is across the vectors, it transposes."""
    tiles, blocks = view.tiles, view.tiles.blocks
    work, itemsize = blocks.work, blocks.work.itemsizes[operand]
    if view.panels is None:
        lanes, width, written = blocks.lanes[::-1], blocks.width, view.offsets[LANES]
    else:
        lanes, width, written = tuple(digits_of(blocks, "N")), tiles.tile[RHS], view.panels[:, :1]
    read = vector_offsets(blocks, operand, lanes, width)
    pieces = read.shape[1]
    # Each table has the destination in its first column, and then the source of each piece.
    tables = [
        np.hstack([offsets, np.repeat(axis_offsets(blocks, operand, at), pieces, axis=1)])
        for at, offsets in view.offsets.items()
        if at != LANES
    ]
    tables.sort(key=lambda table: table[1, 1])
    piece_bytes = width // pieces * itemsize
    run = np.zeros((1, 1 + pieces), np.int64)
    while pieces > 1 and tables and tables[0][1, 1] == len(run) * piece_bytes and len(run) < SHORTEST_LOOP:
        run = flattened([tables.pop(0), run])
    together = transposable(pieces, width // pieces * numbers.dtype.itemsize, len(run))

    tables.append(np.hstack([written, read]))
    tables.sort(key=lambda table: (table[-1, 1] - table[0, 1]) / max(len(table) - 1, 1))
    across = run[runs_of(len(run), together)].reshape(-1, together * (1 + pieces))
    tables = [across, *(np.tile(table, together) for table in tables)]
    with _walk(tables, [destination, *[source] * pieces] * together) as addresses:
        places = [addresses[at : at + 1 + pieces] for at in range(0, len(addresses), 1 + pieces)]
        vectors = numbers.load_all([place[1:] for place in places], work.dtype(operand), width)
        for vector, place in zip(vectors, places):
            numbers.store(vector, place[:1], numbers.dtype)
