"""How a contraction is cut for Hopper's copy engine: a tile spans one axis each of M, N and K."""

import dataclasses
import itertools
import math
from typing import NamedTuple

from jaxops._backends.common.contraction_layout import (
    LHS,
    OUT,
    RHS,
    TENSORS,
    ContractionAxis,
    ContractionLayout,
)
from jaxops._core.arrays import ceil_div
from jaxops._core.devices import CACHE_SPEEDUP, MEMORY_LATENCY, Gpu

SWIZZLES = (128, 64, 32)  # bytes of a row of shared memory, as the tensor cores can read it
SWIZZLED_ROWS = 8
WGMMA_ROWS = 64
ACCUMULATOR_ELEMENTS = 128 * 128  # half of a warpgroup's registers
BARRIER_BYTES = 1024  # with the padding that aligns the buffers
MOST_STAGES = 6


class Frame(NamedTuple):
    """The axes that tiles span, in a layout whose result has stride 1 along `n`."""

    layout: ContractionLayout
    swapped: bool
    m: ContractionAxis
    n: ContractionAxis
    k: ContractionAxis

    def spanned(self, tensor: int) -> tuple[ContractionAxis, ContractionAxis]:
        """A tile's two axes as they lie in memory, stride 1 last."""
        first, second = ((self.m, self.k), (self.k, self.n), (self.m, self.n))[tensor]
        return (second, first) if first.strides[tensor] == 1 else (first, second)


def frame_of(layout: ContractionLayout) -> Frame | str:
    """The axes to tile, or why there are none."""
    if min(layout.extents[group] for group in "MNK") == 1:
        return "there is no matrix product in it"
    swapped = layout.axes_of[OUT][0].group == "M"
    layout = layout.swapped() if swapped else layout
    last = [layout.axes_of[tensor][0] for tensor in TENSORS]
    if batch := [axis for axis in last if axis.group == "B"]:
        return f"a tile is one matrix, and the batch label {batch[0].name} has stride 1"
    for axis, itemsize in zip(last, layout.itemsizes):
        if axis.size % (multiple := SWIZZLES[-1] // itemsize):
            return f"{axis.name} has stride 1, so its size must be a multiple of {multiple}, not {axis.size}"
    chosen = []
    for group in "MNK":
        members = [axis for axis in layout.axes if axis.group == group]
        needed = [axis for axis in members if axis in last]
        if len(needed) > 1:
            return f"a tile cannot span both {needed[0].name} and {needed[1].name}, and each has stride 1"
        aligned = [axis for axis in members if axis.size % SWIZZLED_ROWS == 0]
        if not aligned:
            names = " or ".join(axis.name for axis in members)
            return f"the size of {names} must be a multiple of {SWIZZLED_ROWS}"
        chosen.append(max(needed or aligned, key=lambda axis: axis.size))
    return Frame(layout, swapped, *chosen)


@dataclasses.dataclass(frozen=True)
class HopperTiles:
    """Programs stay resident and take tile after tile. Their warpgroups share a tile's rows."""

    frame: Frame
    rows: int
    columns: int
    depth: int
    gpu: Gpu

    @property
    def warpgroups(self) -> int:
        """Those that multiply. One more copies."""
        return min(self.rows // WGMMA_ROWS, 2)

    @property
    def chunk(self) -> int:
        """The columns that leave through shared memory at a time."""
        return min(self.columns, 64)

    def extent(self, axis: ContractionAxis) -> int:
        return {self.frame.m: self.rows, self.frame.n: self.columns, self.frame.k: self.depth}.get(axis, 1)

    def counts(self, group: str) -> dict[ContractionAxis, int]:
        """The number of tiles along each axis of a group."""
        axes = (axis for axis in self.frame.layout.axes if axis.group == group)
        return {axis: ceil_div(axis.size, self.extent(axis)) for axis in axes}

    def count(self, groups: str) -> int:
        return math.prod(count for group in groups for count in self.counts(group).values())

    @property
    def programs(self) -> int:
        return min(self.count("BMN"), self.gpu.cores)

    @property
    def swizzle(self) -> int:
        """Of both factors, since one instruction reads them."""
        axes = (self.frame.spanned(operand)[1] for operand in (LHS, RHS))
        lengths = [self.depth, *(length for axis in axes for length in (axis.size, self.extent(axis)))]
        return swizzle_of(math.gcd(*lengths) * self.frame.layout.itemsizes[LHS])

    def _bytes_of(self, operand: int) -> int:
        return math.prod(map(self.extent, self.frame.spanned(operand))) * self.frame.layout.itemsizes[operand]

    @property
    def stages(self) -> int:
        """As many as fit in shared memory beside the buffers of the epilogue and of transposes."""
        layout = self.frame.layout
        per_element = 2 * layout.itemsizes[OUT] + 4 * layout.has_addend
        taken = BARRIER_BYTES + self.warpgroups * WGMMA_ROWS * self.chunk * per_element
        taken += self._bytes_of(LHS) * layout.lies_across_the_sum(LHS)
        taken += self._bytes_of(RHS) * layout.lies_across_the_sum(RHS) * self.warpgroups
        fitting = (self.gpu.shared_memory - taken) // (self._bytes_of(LHS) + self._bytes_of(RHS))
        return min(fitting, MOST_STAGES)

    @property
    def seconds(self) -> float:
        """A model that ranks tiles: each step multiplies, padding included, while the next ones load."""
        layout, gpu = self.frame.layout, self.gpu
        multiplying = 2 * self.rows * self.columns * self.depth / layout.arithmetic.rate(gpu)
        loading = (self._bytes_of(LHS) + self._bytes_of(RHS)) / (CACHE_SPEEDUP * gpu.bandwidth)
        step = max(gpu.cores * max(multiplying, loading), MEMORY_LATENCY / (self.stages - 1))
        storing = gpu.cores * self.rows * self.columns * layout.itemsizes[OUT] / gpu.bandwidth
        return ceil_div(self.count("BMN"), gpu.cores) * (self.count("K") * step + storing)

    def __str__(self) -> str:
        frame = self.frame
        spans = " ".join(f"{axis.name}={self.extent(axis)}" for axis in (frame.m, frame.n, frame.k))
        return f"{spans}, {self.stages} stages, {self.warpgroups}+1 warpgroups"


def swizzle_of(row_bytes: int) -> int:
    return next(swizzle for swizzle in SWIZZLES if row_bytes % swizzle == 0)


def ranked_tiles(frame: Frame, gpu: Gpu) -> list[HopperTiles]:
    itemsize = frame.layout.itemsizes[LHS]
    depths = [width // itemsize for width in SWIZZLES]
    depth = min((depth for depth in depths if depth >= frame.k.size), default=depths[0])
    # A float32 factor is rounded, and perhaps transposed, in registers, 64 rows at a time.
    widths = (64, 128, 256) if itemsize == 4 else (32, 64, 128, 256)
    candidates = (
        HopperTiles(frame, *shape, depth, gpu) for shape in itertools.product((64, 128, 256), widths)
    )
    fitting = (
        tiles
        for tiles in candidates
        if tiles.stages >= 3 and tiles.rows // tiles.warpgroups * tiles.columns <= ACCUMULATOR_ELEMENTS
    )
    return sorted(fitting, key=lambda tiles: tiles.seconds)
