"""Two models of the kernel's time: one ranks tiles, and a coarser one is set against XLA's."""

import math

from jaxops._backends.common.contraction_layout import GROUPS, OUT, RHS, TENSORS
from jaxops._backends.triton.dense.tiles import ContractionTiles
from jaxops._core.arrays import ceil_div
from jaxops._core.devices import CACHE_SPEEDUP, LAUNCH_SECONDS, LINE_BYTES, MEMORY_LATENCY, SECTOR_BYTES

STEP_SECONDS = 40e-9  # the address arithmetic and barriers of one trip round the loop
# The share of a tensor core's peak that a Triton kernel is assumed to reach; XLA is credited with all.
KERNEL_EFFICIENCY = 0.6


def _arithmetic_seconds(tiles: ContractionTiles) -> float:
    """Padding included, at the peak rate of the unit that does the work."""
    layout, gpu = tiles.layout, tiles.gpu
    flops = 2 * math.prod(tiles.shape.values()) * tiles.result_tiles * tiles.steps
    if layout.is_matrix_work:
        return flops / layout.arithmetic.rate(gpu)
    return flops / (gpu.double_flops / 2 if layout.arithmetic.dtype.itemsize == 8 else gpu.single_flops)


def _scratch_seconds(tiles: ContractionTiles) -> float:
    if tiles.splits == 1:
        return 0
    return LAUNCH_SECONDS + 2 * tiles.splits * tiles.layout.nbytes[OUT] / tiles.gpu.bandwidth


def _matrix_unit_slowdown(tiles: ContractionTiles) -> float:
    layout, shape = tiles.layout, tiles.shape
    if not layout.is_matrix_work:
        return 4  # broadcasts pass through shared memory
    # Hopper's warpgroup instructions need 64 rows of one matrix.
    slowdown = 1.0 if shape["B"] == 1 and shape["M"] >= 64 else 2.0
    if layout.lies_across_the_sum(RHS):
        slowdown *= 1 + 64 / shape["M"]
    return slowdown


def tile_seconds(tiles: ContractionTiles) -> float:
    """Device memory, cache, arithmetic and latency overlap, but not perfectly."""
    layout, gpu = tiles.layout, tiles.gpu
    cached, scattered = 0.0, 1.0
    for tensor, pieces in zip(TENSORS, tiles.pieces):
        # An operand is read once for each tile of the group that it lacks.
        lacking = (s.count for s in tiles.strands if tensor != OUT and tensor not in GROUPS[s.group])
        sectors, lines = pieces.overfetch(SECTOR_BYTES), pieces.overfetch(LINE_BYTES)
        narrow = 1 + 0.25 / tiles.vector_length(tensor)
        cached += layout.nbytes[tensor] * math.prod(lacking) * (0.75 * sectors + 0.25 * lines) * narrow
        scattered += 1 - 1 / sectors
    slots = gpu.cores * tiles.resident
    waits = 2 + ceil_div(tiles.steps, tiles.splits) / max(tiles.stages - 1, 1)
    limits = (
        sum(layout.nbytes) / gpu.bandwidth,
        cached / (CACHE_SPEEDUP * gpu.bandwidth),
        _arithmetic_seconds(tiles) * _matrix_unit_slowdown(tiles) / KERNEL_EFFICIENCY
        + tiles.result_tiles * tiles.steps * STEP_SECONDS / gpu.cores,
    )
    idle = ceil_div(tiles.programs, gpu.cores) * gpu.cores / tiles.programs
    times = [*(limit * idle for limit in limits), ceil_div(tiles.programs, slots) * waits * MEMORY_LATENCY]
    # With no long loop to pipeline, only other programs can hide one's loads and stores.
    exposed = 0.15 + (0.85 if tiles.steps < 4 else 0.15) / tiles.resident
    return (max(times) + exposed * (sum(times) - max(times))) * scattered + _scratch_seconds(tiles)


def kernel_seconds(tiles: ContractionTiles) -> float:
    """The slower of the sectors touched and the padded flops, on the multiprocessors in use."""
    touched = sum(
        size * pieces.overfetch(SECTOR_BYTES) for size, pieces in zip(tiles.layout.nbytes, tiles.pieces)
    )
    busy = max(touched / tiles.gpu.bandwidth, _arithmetic_seconds(tiles) / KERNEL_EFFICIENCY)
    return LAUNCH_SECONDS + busy * max(tiles.gpu.cores / tiles.programs, 1) + _scratch_seconds(tiles)
