"""When the Triton kernel serves a contraction, and how it is launched."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._backends.common.contraction_layout import LHS, RHS, arithmetic_of, contraction_layout
from jaxops._backends.triton.dense import cost, rival
from jaxops._backends.triton.dense.tiles import ContractionTiles
from jaxops._backends.triton.dense.tiling import ranked_tiles
from jaxops._backends.triton.launch import KERNEL_FLOATS, MAX_PROGRAMS, Launch, Launcher, triton_dtype
from jaxops._backends.triton.limits import (
    SMALLEST_BYTES,
    arithmetic_refusal,
)
from jaxops._core.arrays import ceil_div
from jaxops._core.backend import Family, Kernel, Verdict, tilings_unless
from jaxops._core.devices import Gpu
from jaxops._core.operation import Problem
from jaxops._ir.contraction import Contraction
from jaxops._ir.types import ArrayType, accumulator_dtype
from jaxops._ops.dense.epilogue import apply_epilogue

# A kernel call keeps XLA from fusing across it, so it must win by a margin.
MARGIN = 1.15
NEGLIGIBLE = 0.025  # of the bytes


class Constants(NamedTuple):
    """The `View` of each tensor, the dtypes of the factors and the sum, the loop and the epilogue."""

    lhs: Any
    rhs: Any
    out: Any
    addend: Any
    factor: Any
    total: Any
    shape: tuple[int, ...]
    as_matrices: bool
    preparation: tuple[str, ...]  # of each factor: "round", "touch" or "none"
    precision: str
    steps: int
    splits: int
    steps_each: int
    result_tiles: int
    result_size: int
    scaled: bool
    has_addend: bool


def _declines(problem: Problem[Contraction], gpu: Gpu) -> str | None:
    if other := [dtype for dtype in problem.dtypes if dtype not in KERNEL_FLOATS]:
        return f"the kernel serves float16, bfloat16, float32 and float64, not {other[0]}"
    if isinstance(refusal := arithmetic_of(problem), str):
        return refusal
    if max(problem.result.size, contraction_layout(problem).extents["K"]) > 64 * MAX_PROGRAMS:
        return "the result or the sum has over 2^37 elements"
    return arithmetic_refusal(problem, gpu, has_dot=True)


def _tilings(problem: Problem[Contraction], gpu: Gpu) -> tuple[ContractionTiles, ...]:
    return ranked_tiles(contraction_layout(problem), gpu)


def _verdict(problem: Problem[Contraction], gpu: Gpu) -> Verdict:
    layout = contraction_layout(problem)
    if sum(layout.nbytes) < SMALLEST_BYTES:
        return Verdict(False, f"under {SMALLEST_BYTES >> 20} MiB, launches cost more than transposes")
    if min(layout.extents[group] for group in "MNK") == 1:
        return Verdict(False, "XLA fuses a product with no matrix in it, and copies nothing")
    if not (copied := rival.copied_by_xla(layout)):
        return Verdict(False, "it is a plain matmul, which XLA runs without a copy")
    moving, computing = rival.roofline_seconds(layout, gpu)
    if computing > moving:
        return Verdict(False, "it is compute-bound, where cuBLAS outweighs the transposes")
    computed = [operand for operand in (LHS, RHS) if operand in problem.computed]
    # XLA may also fuse what follows into its transposes, which leaves nothing to pay for this.
    if sum(layout.nbytes[t] for t in computed if t not in copied) > NEGLIGIBLE * sum(layout.nbytes):
        return Verdict(False, "XLA computes an operand inside its matmul, which a kernel would need stored")
    stores = sum(rival.pass_seconds(layout, operand, gpu) for operand in computed)
    ours, theirs = stores + cost.kernel_seconds(_tilings(problem, gpu)[0]), rival.xla_seconds(layout, gpu)
    copies = sum(layout.nbytes[tensor] for tensor in copied) / 2**20
    storing = ", its operands stored first," * bool(computed)
    times = f"{ours * 1e6:.0f} us{storing} against {theirs * 1e6:.0f} us"
    reason = f"modelled at {times} for XLA, which transposes {copies:.0f} MiB"
    return Verdict(ours * MARGIN < theirs, reason)


def _preparation(tiles: ContractionTiles, operand: int, view: Any) -> str:
    """Any arithmetic on a factor sends it through registers on its way to the tensor cores."""
    layout = tiles.layout
    if not layout.is_matrix_work:
        return "none"
    if layout.arithmetic.mode == "tf32" and layout.itemsizes[operand] > 2:
        return "round"
    # Triton fails on some permuted factors that go straight to shared memory.
    is_permuted = len(view.order) > 2
    # It would transpose this one in 4-byte copies. Through registers they are 16.
    is_transposed = operand == LHS and layout.lies_across_the_sum(LHS)
    return "touch" if is_permuted or is_transposed else "none"


def _run(
    problem: Problem[Contraction], tiles: ContractionTiles, launcher: Launcher, *operands: jax.Array
) -> jax.Array:
    from jaxops._backends.triton.dense.kernels import jaxops_contract
    from jaxops._backends.triton.dense.views import views

    spec = problem.spec
    lhs, rhs, *epilogue = spec.unpack(operands)
    layout, result, whole = tiles.layout, problem.result, tiles.splits == 1
    total = accumulator_dtype(layout.arithmetic.dtype)
    groups = "KBMN" if not layout.is_matrix_work else "BMN" if tiles.shape["B"] > 1 else "MN"
    seen = views(tiles)
    constants = Constants(
        *seen,
        factor=triton_dtype(layout.arithmetic.dtype),
        total=triton_dtype(total),
        shape=tuple(tiles.shape[group] for group in groups),
        as_matrices=layout.is_matrix_work,
        preparation=tuple(_preparation(tiles, t, seen[t]) for t in (LHS, RHS)),
        precision=layout.arithmetic.mode,
        steps=tiles.steps,
        splits=tiles.splits,
        steps_each=ceil_div(tiles.steps, tiles.splits),
        result_tiles=tiles.result_tiles,
        result_size=result.size,
        scaled=whole and spec.scaled,
        has_addend=whole and spec.addend is not None,
    )
    output = result if whole else ArrayType((tiles.splits, *result.shape), total)
    launch = Launch(jaxops_contract, tiles.programs, (output,), {"C": constants}, tiles.warps, tiles.stages)
    factors = (rhs, lhs) if tiles.swapped else (lhs, rhs)
    (out,) = launcher(launch, (*factors, operands[2:] if whole else ()))
    return out if whole else apply_epilogue(spec, jnp.sum(out, 0), *epilogue)


KERNEL = Kernel(tilings_unless(_declines, _tilings), _verdict, _run, lambda *_: Family.CONTRACTION)
