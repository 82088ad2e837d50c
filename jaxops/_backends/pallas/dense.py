"""When the Pallas kernel serves a contraction, and how it is launched."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._backends.common.contraction_layout import (
    ADDEND,
    LHS,
    OUT,
    RHS,
    arithmetic_of,
    contraction_layout,
)
from jaxops._backends.pallas.dense_tiling import (
    SWIZZLES,
    WGMMA_ROWS,
    Frame,
    HopperTiles,
    frame_of,
    ranked_tiles,
)
from jaxops._backends.pallas.launch import (
    COPIED_FLOATS,
    LONGEST_BOX,
    UNMEASURED,
    MosaicLaunch,
    MosaicLauncher,
)
from jaxops._core.arrays import align, cast
from jaxops._core.backend import Family, Kernel, tilings_unless
from jaxops._core.devices import Gpu
from jaxops._core.operation import Problem
from jaxops._ir.contraction import Contraction
from jaxops._ir.types import ArrayType, accumulator_dtype

# The copy engine counts a tensor's 32-byte pieces in int32.
MOST_BYTES = SWIZZLES[-1] * 2**31
# A tile that overhangs the end must have int32 coordinates too.
LONGEST_AXIS = 2**31 - LONGEST_BOX


def _with_like_factors(problem: Problem[Contraction]) -> Problem[Contraction]:
    """The kernel converts no factor. XLA widens one that meets float32, such as an earlier step's result."""
    if jnp.float32 not in problem.dtypes[:2]:
        return problem
    factors = [array._replace(dtype=accumulator_dtype(array.dtype)) for array in problem.operands[:2]]
    return problem.part(problem.spec, [*factors, *problem.operands[2:]])


def _declines(problem: Problem[Contraction], gpu: Gpu) -> str | None:
    problem = _with_like_factors(problem)
    if other := [dtype for dtype in problem.dtypes if dtype not in COPIED_FLOATS]:
        return f"the kernel serves float16, bfloat16 and float32, not {other[0]}"
    if isinstance(arithmetic := arithmetic_of(problem), str):
        return arithmetic
    if any(dtype != arithmetic.dtype for dtype in problem.dtypes[:2]):
        return f"the kernel converts no factor, and the product is to be in {arithmetic.dtype}"
    if arithmetic.dtype == jnp.float32 and arithmetic.mode != "tf32":
        return "the kernel multiplies float32 as TF32, which this precision rules out"
    layout = contraction_layout(problem)
    if max(layout.nbytes) >= MOST_BYTES:
        return f"the kernel takes arrays of under {MOST_BYTES >> 30} GiB"
    if any(axis.size > LONGEST_AXIS for axis in layout.axes):
        return f"the copy engine's coordinates reach {LONGEST_AXIS:,}, and an axis is longer"
    return frame if isinstance(frame := frame_of(layout), str) else None


def _tilings(problem: Problem[Contraction], gpu: Gpu) -> list[HopperTiles]:
    frame = frame_of(contraction_layout(_with_like_factors(problem)))
    assert isinstance(frame, Frame)
    return ranked_tiles(frame, gpu)


def _merged_shape(frame: Frame, tensor: int) -> tuple[int, ...]:
    return tuple(axis.size for axis in frame.layout.axes_of[tensor][::-1])


def _tiled_addend(tiles: HopperTiles, addend: Any) -> jax.Array:
    """On the result's axes. The copy engine cannot broadcast, so an axis that it lacks gets one tile."""
    frame, axes = tiles.frame, tiles.frame.layout.axes_of[OUT][::-1]
    own = sorted((axis for axis in axes if axis.strides[ADDEND]), key=lambda axis: -axis.strides[ADDEND])
    names, own_names = (tuple(axis.name for axis in some) for some in (axes, own))
    addend = align(addend.reshape([axis.size for axis in own]), own_names, names)
    repeats = {frame.m: WGMMA_ROWS, frame.n: frame.n.size}
    shape = [axis.size if axis in own else repeats.get(axis, 1) for axis in axes]
    is_aligned = frame.n.size * addend.dtype.itemsize % SWIZZLES[-1] == 0
    return jnp.broadcast_to(addend if is_aligned else cast(addend, jnp.float32), shape)


def _run(
    problem: Problem[Contraction], tiles: HopperTiles, launcher: MosaicLauncher, *operands: jax.Array
) -> jax.Array:
    from jaxops._backends.pallas.dense_kernels import ContractionPlan, jaxops_contract_hopper, scratch

    spec = problem.spec
    frame = tiles.frame
    lhs, rhs, alpha, beta, addend = spec.unpack(operands)
    lhs, rhs = map(cast, (lhs, rhs), _with_like_factors(problem).dtypes)
    lhs, rhs = (rhs, lhs) if frame.swapped else (lhs, rhs)
    inputs = [lhs.reshape(_merged_shape(frame, LHS)), rhs.reshape(_merged_shape(frame, RHS))]
    scales = (
        jnp.array([1 if x is None else x for x in (alpha, beta)], jnp.float32) if spec.has_epilogue else None
    )
    addend = None if addend is None else _tiled_addend(tiles, addend)
    plan = ContractionPlan(
        tiles, lhs.dtype, spec.dtype, spec.scaled, None if addend is None else addend.dtype
    )
    output = ArrayType(_merged_shape(frame, OUT), spec.dtype)
    launch = MosaicLaunch(jaxops_contract_hopper, scratch, plan, tiles.programs, output, tiles.warpgroups + 1)
    return launcher(launch, [*inputs, scales, addend]).reshape(problem.result.shape)


KERNEL = Kernel(
    tilings_unless(_declines, _tilings), lambda problem, gpu: UNMEASURED, _run, lambda *_: Family.CONTRACTION
)
