"""A tile of a contraction: its shape, the memory that it touches and the resources that it needs.

Each group of axes (batch, rows, columns, sum) is cut into strands. A strand is a few axes counted
through as one, with a tile size of its own. Every tensor's stride-1 axis leads a strand, so one tile
is contiguous in all three tensors at once, while the axes that follow it fill what would be padding.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

from jaxops._backends.common.contraction_layout import (
    GROUPS,
    LHS,
    RHS,
    TENSORS,
    ContractionAxis,
    ContractionLayout,
)
from jaxops._core.arrays import ceil_div
from jaxops._core.devices import SECTOR_BYTES, Gpu

VECTOR_BYTES = 16


class Strand(NamedTuple):
    group: str
    axes: tuple[ContractionAxis, ...]  # fastest first
    extent: int
    tile: int = 1

    @property
    def count(self) -> int:  # type: ignore[override]
        return ceil_div(self.extent, self.tile)


class Contiguity(NamedTuple):
    """The contiguous pieces of one tensor in a tile: their mean length and common alignment, in bytes."""

    length: float
    alignment: int

    def overfetch(self, unit: int) -> float:
        """Bytes moved for each byte wanted, where memory moves in `unit`s."""
        aligned = math.gcd(self.alignment, unit)
        return (max(self.length, aligned) + unit - aligned) / self.length


def _pieces(
    axes: list[ContractionAxis], strands: tuple[Strand, ...], tensor: int, itemsize: int
) -> Contiguity:
    places = {axis: (strand, place) for strand in strands for place, axis in enumerate(strand.axes)}
    for position, axis in enumerate(axes):
        (_, chain, extent, tile), place = places[axis]
        step = axis.strides[tensor] * itemsize
        if tile >= extent:
            continue
        if any(inner not in axes[:position] for inner in chain[:place]):
            return Contiguity(step, step)
        inner = math.prod(faster.size for faster in chain[:place])
        period = inner * axis.size
        carries_on = chain[place + 1 : place + 2] == tuple(axes[position + 1 : position + 2]) != ()
        if tile % period == 0 or (tile > period and carries_on):
            continue
        # A piece ends with the tile or with the axis.
        cuts = (
            ceil_div(period, tile) / period
            if period == extent
            else 1 / tile + 1 / period - 1 / math.lcm(tile, period)
        )
        alignment = math.gcd(step * axis.size, tile * chain[0].strides[tensor] * itemsize)
        return Contiguity(step * max(1 / cuts / inner, 1), alignment)
    return Contiguity(max(math.prod(axis.size for axis in axes) * itemsize, SECTOR_BYTES), SECTOR_BYTES)


@dataclasses.dataclass(frozen=True)
class ContractionTiles:
    layout: ContractionLayout
    gpu: Gpu
    strands: tuple[Strand, ...]  # within a group, slowest first
    swapped: bool  # whether `layout` has lhs and rhs exchanged

    @functools.cached_property
    def shape(self) -> dict[str, int]:
        shape = dict.fromkeys(GROUPS, 1)
        for strand in self.strands:
            shape[strand.group] *= strand.tile
        return shape

    @functools.cached_property
    def pieces(self) -> list[Contiguity]:
        return [_pieces(self.layout.axes_of[t], self.strands, t, self.layout.itemsizes[t]) for t in TENSORS]

    @functools.cached_property
    def elements(self) -> list[int]:
        return [math.prod(self.shape[group] for group in GROUPS if t in GROUPS[group]) for t in TENSORS]

    def vector_length(self, tensor: int) -> int:
        """How many elements one instruction of one thread moves."""
        if tensor == RHS and self.layout.lies_across_the_sum(RHS):
            return 1  # it is transposed as it is copied; vectors would only add bank conflicts
        for strand in self.strands:
            if strand.axes[0].strides[tensor] == 1:
                return math.gcd(
                    strand.tile, strand.axes[0].size, VECTOR_BYTES // self.layout.itemsizes[tensor]
                )
        return 1

    @functools.cached_property
    def steps(self) -> int:
        return math.prod(strand.count for strand in self.strands if strand.group == "K")

    @functools.cached_property
    def result_tiles(self) -> int:
        return math.prod(strand.count for strand in self.strands if strand.group != "K")

    @functools.cached_property
    def accumulator_words(self) -> int:
        """Registers that hold the sum. Multiply-add keeps a partial sum for each lane of K."""
        lanes = self.elements[-1] * (1 if self.layout.is_matrix_work else self.shape["K"])
        return lanes * max(self.layout.arithmetic.dtype.itemsize // 4, 1)

    @property
    def warps(self) -> int:
        plain = self.layout.is_matrix_work and self.layout.arithmetic.on_tensor_cores and self.shape["B"] == 1
        return 4 if self.accumulator_words <= (8192 if plain else 2048) else 8

    @functools.cached_property
    def step_bytes(self) -> int:
        widths = (max(self.layout.itemsizes[t], self.layout.arithmetic.dtype.itemsize) for t in (LHS, RHS))
        return sum(count * width for count, width in zip(self.elements, widths))

    def _shared_memory(self, stages: int) -> int:
        # Beside the pipeline, operands are staged again to be reordered, and twice more to be split.
        copies = stages + (3 if self.layout.arithmetic.mode == "tf32x3" else 1)
        return max(copies * self.step_bytes, 4 * self.accumulator_words)

    @functools.cached_property
    def stages(self) -> int:
        deepest = min(self.steps, 4) if self.layout.is_matrix_work else 1
        fitting = (n for n in range(deepest, 2, -1) if self._shared_memory(n) <= self.gpu.shared_memory)
        return next(fitting, min(deepest, 2))

    @property
    def shared_memory(self) -> int:
        """An upper bound on what Triton allocates."""
        return self._shared_memory(self.stages)

    @functools.cached_property
    def registers(self) -> int:
        """An estimate for one thread: the sum, the operands passing through, and their addresses."""
        layout, threads = self.layout, 32 * self.warps
        addresses = [2 * self.elements[t] / self.vector_length(t) for t in TENSORS]
        looping = self.step_bytes / 4 + addresses[LHS] + addresses[RHS]
        if layout.is_matrix_work and not (layout.arithmetic.on_tensor_cores and self.shape["B"] == 1):
            looping *= 4  # each warp holds operand fragments of its own
        elif layout.arithmetic.mode == "tf32x3" or layout.arithmetic.dtype.itemsize == 8:
            looping *= 3
        storing = addresses[-1] * (2 if layout.has_addend else 1) + layout.has_addend * self.accumulator_words
        return 40 + int(self.accumulator_words * self._sum_copies + max(looping, storing)) // threads

    @property
    def _sum_copies(self) -> int:
        """The registers that each word of the sum takes."""
        if not self.layout.is_matrix_work:
            return 2  # the operands are broadcast to its shape
        if self.layout.arithmetic.on_tensor_cores and self.shape["B"] > 1:
            # Triton 3.6 spreads warps over a dot's batch alone, so the spare ones repeat the work.
            return ceil_div(self.warps, self.shape["B"])
        return 1

    @property
    def resident(self) -> int:
        """How many programs share a multiprocessor."""
        by_registers = 65536 // (32 * self.warps * self.registers)
        return max(min(self.gpu.shared_memory // self.shared_memory, by_registers, 64 // self.warps), 1)

    @functools.cached_property
    def splits(self) -> int:
        """Programs that share one tile's sum: enough to fill the GPU, with at least 8 steps each."""
        wanted = min(self.gpu.cores * min(self.resident, 2) // self.result_tiles, self.steps // 8)
        # A result with a 64 by 64 tile for every multiprocessor fills the GPU by itself.
        result_size = math.prod(self.layout.extents[group] for group in "BMN")
        if wanted < 2 or self.result_tiles >= self.gpu.cores or result_size >= 64 * 64 * self.gpu.cores:
            return 1
        return ceil_div(self.steps, ceil_div(self.steps, wanted))

    @property
    def programs(self) -> int:
        return self.result_tiles * self.splits

    def __str__(self) -> str:
        def describe(group: str) -> str:
            strands = [strand for strand in self.strands if strand.group == group]
            cuts = (f"{'.'.join(axis.name for axis in s.axes[::-1])}:{s.tile}" for s in strands)
            return f"{group}({' '.join(cuts)})" if strands else ""

        arithmetic = self.layout.arithmetic
        on_cores = self.layout.is_matrix_work and arithmetic.on_tensor_cores
        unit = f"tensor cores in {arithmetic}" if on_cores else "multiply-add"
        split = f", split-K {self.splits}" if self.splits > 1 else ""
        shape = " ".join(filter(None, map(describe, GROUPS))) or "one element"
        return f"{shape}, {unit}, {self.warps} warps, {self.stages} stages{split}"
