"""When the Triton kernels serve a gather or a scatter, and by which method."""

import jax.numpy as jnp

from jaxops._backends.triton.reductions import REDUCTIONS
from jaxops._backends.triton.rows import launches
from jaxops._backends.triton.rows.launches import ATOMICS, RUNS, SORTED_RUNS, STORES, total_dtype
from jaxops._backends.triton.rows.layout import KeyedRows, keyed_rows
from jaxops._backends.triton.rows.tiling import Tiles, copy_tilings, run_tilings
from jaxops._backends.triton.turing import ONLY_DETERMINISTIC, is_turing, turing_refusal
from jaxops._core.backend import Family, Kernel, Verdict, tilings_unless
from jaxops._core.devices import Gpu
from jaxops._core.operation import Problem
from jaxops._ir.nest import Nest
from jaxops._ir.reductions import UPDATE
from jaxops._ops.index.compact import are_few
from jaxops._ops.index.keys import MOST_ENTRIES

UPDATES = 1  # among the operands
# Under this, the two or three launches of a reduction cost more than XLA's atomics do.
SMALLEST_BYTES = 4 << 20
# From this width on, sorting the indices costs less than a second pass over the rows.
WIDE_ROW_BYTES = 256


def _declines(problem: Problem[Nest], gpu: Gpu) -> str | None:
    if any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in problem.dtypes):
        return "the kernels serve real dtypes only"
    if refusal := turing_refusal(problem, gpu):
        return refusal
    layout = keyed_rows(problem)
    if max(layout.values.length, layout.width) > MOST_ENTRIES:
        return f"the kernels take up to {MOST_ENTRIES:,} entries of up to as many elements"
    return (
        None if layout.space.is_representable else "choosing among 2^31 or more places needs jax_enable_x64"
    )


def _rounds(problem: Problem[Nest]) -> bool:
    """Whether the order of a scatter's updates can change its result."""
    return problem.spec.reduction.rounds and jnp.issubdtype(problem.result.dtype, jnp.floating)


def _methods(problem: Problem[Nest]) -> list[str]:
    spec = problem.spec
    if spec.reduction is UPDATE or (spec.addressing.is_unique and spec.reduction.combine):
        return [STORES]
    if spec.addressing.is_sorted or any(
        index.order == index.sorted_along == index.term for index in spec.indices
    ):
        return [RUNS]
    if not REDUCTIONS[spec.reduction].atomic or (problem.deterministic and _rounds(problem)):
        return [SORTED_RUNS]
    # Atomics compare floats on an encoded copy of x, which a few entries do not repay.
    encodes = (
        spec.reduction.compares and jnp.issubdtype(problem.result.dtype, jnp.floating) and not spec.is_blank
    )
    is_few = are_few(spec.addressing, problem.operands[0], spec.unpack(problem.operands)[1])
    return [SORTED_RUNS, ATOMICS] if encodes and is_few else [ATOMICS, SORTED_RUNS]


def scatter_tilings(problem: Problem[Nest], gpu: Gpu) -> list[Tiles]:
    layout, methods = keyed_rows(problem), _methods(problem)
    if methods == [STORES]:
        return copy_tilings(layout, STORES)
    paired = problem.spec.reduction.leader is not None
    words = max(total_dtype(dtype).itemsize for dtype in problem.dtypes[:2]) // 4 * (2 if paired else 1)
    return [tiles for method in methods for tiles in run_tilings(layout, method, words, gpu)]


def xla_combines_runs(layout: KeyedRows) -> bool:
    """On sorted indices it does so if a row fills over half a warp and a target has over two entries."""
    return layout.width > 16 and layout.values.length > 2 * layout.space.count


def _scatter_verdict(problem: Problem[Nest], gpu: Gpu) -> Verdict:
    layout, method = keyed_rows(problem), _methods(problem)[0]
    row_bytes = layout.width * layout.itemsize
    if method == STORES:
        return Verdict(False, "no rows are combined, and XLA fuses plain stores with their neighbours")
    if problem.deterministic and _rounds(problem):
        return Verdict(True, "it is deterministic, for which XLA needs a scan and copies of the data")
    if is_turing(gpu):
        return ONLY_DETERMINISTIC
    if layout.values.length * row_bytes < SMALLEST_BYTES:
        return Verdict(False, f"under {SMALLEST_BYTES >> 20} MiB, launches cost more than atomics")
    has_atomic = REDUCTIONS[problem.spec.reduction].atomic is not None
    if has_atomic and UPDATES in problem.computed:
        return Verdict(False, "XLA computes the updates inside its scatter, where a kernel needs them stored")
    if problem.spec.addressing.is_sorted and has_atomic and xla_combines_runs(layout):
        return Verdict(False, "XLA too combines sorted rows in registers, and fuses with its neighbours")
    if method == RUNS:
        return Verdict(True, "sorted rows combine in registers, where XLA's atomics would collide")
    if ATOMICS not in _methods(problem) and row_bytes >= WIDE_ROW_BYTES:
        return Verdict(
            True, "XLA has no single atomic for this reduction, and the rows are wide enough to sort"
        )
    return Verdict(False, "XLA's atomics do as well, and fuse with their neighbours")


def _scatter_family(problem: Problem[Nest], tiles: Tiles) -> Family:
    in_runs = Family.RUNS_OF_PAIRS if problem.spec.reduction.leader else Family.RUNS
    return {STORES: Family.STORES, ATOMICS: Family.ATOMICS}.get(tiles.method, in_runs)


def _gather_tilings(problem: Problem[Nest], gpu: Gpu) -> list[Tiles]:
    return copy_tilings(keyed_rows(problem), "loads")


GATHER = Kernel(
    tilings_unless(_declines, _gather_tilings),
    lambda problem, gpu: Verdict(False, "XLA fuses a gather with its neighbours"),
    launches.gather,
    lambda *_: Family.GATHER,
)
SCATTER = Kernel(
    tilings_unless(_declines, scatter_tilings), _scatter_verdict, launches.scatter, _scatter_family
)
