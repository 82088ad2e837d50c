"""The contraction kernel for Hopper. One warpgroup copies tiles into a ring; the others multiply them."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._backends.common.contraction_layout import ADDEND, LHS, OUT, RHS, ContractionAxis
from jaxops._backends.pallas.dense_tiling import SWIZZLED_ROWS, WGMMA_ROWS, HopperTiles, swizzle_of

# Tiles are taken in bands of this many columns, so that those in flight share operands in the cache.
BAND = 8
COPYING_REGISTERS, MULTIPLYING_REGISTERS = 40, 232

Position = Mapping[ContractionAxis, Any]  # the first element of a tile along each axis


class ContractionPlan(NamedTuple):
    tiles: HopperTiles
    factor: np.dtype
    result: np.dtype
    scaled: bool
    addend: np.dtype | None


def _swizzled(shape: tuple[int, ...], dtype: Any, swizzle: int) -> Any:
    tiling = plgpu.TilingTransform((SWIZZLED_ROWS, swizzle // dtype.itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))  # type: ignore[abstract]


def _tile_shape(tiles: HopperTiles, operand: int) -> tuple[int, ...]:
    return tuple(map(tiles.extent, tiles.frame.spanned(operand)))


def scratch(plan: ContractionPlan) -> dict[str, Any]:
    tiles, groups = plan.tiles, plan.tiles.warpgroups

    def of_factors(*shape: int) -> Any:
        return _swizzled(shape, plan.factor, tiles.swizzle)

    def of_chunks(dtype: np.dtype, *counts: int) -> Any:
        swizzle = swizzle_of(math.gcd(tiles.frame.n.size, tiles.chunk) * dtype.itemsize)
        return _swizzled((*counts, WGMMA_ROWS, tiles.chunk), dtype, swizzle)

    across = tiles.frame.layout.lies_across_the_sum
    rounds_in_place = plan.factor == jnp.float32 and not (across(LHS) and across(RHS))
    return {
        "rings": [of_factors(tiles.stages, *_tile_shape(tiles, operand)) for operand in (LHS, RHS)],
        "turned": [
            of_factors(groups, length, tiles.depth) if across(operand) else None
            for operand, length in ((LHS, tiles.rows // groups), (RHS, tiles.columns))
        ],
        "filled": plgpu.Barrier(num_arrivals=2, num_barriers=tiles.stages),
        "emptied": plgpu.Barrier(num_arrivals=groups, num_barriers=tiles.stages),
        "rounded": plgpu.Barrier(num_arrivals=groups) if rounds_in_place else None,
        "leaving": of_chunks(plan.result, groups, 2),
        "arriving": plan.addend and (of_chunks(plan.addend, groups), plgpu.Barrier(num_barriers=groups)),
    }


def _position(tiles: HopperTiles, group: str, number: Any) -> Position:
    position = {}
    for axis, count in reversed(tiles.counts(group).items()):
        position[axis] = lax.rem(number, count) * tiles.extent(axis)
        number = lax.div(number, count)
    return position


def _for_each_tile(tiles: HopperTiles, body: Callable[[Any, Position], None]) -> Any:
    """Call `body` with this program's steps so far and its next tile. Returns its steps in all."""
    program, steps = lax.axis_index("program"), tiles.count("K")
    mine = pl.cdiv(tiles.count("BMN") - program, tiles.programs)

    @pl.loop(0, mine)
    def _(done: Any) -> None:
        number, matrix = program + done * tiles.programs, tiles.count("MN")
        row, column = plgpu.planar_snake(
            lax.rem(number, matrix), (tiles.count("M"), tiles.count("N")), 1, BAND
        )
        numbers = {"B": lax.div(number, matrix), "M": row, "N": column}
        body(done * steps, {a: at for g, n in numbers.items() for a, at in _position(tiles, g, n).items()})

    return mine * steps


