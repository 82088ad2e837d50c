"""How a contraction is cut up: into tasks, into blocks that fit the caches, and into tiles of registers.

A block is a box, with an extent along every axis. Within it, each group of axes is flattened into one list,
so that short axes fill a tile together. Vectors run along some axes of one group, the lanes.

All blocks have one shape, as have all tiles and all vectors: the last of a row moves back until it fits, and
overlaps the one before. The result then gets the same value twice, and a sum skips what it has already seen.
"""

import dataclasses
import math
from functools import cached_property

from jaxops._backends.common.contraction_layout import LHS, OUT, RHS
from jaxops._backends.llvm.cpus import Vectors
from jaxops._backends.llvm.dense.work import DenseWork
from jaxops._core.arrays import ceil_div

# A thread keeps its packed blocks of an operand for its next task, if they take no more than this.
KEPT_BYTES = 2**21


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Lanes are never columns: where they would be, `work` has its operands `swapped`."""

    work: DenseWork
    swapped: bool
    vectors: Vectors
    lanes: tuple[int, ...]  # axes, innermost first; a block holds the whole of all but the last
    width: int
    extents: tuple[int, ...]

    @cached_property
    def lane_group(self) -> str:
        return self.work.axes[self.lanes[0]].group if self.lanes else "M"

    @cached_property
    def lane_length(self) -> int:
        return math.prod([self.extents[at] for at in self.lanes])

    @cached_property
    def counts(self) -> list[int]:
        """The blocks along each axis."""
        return [-(-axis.size // extent) for axis, extent in zip(self.work.axes, self.extents)]

    @cached_property
    def lengths(self) -> dict[str, int]:
        """The length of each group's list, which for the lanes' group is a list of vectors."""
        lengths = {
            name: math.prod([self.extents[at] for at in group]) for name, group in self.work.groups.items()
        }
        lengths[self.lane_group] //= self.lane_length
        lengths[self.lane_group] *= ceil_div(self.lane_length, self.width)
        return lengths

    @cached_property
    def steps(self) -> int:
        """The blocks along the sum."""
        return math.prod([self.counts[at] for at in self.work.groups["K"]])

    @cached_property
    def result_blocks(self) -> int:
        return math.prod(self.counts) // self.steps

    @cached_property
    def task_axes(self) -> list[int]:
        """The result's axes, fastest first. The largest tensor is read once, in the order of its memory."""
        return [at for at in self.work.outer_order if self.counts[at] > 1]

    def repeats(self, operand: int) -> int:
        """How many tasks in a row read the same part of `operand`."""
        count = 1
        for at in self.task_axes:
            if self.work.axes[at].strides[operand]:
                break
            count *= self.counts[at]
        return count

    def is_vector(self, tensor: int) -> bool:
        return tensor == LHS or self.lane_group != ("M" if tensor == RHS else "K")

    def packed_bytes(self, operand: int) -> int:
        lengths = self.lengths
        numbers = lengths["B"] * lengths["MN"[operand]] * lengths["K"]
        return numbers * (self.width if self.is_vector(operand) else 1) * self.work.arithmetic.itemsize

    @property
    def masks_lanes(self) -> bool:
        """Whether vectors along the sum overlap, so that some of their lanes must be left out."""
        return self.lane_group == "K" and (
            self.lane_length % self.width > 0 or self.is_ragged(self.lanes[-1])
        )

    def is_ragged(self, at: int) -> bool:
        return self.work.axes[at].size % self.extents[at] > 0


@dataclasses.dataclass(frozen=True)
class Tiles:
    blocks: Blocks
    tile: tuple[int, int]  # rows and columns
    order: str  # of the loops over the tiles of B, M and N, outermost first
    packed: tuple[bool, bool]  # whether each operand's block is first copied into the order of its use
    splits: int  # the tasks that share a sum; it depends on the shapes alone, and so do the result's bits
    prefetched: tuple[int, ...]  # the tensors whose next block is fetched during the arithmetic
    cycles: float = dataclasses.field(default=0, compare=False)  # as estimated, on one core

    @property
    def steps_per_task(self) -> int:
        return ceil_div(self.blocks.steps, self.splits)

    @property
    def tasks(self) -> int:
        return self.blocks.result_blocks * self.splits

    @cached_property
    def tile_counts(self) -> dict[str, int]:
        lengths, (rows, columns) = self.blocks.lengths, self.tile
        return {"B": lengths["B"], "M": ceil_div(lengths["M"], rows), "N": ceil_div(lengths["N"], columns)}

    def keeps(self, operand: int) -> bool:
        """Whether a thread packs `operand` only when its task needs another part than its last one did."""
        fits = self.steps_per_task * self.blocks.packed_bytes(operand) <= KEPT_BYTES
        return self.packed[operand] and fits and self.blocks.repeats(operand) > 1

    def __str__(self) -> str:
        blocks = self.blocks
        along = {"M": "rhs" if blocks.swapped else "lhs", "B": "the batch", "K": "the sum"}[blocks.lane_group]
        names = ("rhs", "lhs", "result") if blocks.swapped else ("lhs", "rhs", "result")
        sizes = (blocks.work.axes[at].size for at in blocks.lanes)
        parts = [
            f"{blocks.width} lanes along {along} ({'x'.join(map(str, sizes)) or 1})",
            f"tile {self.tile[0]}x{self.tile[1]} {self.order}",
            f"block {'x'.join(map(str, blocks.extents)) or 1}",
            *(f"packs {names[operand]}" for operand in (LHS, RHS) if self.packed[operand]),
            *(f"prefetches {names[tensor]}" for tensor in (LHS, RHS, OUT) if tensor in self.prefetched),
            f"{self.tasks} tasks" + f" in {self.splits} splits" * (self.splits > 1),
        ]
        return ", ".join(parts)
