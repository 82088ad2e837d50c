"""Launch the kernels that gather, combine and reduce."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._backends.common.nest_layout import Access, ProductLayout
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
from jaxops._backends.triton.rows.layout import KeyedRows, rows_by_key
from jaxops._backends.triton.source import of_loaded_factors, reducer
from jaxops._backends.triton.sparse.outer import columns_last, outer_axes
from jaxops._backends.triton.sparse.tiling import ProductTiles
from jaxops._core.arrays import cast, ceil_div
from jaxops._core.operation import Problem
from jaxops._ir.body import Body
from jaxops._ir.nest import Nest
from jaxops._ir.reductions import ADD
from jaxops._ir.types import ArrayType

LONGEST_FLOAT32_SUM = 1 << 11  # in one register


class Rule(NamedTuple):
    """How terms make a result."""

    reducer: Any
    identity: Any
    dtype: Any  # in which a row's terms are reduced


class Products(NamedTuple):
    factors: tuple[Access, ...]
    indices: tuple[Access, ...]
    length: int
    width: int
    depth: int
    depth_tile: int
    body: Any
    rule: Rule
    total: Any


def rule_of(spec: Nest, total: np.dtype, depth: int) -> Rule:
    """`depth` is how many terms one register takes."""
    # Small terms that follow a large one would be lost.
    drifts = total == jnp.float32 and spec.reduction is ADD and depth > LONGEST_FLOAT32_SUM
    identity = spec.reduction.identity(spec.dtype).astype(total).item()
    return Rule(reducer(spec.reduction), identity, triton_dtype(np.dtype("float64") if drifts else total))


def scatter_layout(layout: ProductLayout) -> KeyedRows:
    """That of the scatter that the rows would take part in, were they stored."""
    problem, nest = layout.problem, layout.problem.spec
    addressing = nest.place(nest.output, layout.axes.row)
    itemsize = max(dtype.itemsize for dtype in problem.dtypes[: len(nest.factors)] or [nest.dtype])
    return rows_by_key(nest, layout.sizes, addressing, addressing.read, itemsize)


def run_products(
    problem: Problem[Nest], tiles: ProductTiles, launcher: Launcher, *operands: Any
) -> jax.Array:
    from jaxops._backends.triton.sparse import kernels

    spec = problem.spec
    layout, cut = ProductLayout(problem), tiles.cut
    outer, (factors, indices, orders) = outer_axes(layout), spec.unpack(operands)
    axes = outer or layout.axes
    length, width, depth, _ = axes.counts
    factors, accesses = columns_last(axes, factors) if outer else (factors, [*map(axes.access, spec.factors)])
    blank = loadable(jnp.full(problem.result.shape, spec.reduction.identity(spec.dtype)))
    arrays, total = (tuple(map(loadable, factors)), tuple(indices)), total_dtype(blank.dtype)
    body = of_loaded_factors(Body.product(len(factors), total) if spec.is_product else spec.body.plain)
    rule = rule_of(spec, total, ceil_div(depth, tiles.depth))
    products = Products(
        tuple(accesses), axes.indices, length, width, depth, tiles.depth, body, rule, triton_dtype(total)
    )
    # A score must be rounded before its reference is subtracted, as it was when that was found.
    fuses = spec.reduction is not ADD or spec.is_product
    if tiles.method == STORES:
        constants = {
            "OUT": axes.access(spec.output),
            "P": products,
            "TILE": Tile(width, cut.rows, cut.columns),
        }
        outputs = (ArrayType(blank.shape, blank.dtype),)
        programs = axes.size(axes.batch) * cut.programs(length, width)
        launch = Launch(kernels.jaxops_products, programs, outputs, constants, cut.warps, fuses=fuses)
        return cast(launcher(launch, [arrays])[0], spec.dtype)
    scattering = Scattering(spec, scatter_layout(layout), cut, launcher)
    source = Source(arrays, products, kernels.computed_rows, total, fuses)
    if tiles.method == ATOMICS:
        return cast(scattering.with_atomics(blank, source, layout.ordering.keys(indices)), spec.dtype)
    return cast(scattering.by_runs(blank, source, *layout.ordering.in_order(indices, orders)), spec.dtype)
