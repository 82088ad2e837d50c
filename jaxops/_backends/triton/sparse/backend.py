"""When the Triton kernels serve a contraction with indices, and by which method."""

from typing import Any

import jax

from jaxops._backends.common.nest_layout import Axes, ProductLayout
from jaxops._backends.triton.launch import KERNEL_FLOATS, Launcher
from jaxops._backends.triton.limits import (
    DETERMINISTIC,
    ONLY_DETERMINISTIC,
    SMALLEST_BYTES,
    arithmetic_refusal,
    is_turing,
    must_repeat,
    size_refusal,
)
from jaxops._backends.triton.operations import lacking
from jaxops._backends.triton.rows.launches import ATOMICS, RUNS, SORTED_RUNS, STORES, total_dtype
from jaxops._backends.triton.sparse import tiling
from jaxops._backends.triton.sparse.functions import FEW_RESULTS, function_verdict, is_starved
from jaxops._backends.triton.sparse.grouped_launches import GroupedLayout, run_grouped
from jaxops._backends.triton.sparse.launches import run_products, scatter_layout
from jaxops._backends.triton.sparse.outer import outer_axes
from jaxops._backends.xla.at_once import CHUNK_ELEMENTS, gathered_elements
from jaxops._backends.xla.long_sums import sparse_bucket_length
from jaxops._backends.xla.shifted import through_matmul
from jaxops._core.backend import Family, Kernel, Verdict, tilings_unless
from jaxops._core.devices import Gpu
from jaxops._core.operation import Problem
from jaxops._core.precision import Arithmetic
from jaxops._ir.labels import volume
from jaxops._ir.nest import Nest
from jaxops._ir.patterns import grouping_of
from jaxops._ir.reductions import ADD
from jaxops._ops.index.keys import MOST_ENTRIES

# Under this many terms, XLA's fused reduction takes little longer than a kernel's launch and transposes.
FEWEST_OUTER_TERMS = 1 << 25


def grouped_layout(problem: Problem[Nest]) -> GroupedLayout | None:
    spec = problem.spec
    grouping = grouping_of(spec, problem.sizes)
    dtypes = (*problem.dtypes[: len(spec.factors)], spec.dtype)
    if grouping is None or any(dtype not in KERNEL_FLOATS for dtype in dtypes):
        return None
    layout = GroupedLayout(problem, grouping)
    fits = layout.ordering.length <= MOST_ENTRIES and layout.ordering.space.is_representable
    return layout if fits and isinstance(layout.arithmetic, Arithmetic) else None


def declines(problem: Problem[Nest], gpu: Gpu) -> str | None:
    if refusal := arithmetic_refusal(problem, gpu, has_dot=grouped_layout(problem) is not None):
        return refusal
    if not problem.spec.is_product and (operation := lacking(problem.spec.body.plain)):
        return f"the kernels have no {operation}"
    layout = ProductLayout(problem)
    axes = outer_axes(layout) or layout.axes
    return size_refusal(layout.ordering.space, *axes.counts)


def _grouped_method(layout: GroupedLayout) -> str:
    spec = layout.problem.spec
    if layout.grouping.matrix == layout.output:
        return tiling.MATRICES
    if all(x in spec.output or layout.axes.sizes[x] == 1 for x in (*layout.axes.row, *layout.axes.batch)):
        return tiling.ROWS_BY_STORES
    # Atomics add row after row, so they would drift wherever XLA needs buckets.
    is_long = sparse_bucket_length(spec, layout.problem.sizes) is not None
    return tiling.ROWS_BY_SORTING if is_long or must_repeat(layout.problem) else tiling.ROWS_BY_ATOMICS


def _tilings(problem: Problem[Nest], gpu: Gpu) -> list[Any]:
    if grouped := grouped_layout(problem):
        arithmetic = grouped.arithmetic
        assert isinstance(arithmetic, Arithmetic)
        itemsize, method = max(dtype.itemsize for dtype in grouped.factor_dtypes), _grouped_method(grouped)
        return tiling.grouped_tilings(grouped.axes, grouped.grouping, method, arithmetic, itemsize, gpu)
    layout, words = ProductLayout(problem), total_dtype(problem.spec.body.dtype).itemsize // 4
    if outer := outer_axes(layout):
        return tiling.outer_tilings(outer, words, gpu)
    if not layout.rows_meet:
        return tiling.store_tilings(layout, words)
    methods = [RUNS]
    if layout.ordering.needs_sort:
        methods = [SORTED_RUNS] if must_repeat(problem) else [ATOMICS, SORTED_RUNS]
    places = scatter_layout(layout)
    return [
        tiles for method in methods for tiles in tiling.scatter_tilings(layout, places, method, words, gpu)
    ]


