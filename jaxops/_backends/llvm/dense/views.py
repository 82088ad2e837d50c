"""Where each number of a block lies, as tables of byte offsets from the block's start.

A table has a row for each item of a list, and a column for each contiguous piece of the item's vector.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from jaxops._backends.common.contraction_layout import LHS, OUT, RHS
from jaxops._backends.llvm.cpus import LINE_BYTES, in_lines
from jaxops._backends.llvm.dense.tiles import Blocks, Tiles
from jaxops._core.arrays import ceil_div

# A digit is an axis, or this for the lanes' axes together, which then count vectors.
LANES = -1


def runs_of(length: int, run: int) -> np.ndarray:
    """The positions in each run of a list, where the last run moves back to fit."""
    return np.minimum(np.arange(0, length, run), length - run)[:, None] + np.arange(run)


def flattened(tables: Sequence[np.ndarray]) -> np.ndarray:
    """The table of all combinations of the rows of `tables`, outermost first."""
    total = np.zeros((1, 1), np.int64)
    for table in tables:
        total = (total[:, None] + table).reshape(len(total) * len(table), -1)
    return total


def in_pieces(offsets: np.ndarray, itemsize: int) -> np.ndarray:
    """From the offset of each lane to that of each piece, for the longest pieces that are all contiguous."""
    breaks = np.flatnonzero((np.diff(offsets) != itemsize).any(axis=0)) + 1
    return offsets[:, :: math.gcd(offsets.shape[1], *breaks.tolist())]


def digits_of(blocks: Blocks, group: str) -> list[int]:
    """The digits of a group's list, outermost first."""
    axes = [at for at in blocks.work.list_order[group] if blocks.extents[at] > 1 and at not in blocks.lanes]
    return axes[::-1] + [LANES] * (group == blocks.lane_group)


def axis_offsets(blocks: Blocks, tensor: int, at: int) -> np.ndarray:
    stride = blocks.work.axes[at].strides[tensor] * blocks.work.itemsizes[tensor]
    return np.arange(blocks.extents[at], dtype=np.int64)[:, None] * stride


def vector_offsets(blocks: Blocks, tensor: int, axes: Sequence[int], width: int) -> np.ndarray:
    """The pieces of the vectors that run along `axes`, which are given outermost first."""
    offsets = flattened([axis_offsets(blocks, tensor, at) for at in axes])[:, 0]
    return in_pieces(offsets[runs_of(len(offsets), width)], blocks.work.itemsizes[tensor])


def line_offsets(blocks: Blocks, tensor: int) -> np.ndarray:
    """An offset in each cache line that a block may touch, in the order of memory."""
    work = blocks.work
    run = 1
    outer: list[np.ndarray] = []
    for at, stride in work.axes_of[tensor]:
        if stride == run and not outer:
            run *= blocks.extents[at]
        elif blocks.extents[at] > 1:
            outer.append(axis_offsets(blocks, tensor, at))
    nbytes = run * work.itemsizes[tensor]
    within = np.arange(0, nbytes, LINE_BYTES)
    if nbytes % LINE_BYTES or any(table[1, 0] % LINE_BYTES for table in outer):
        within = np.append(within, nbytes - 1)
    return flattened([*reversed(outer), within[:, None]])


@dataclasses.dataclass(frozen=True)
class View:
    """A block of one tensor, where it lies or packed."""

    tiles: Tiles
    dtype: np.dtype
    offsets: dict[int, np.ndarray]  # of each digit that it varies with
    panels: np.ndarray | None = None  # of each tile's columns, in place of their digits
    nbytes: int = 0  # if packed

    @functools.cached_property
    def pieces(self) -> int:
        return self.offsets[LANES].shape[1] if LANES in self.offsets else 1

    def table(self, digits: Sequence[int]) -> np.ndarray:
        blocks = self.tiles.blocks
        vectors = ceil_div(blocks.lane_length, blocks.width)
        absent = (np.zeros((vectors if at == LANES else blocks.extents[at], 1), np.int64) for at in digits)
        table = flattened([self.offsets.get(at, zeros) for at, zeros in zip(digits, absent)])
        return np.broadcast_to(table, (len(table), self.pieces))

    def tile_table(self, group: str) -> np.ndarray:
        """A row for each tile along `group`, with the pieces of each of its items in turn."""
        if group == "N" and self.panels is not None:
            return self.panels
        table = self.table(digits_of(self.tiles.blocks, group))
        runs = runs_of(len(table), dict(zip("BMN", (1, *self.tiles.tile)))[group])
        return table[runs].reshape(len(runs), -1)


def view_in_place(tiles: Tiles, tensor: int) -> View:
    blocks = tiles.blocks
    others = (
        at for at, _ in blocks.work.axes_of[tensor] if at not in blocks.lanes and blocks.extents[at] > 1
    )
    offsets = {at: axis_offsets(blocks, tensor, at) for at in others}
    if blocks.is_vector(min(tensor, OUT)):
        offsets[LANES] = vector_offsets(blocks, tensor, blocks.lanes[::-1], blocks.width)
    return View(tiles, blocks.work.dtype(tensor), offsets)


def packed_view(tiles: Tiles, operand: int) -> View:
    """The sum is innermost, so that each row of a tile, or each tile's columns, is one stream."""
    blocks, dtype = tiles.blocks, tiles.blocks.work.arithmetic
    in_panels = not blocks.is_vector(operand)
    stride = (tiles.tile[RHS] if in_panels else blocks.width) * dtype.itemsize
    offsets, panels = {}, None
    for group in ("K", "M" if operand == LHS else "N", "B"):
        if in_panels and group == "N":
            starts = np.arange(tiles.tile_counts["N"], dtype=np.int64)[:, None] * stride
            panels, stride = starts + np.arange(tiles.tile[RHS]) * dtype.itemsize, stride * len(starts)
            continue
        for at in reversed(digits_of(blocks, group)):
            count = ceil_div(blocks.lane_length, blocks.width) if at == LANES else blocks.extents[at]
            offsets[at] = np.arange(count, dtype=np.int64)[:, None] * stride
            stride *= count
            if stride % (8 * LINE_BYTES) == 0 and (group != "K" or at == digits_of(blocks, "K")[0]):
                stride += LINE_BYTES  # or the streams would compete for a few of the cache's sets
    return View(tiles, dtype, offsets, panels, in_lines(stride))