def _window(
    array: Any, axes: list[ContractionAxis], position: Position, extents: Mapping[ContractionAxis, int]
) -> Any:
    """`axes` has stride 1 first. The copy engine reads zeros past an edge, and writes nothing there."""
    return array.at[
        tuple(
            pl.ds(position[axis], extents[axis]) if axis in extents else position[axis] for axis in axes[::-1]
        )
    ]


def _copy_factors(tiles: HopperTiles, factors: Any, rings: Any, filled: Any, emptied: Any) -> None:
    frame = tiles.frame

    def copy_tile(taken: Any, position: Position) -> None:
        @pl.loop(0, tiles.count("K"))
        def _(step: Any) -> None:
            slot, at = lax.rem(taken + step, tiles.stages), {**position, **_position(tiles, "K", step)}
            pl.when(taken + step >= tiles.stages)(lambda: plgpu.barrier_wait(emptied.at[slot]))
            for operand in (LHS, RHS):
                extents = {axis: tiles.extent(axis) for axis in frame.spanned(operand)}
                window = _window(factors[operand], frame.layout.axes_of[operand], at, extents)
                plgpu.copy_gmem_to_smem(
                    window, rings[operand].at[slot], filled.at[slot], oob_mode=plgpu.OOBFillMode.ZEROS
                )

    steps = _for_each_tile(tiles, copy_tile)
    # A barrier may not be left with an arrival that nobody awaited.
    pl.loop(0, lax.min(steps, tiles.stages))(lambda slot: plgpu.barrier_wait(emptied.at[slot]))


def _nearest_tf32(x: Any) -> Any:
    """Tensor cores truncate, which biases a sum. Half a unit is added as a float, so that NaN stays NaN."""

    def without_last(bits: int, x: Any) -> Any:
        return lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & -(1 << bits), jnp.float32)

    return without_last(13, x + without_last(23, x) * 2**-11)


def _round_in_place(tiles: HopperTiles, slot: Any, rings: Any, turned: Any, rounded: Any) -> None:
    """The warpgroups share out one step's tiles, while the step before it is multiplied."""
    blocks = [
        rings[operand].at[slot, start : start + WGMMA_ROWS]
        for operand in (LHS, RHS)
        for start in range(0, rings[operand].shape[1], WGMMA_ROWS)
        if turned[operand] is None
    ]

    def round_share(group: int) -> None:
        for block in blocks[group :: tiles.warpgroups]:
            block[...] = _nearest_tf32(block[...])

    for group in range(tiles.warpgroups):
        pl.when(lax.axis_index("warpgroup") == group)(functools.partial(round_share, group))
    plgpu.commit_smem()
    plgpu.barrier_arrive(rounded)
    plgpu.barrier_wait(rounded)


def _multiply(tiles: HopperTiles, total: Any, slot: Any, rings: Any, turned: Any) -> None:
    """Start adding one step's product to this warpgroup's rows."""
    frame, group = tiles.frame, lax.axis_index("warpgroup")
    rows = pl.ds(group * total.shape[0], total.shape[0])
    factors = []
    for operand, own in ((LHS, rows), (RHS, slice(None))):
        ring = rings[operand]
        if frame.spanned(operand)[1] == frame.k:
            factors.append(ring.at[slot, own])
        elif turned[operand] is None:
            factors.append(ring.at[slot, :, own].transpose((1, 0)))
        else:  # TF32 is read along the sum only
            across = ring.at[slot, :, own].transpose((1, 0))
            tile = plgpu.load(across, layout=plgpu.Layout.WGMMA_TRANSPOSED, optimized=False)
            turned[operand][group] = plgpu.layout_cast(_nearest_tf32(tile), plgpu.Layout.WGMMA)
            factors.append(turned[operand].at[group])
    if any(buffer is not None for buffer in turned):
        plgpu.commit_smem()
    plgpu.wgmma(total, factors[LHS], factors[RHS].transpose((1, 0)))


