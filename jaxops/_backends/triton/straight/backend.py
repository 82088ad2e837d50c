"""When straight-line code serves a nest, and by which method."""

import jax.numpy as jnp

from jaxops._backends.common.nest_layout import ProductLayout
from jaxops._backends.common.results import each_result
from jaxops._backends.triton.limits import (
    DETERMINISTIC,
    ONLY_DETERMINISTIC,
    is_turing,
    must_repeat,
)
from jaxops._backends.triton.operations import lacking
from jaxops._backends.triton.rows.launches import ATOMICS, RUNS, SORTED_RUNS, STORES
from jaxops._backends.triton.sparse.backend import declines, grouped_layout
from jaxops._backends.triton.sparse.functions import FEW_RESULTS, function_verdict, is_starved
from jaxops._backends.triton.sparse.outer import outer_axes
from jaxops._backends.triton.straight.launches import BY_ATOMICS, RUNS_BY_ATOMICS, run_straight
from jaxops._backends.triton.straight.layout import StraightLayout
from jaxops._backends.triton.straight.tiling import StraightTiles, tilings_of
from jaxops._core.arrays import ceil_div
from jaxops._core.backend import Family, Kernel, Verdict, tilings_unless
from jaxops._core.devices import Gpu
from jaxops._core.operation import Problem
from jaxops._ir.nest import PART, Nest
from jaxops._ir.reductions import ADD


def _has_table(layout: StraightLayout) -> bool:
    return len(layout.axes.spec.indices) < len(layout.problem.spec.indices)


def serves(problem: Problem[Nest]) -> bool:
    """Not work that is shaped like a matmul: the loads that its tiles share are worth more."""
    nest, layout = problem.spec, StraightLayout(problem)
    # One light kernel scatters a function, where the kernels for products would need three.
    scatters_a_function = nest.scatters and nest.reduction is ADD and not nest.is_product
    is_wanted = scatters_a_function or PART in nest.output or _has_table(layout)
    if not (is_wanted and jnp.issubdtype(nest.dtype, jnp.floating) and layout.written.reads):
        return False
    is_matmul = grouped_layout(problem) or outer_axes(ProductLayout(each_result(problem)[0]))
    return not (is_matmul or lacking(layout.axes.spec.body))


def _methods(layout: StraightLayout) -> list[str]:
    rest = layout.written.rest
    if not layout.rest.rows_meet:
        return [STORES]
    by_atomics, in_order = (
        (ATOMICS, SORTED_RUNS) if layout.rest.ordering.needs_sort else (RUNS_BY_ATOMICS, RUNS)
    )
    # With no index in the output, every chunk's atomics would meet at the same few places.
    has_atomics = rest.spec.reduction is ADD and rest.spec.scatters and not must_repeat(rest)
    return [by_atomics, in_order] if has_atomics else [in_order]


def _tilings(problem: Problem[Nest], gpu: Gpu) -> list[StraightTiles]:
    layout = StraightLayout(problem)
    return [x for method in _methods(layout) for x in tilings_of(layout, method, method in BY_ATOMICS, gpu)]


def _verdict(problem: Problem[Nest], gpu: Gpu) -> Verdict:
    layout, tiles = StraightLayout(problem), _tilings(problem, gpu)[0]
    if must_repeat(problem) and problem.spec.scatters:
        return DETERMINISTIC
    if is_turing(gpu):
        return ONLY_DETERMINISTIC
    axes = layout.axes
    warps = tiles.programs(axes.size(axes.row), axes.size(axes.column))
    if is_starved(warps, ceil_div(axes.size(axes.depth), tiles.terms), gpu):
        return FEW_RESULTS
    if _has_table(layout):
        return Verdict(True, "its constant indices are compiled in, where XLA would gather rows for each")
    return function_verdict(problem)


def _family(problem: Problem[Nest], tiles: StraightTiles) -> Family:
    meeting = Family.STRAIGHT_BY_ATOMICS if tiles.method in BY_ATOMICS else Family.STRAIGHT_IN_RUNS
    return Family.STRAIGHT_STORED if tiles.method == STORES else meeting


KERNEL = Kernel(
    tilings_unless(lambda problem, gpu: declines(StraightLayout(problem).written.rest, gpu), _tilings),
    _verdict,
    run_straight,
    _family,
)
