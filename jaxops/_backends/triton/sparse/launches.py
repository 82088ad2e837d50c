"""Launch the kernels that gather, combine and reduce."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._backends.triton.launch import Launch, Launcher, triton_dtype
from jaxops._backends.triton.rows.launches import (
    ATOMICS,
    STORES,
    Scattering,
    Source,
    Tile,
    loadable,
    total_dtype,
)
from jaxops._backends.triton.sparse.outer import columns_last, outer_axes
from jaxops._backends.triton.sparse.packing import packed
from jaxops._backends.triton.sparse.tiling import ProductTiles
from jaxops._core.arrays import ArrayType, accumulator_dtype, cast
from jaxops._core.labels import Term
from jaxops._core.operation import Problem
from jaxops._core.reductions import EXP
from jaxops._ops.index.layout import Layout, layout_of
from jaxops._ops.index.spec import Scatter
from jaxops._ops.sparse.layout import Access, ProductLayout
from jaxops._ops.sparse.scored import Scored, Weighted
from jaxops._ops.sparse.spec import Sparse


class Rule(NamedTuple):
    """How factors make a term, and terms a result. A plain product is a score of all its factors."""

    combine: str
    scores: int
    weight: str  # "none", "exp" or "tie"
    reduction: str
    identity: Any
    dtype: Any  # of the factors, once loaded


class Products(NamedTuple):
    factors: tuple[Access, ...]
    indices: tuple[Access, ...]
    length: int
    width: int
    depth: int
    depth_tile: int
    rule: Rule


def term_dtype(problem: Problem[Sparse]) -> np.dtype:
    spec = problem.spec
    if not isinstance(spec, Scored):
        return total_dtype(spec.dtype)
    if not jnp.issubdtype(spec.dtype, jnp.floating):  # a score wraps before it is compared
        return spec.dtype if spec.dtype.kind in "iu" else np.dtype("int8")
    return jnp.result_type(*map(accumulator_dtype, (spec.dtype, *problem.dtypes[: len(spec.factors)])))


def _rule(problem: Problem[Sparse], total: np.dtype) -> Rule:
    spec = problem.spec
    if not isinstance(spec, Scored):
        return Rule("mul", len(spec.factors), "none", "add", 0, triton_dtype(total))
    weight = "none" if not isinstance(spec, Weighted) else "exp" if spec.judge is EXP else "tie"
    identity, dtype = spec.reduction.identity(spec.dtype).astype(total), triton_dtype(term_dtype(problem))
    return Rule(spec.combine.name, spec.scores, weight, spec.reduction.name, identity.item(), dtype)


def _unfused(launcher: Launcher, launch: Launch, inputs: Sequence[Any]) -> Sequence[jax.Array]:
    """A score must be rounded before its reference is subtracted, as it was when that was found."""
    return launcher(dataclasses.replace(launch, fuses=False), inputs)


def as_scatter(layout: ProductLayout) -> tuple[Scatter, Layout]:
    """The sum that the rows would take part in, were they stored."""
    problem, rows = layout.problem, layout.axes.row
    addressing = problem.spec.addressing(problem.spec.output, rows)
    scatter = Scatter(addressing, addressing.read, problem.spec.reduction, blank=True)

    def labelled(term: Term) -> ArrayType:
        widest = max(
            problem.dtypes[: len(problem.spec.factors)] or [problem.spec.dtype], key=lambda d: d.itemsize
        )
        return ArrayType(tuple(layout.sizes[label] for label in term), widest)

    types = tuple(map(labelled, scatter.inputs))
    return scatter, layout_of(problem.part(scatter, types))


def run_products(
    problem: Problem[Sparse], tiles: ProductTiles, launcher: Launcher, *operands: Any
) -> jax.Array:
    from jaxops._backends.triton.sparse import kernels

    spec = problem.spec
    layout, cut = ProductLayout(problem), tiles.cut
    outer, (factors, indices, orders) = outer_axes(layout), spec.unpack(operands)
    axes = outer or layout.axes
    length, width, depth = map(axes.size, (axes.row, axes.column, axes.depth))
    factors, accesses = columns_last(axes, factors) if outer else (factors, [*map(axes.access, spec.factors)])
    data, chosen = packed(factors, accesses), packed(indices, axes.indices)
    blank = loadable(jnp.full(problem.result.shape, spec.reduction.identity(spec.dtype)))
    arrays, total = (*data.buffers, *chosen.buffers), total_dtype(blank.dtype)
    products = Products(
        data.accesses, chosen.accesses, length, width, depth, tiles.depth, _rule(problem, total)
    )
    if isinstance(spec, Weighted):
        launcher = functools.partial(_unfused, launcher)
    if tiles.method == STORES:
        constants = {
            "OUT": axes.access(spec.output),
            "VALUES": products,
            "TILE": Tile(width, cut.rows, cut.columns),
            "TOTAL": triton_dtype(total),
        }
        outputs = (ArrayType(blank.shape, blank.dtype),)
        programs = axes.size(axes.batch) * cut.programs(length, width)
        launch = Launch(kernels.jaxops_products, programs, outputs, constants, cut.warps)
        return cast(launcher(launch, arrays)[0], spec.dtype)
    scattering = Scattering(*as_scatter(layout), cut, launcher)
    if tiles.method == ATOMICS:
        source = Source(arrays, products, kernels.sums_of_products, kernels.jaxops_products_atomic)
        return cast(scattering.with_atomics(blank, source, layout.ordering.keys(indices)), spec.dtype)
    source = Source(arrays, products, kernels.sums_of_products, kernels.jaxops_products_sorted)
    return cast(scattering.by_runs(blank, source, *layout.ordering.in_order(indices, orders)), spec.dtype)