def _grouped_verdict(layout: GroupedLayout) -> Verdict:
    spec, axes = layout.problem.spec, layout.axes
    if axes.size((*spec.entries, *spec.window)) <= CHUNK_ELEMENTS:
        return Verdict(False, "so few products cost less than sorting the rows by their matrix")
    assert isinstance(layout.arithmetic, Arithmetic)
    widths = (
        tiling.load_bytes(axes, spec.tensors[at], dtype.itemsize)
        for at, dtype in zip(layout.factors, layout.factor_dtypes)
    )
    # XLA's repeatable sum costs more than a slow kernel does.
    if not (must_repeat(layout.problem) and spec.scatters):
        if not layout.arithmetic.on_tensor_cores:
            return Verdict(False, "at this precision the kernel has no tensor cores, and XLA has cuBLAS")
        if min(widths) < 4:
            return Verdict(False, "its rows are not aligned, so the kernel would load 2 bytes at a time")
    return Verdict(True, "rows that share a matrix go through tensor cores, with no copy of them")


def _outer_verdict(axes: Axes, tiles: tiling.ProductTiles, gpu: Gpu) -> Verdict:
    length, width, depth, batch = axes.counts
    if length * width * depth * batch < FEWEST_OUTER_TERMS:
        return Verdict(False, "so few terms cost less than a kernel's launch and transposes")
    if min(length, width, depth) < 32 or batch * tiles.cut.programs(length, width) < gpu.cores:
        return Verdict(False, "its tiles would be too small or too few, and XLA splits a long reduction")
    return Verdict(True, "a tile's terms share their loads, where XLA loads for each term")


def _function_verdict(layout: ProductLayout, tiles: tiling.ProductTiles, gpu: Gpu) -> Verdict:
    length, width, depth, _ = layout.axes.counts
    warps = tiles.cut.programs(length, width) * tiles.cut.warps
    return FEW_RESULTS if is_starved(warps, depth // tiles.depth, gpu) else function_verdict(layout.problem)


def _verdict(problem: Problem[Nest], gpu: Gpu) -> Verdict:
    spec = problem.spec
    sizes = problem.sizes
    if is_turing(gpu) and not (must_repeat(problem) and spec.scatters):
        return ONLY_DETERMINISTIC
    if grouped := grouped_layout(problem):
        return _grouped_verdict(grouped)
    tiles = _tilings(problem, gpu)[0]
    if outer := outer_axes(layout := ProductLayout(problem)):
        return _outer_verdict(outer, tiles, gpu)
    if spec.reduction is ADD and not spec.is_product and not spec.scatters:
        return _function_verdict(layout, tiles, gpu)
    method = tiles.method
    if method == STORES:
        if spec.pools and gathered_elements(spec, sizes) * spec.dtype.itemsize >= SMALLEST_BYTES:
            return Verdict(True, "XLA would store the gathered rows before it sums them")
        return Verdict(False, "no rows are combined, and XLA fuses the gathers into the sum")
    if must_repeat(problem) and spec.scatters:
        return DETERMINISTIC
    scattered = volume(spec.reach(spec.output), sizes)
    if scattered * spec.dtype.itemsize < SMALLEST_BYTES:
        return Verdict(False, f"under {SMALLEST_BYTES >> 20} MiB of rows, launches cost more than atomics")
    if any(at < len(spec.factors) and problem.operands[at].size >= scattered for at in problem.computed):
        return Verdict(False, "XLA computes the rows inside its scatter, where a kernel needs them stored")
    if method == RUNS:
        return Verdict(True, "rows in order combine in registers, where XLA's atomics would collide")
    return Verdict(
        False, "XLA fuses it into one kernel with atomics; .prepare() the one-hot to do without them"
    )


def _run(problem: Problem[Nest], tiles: Any, launcher: Launcher, *operands: jax.Array) -> jax.Array:
    if isinstance(tiles, tiling.GroupedTiles) and (grouped := grouped_layout(problem)):
        return run_grouped(grouped, tiles, launcher, *operands)
    return through_matmul(problem, operands, lambda: run_products(problem, tiles, launcher, *operands))


def _family(problem: Problem[Nest], tiles: Any) -> Family:
    if isinstance(tiles, tiling.GroupedTiles):
        return Family.GROUPED_MATRICES if tiles.method == tiling.MATRICES else Family.GROUPED_ROWS
    return {STORES: Family.TERMS_STORED, ATOMICS: Family.TERMS_BY_ATOMICS}.get(
        tiles.method, Family.TERMS_IN_RUNS
    )


KERNEL = Kernel(tilings_unless(declines, _tilings), _verdict, _run, _family)