def _store(
    plan: ContractionPlan, total: Any, position: Position, arrays: Any, leaving: Any, arriving: Any
) -> None:
    """Apply the epilogue to this warpgroup's rows, and send them out a chunk at a time."""
    tiles, (scales, addend, out) = plan.tiles, arrays
    frame, group = tiles.frame, lax.axis_index("warpgroup")
    axes, extents = frame.layout.axes_of[OUT], {frame.m: WGMMA_ROWS, frame.n: tiles.chunk}
    corners = [
        (i, j) for i in range(0, total.shape[0], WGMMA_ROWS) for j in range(0, tiles.columns, tiles.chunk)
    ]
    for number, (row, column) in enumerate(corners):
        at = dict(position)
        at[frame.m] += group * total.shape[0] + row
        at[frame.n] += column
        chunk = total[row : row + WGMMA_ROWS, column : column + tiles.chunk]
        if plan.scaled:
            chunk *= scales[0]
        if plan.addend:
            buffer, arrived = (part.at[group] for part in arriving)
            own = {axis: at[axis] * bool(axis.strides[ADDEND]) for axis in axes}
            window = _window(addend, axes, own, extents)
            plgpu.copy_gmem_to_smem(window, buffer, arrived, oob_mode=plgpu.OOBFillMode.ZEROS)
            plgpu.barrier_wait(arrived)
            chunk += scales[1] * buffer[...].astype(jnp.float32)
        # Two buffers take turns, so only the copy before last must have been read.
        plgpu.wait_smem_to_gmem(min(number, 1), wait_read_only=True)
        leaving[group, number % 2] = chunk.astype(plan.result)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(leaving.at[group, number % 2], _window(out, axes, at, extents))


def jaxops_contract_hopper(
    plan: ContractionPlan,
    lhs: Any,
    rhs: Any,
    *arrays: Any,
    rings: Any,
    turned: Any,
    filled: Any,
    emptied: Any,
    rounded: Any,
    **rest: Any,
) -> None:
    """`arrays` are alpha and beta, the addend, and the result."""
    tiles, steps = plan.tiles, plan.tiles.count("K")
    # One product stays in flight, unless it reads a buffer that the next step refills.
    in_flight = int(all(buffer is None for buffer in turned))
    trades_registers = tiles.warpgroups > 1  # two warpgroups in all can each have the most there is

    def release(step: Any) -> None:
        plgpu.barrier_arrive(emptied.at[lax.rem(step, tiles.stages)])

    def sum_tile(taken: Any, total: Any) -> Any:
        @pl.loop(0, steps)
        def _(step: Any) -> None:
            slot = lax.rem(taken + step, tiles.stages)
            plgpu.barrier_wait(filled.at[slot])
            if rounded is not None:
                _round_in_place(tiles, slot, rings, turned, rounded)
            _multiply(tiles, total, slot, rings, turned)
            plgpu.wgmma_wait(in_flight)
            pl.when(step >= in_flight)(lambda: release(taken + step - in_flight))

        return total[...]

    def compute_tile(taken: Any, position: Position) -> None:
        registers = plgpu.ACC((tiles.rows // tiles.warpgroups, tiles.columns), jnp.float32)
        total = pl.run_scoped(functools.partial(sum_tile, taken), registers)
        if in_flight:
            release(taken + steps - 1)
        _store(plan, total, position, arrays, **rest)

    @pl.when(lax.axis_index("warpgroup") == tiles.warpgroups)
    def _() -> None:
        if trades_registers:
            plgpu.set_max_registers(COPYING_REGISTERS, action="decrease")
        _copy_factors(tiles, (lhs, rhs), rings, filled, emptied)

    @pl.when(lax.axis_index("warpgroup") < tiles.warpgroups)
    def _() -> None:
        if trades_registers:
            plgpu.set_max_registers(MULTIPLYING_REGISTERS, action="increase")
        _for_each_tile(tiles, compute_tile)
        plgpu.wait_smem_to_gmem(0)
