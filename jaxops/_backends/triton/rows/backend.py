"""When the Triton kernels serve a gather or a scatter, and by which method."""

import jax.numpy as jnp

from jaxops._backends.triton.limits import (
    DETERMINISTIC,
    ONLY_DETERMINISTIC,
    SMALLEST_BYTES,
    arithmetic_refusal,
    is_turing,
    must_repeat,
    size_refusal,
)
from jaxops._backends.triton.reductions import REDUCTIONS
from jaxops._backends.triton.rows import launches
from jaxops._backends.triton.rows.launches import ATOMICS, RUNS, SORTED_RUNS, STORES, total_dtype
from jaxops._backends.triton.rows.layout import KeyedRows, keyed_rows
from jaxops._backends.triton.rows.tiling import RowTiles, copy_tilings, run_tilings
from jaxops._core.backend import Family, Kernel, Verdict, tilings_unless
from jaxops._core.devices import Gpu
from jaxops._core.operation import Problem
from jaxops._ir.nest import Nest
from jaxops._ir.reductions import UPDATE
from jaxops._ops.index.compact import are_few

UPDATES = 1  # among the operands
# From this width on, sorting the indices costs less than a second pass over the rows.
WIDE_ROW_BYTES = 256


def _declines(problem: Problem[Nest], gpu: Gpu) -> str | None:
    layout = keyed_rows(problem)
    return arithmetic_refusal(problem, gpu) or size_refusal(layout.space, layout.values.length, layout.width)


def _methods(problem: Problem[Nest]) -> list[str]:
    spec = problem.spec
    if spec.reduction is UPDATE or (spec.addressing.is_unique and spec.reduction.combine):
        return [STORES]
    if spec.addressing.is_sorted or any(
        index.order == index.sorted_along == index.term for index in spec.indices
    ):
        return [RUNS]
    if not REDUCTIONS[spec.reduction].atomic or must_repeat(problem):
        return [SORTED_RUNS]
    # Atomics compare floats on an encoded copy of x, which a few entries do not repay.
    encodes = (
        spec.reduction.compares and jnp.issubdtype(problem.result.dtype, jnp.floating) and not spec.is_blank
    )
    is_few = are_few(spec.addressing, problem.operands[0], spec.unpack(problem.operands)[1])
    return [SORTED_RUNS, ATOMICS] if encodes and is_few else [ATOMICS, SORTED_RUNS]


def _scatter_tilings(problem: Problem[Nest], gpu: Gpu) -> list[RowTiles]:
    layout, methods = keyed_rows(problem), _methods(problem)
    if methods == [STORES]:
        return copy_tilings(layout, STORES)
    paired = problem.spec.reduction.leader is not None
    words = max(total_dtype(dtype).itemsize for dtype in problem.dtypes[:2]) // 4 * (2 if paired else 1)
    return [tiles for method in methods for tiles in run_tilings(layout, method, words, gpu)]


def _xla_combines_runs(layout: KeyedRows) -> bool:
    """On sorted indices it does so if a row fills over half a warp and a target has over two entries."""
    return layout.width > 16 and layout.values.length > 2 * layout.space.count


def _scatter_verdict(problem: Problem[Nest], gpu: Gpu) -> Verdict:
    layout, method = keyed_rows(problem), _methods(problem)[0]
    row_bytes = layout.width * layout.itemsize
    if method == STORES:
        return Verdict(False, "no rows are combined, and XLA fuses plain stores with their neighbours")
    if must_repeat(problem):
        return DETERMINISTIC
    if is_turing(gpu):
        return ONLY_DETERMINISTIC
    if layout.values.length * row_bytes < SMALLEST_BYTES:
        return Verdict(False, f"under {SMALLEST_BYTES >> 20} MiB, launches cost more than atomics")
    has_atomic = REDUCTIONS[problem.spec.reduction].atomic is not None
    if has_atomic and UPDATES in problem.computed:
        return Verdict(False, "XLA computes the updates inside its scatter, where a kernel needs them stored")
    if problem.spec.addressing.is_sorted and has_atomic and _xla_combines_runs(layout):
        return Verdict(False, "XLA too combines sorted rows in registers, and fuses with its neighbours")
    if method == RUNS:
        return Verdict(True, "sorted rows combine in registers, where XLA's atomics would collide")
    if ATOMICS not in _methods(problem) and row_bytes >= WIDE_ROW_BYTES:
        return Verdict(
            True, "XLA has no single atomic for this reduction, and the rows are wide enough to sort"
        )
    return Verdict(False, "XLA's atomics do as well, and fuse with their neighbours")


def _scatter_family(problem: Problem[Nest], tiles: RowTiles) -> Family:
    in_runs = Family.RUNS_OF_PAIRS if problem.spec.reduction.leader else Family.RUNS
    return {STORES: Family.STORES, ATOMICS: Family.ATOMICS}.get(tiles.method, in_runs)


def _gather_tilings(problem: Problem[Nest], gpu: Gpu) -> list[RowTiles]:
    return copy_tilings(keyed_rows(problem), "loads")


GATHER = Kernel(
    tilings_unless(_declines, _gather_tilings),
    lambda problem, gpu: Verdict(False, "XLA fuses a gather with its neighbours"),
    launches.gather,
    lambda *_: Family.GATHER,
)
SCATTER = Kernel(
    tilings_unless(_declines, _scatter_tilings), _scatter_verdict, launches.scatter, _scatter_family
)
