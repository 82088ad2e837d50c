"""Launch the kernels that gather, multiply and sum."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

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
from jaxops._backends.triton.sparse.packing import packed
from jaxops._backends.triton.sparse.tiling import ProductTiles
from jaxops._core.arrays import ArrayType, cast
from jaxops._core.labels import Term
from jaxops._core.operation import Problem
from jaxops._core.reductions import ADD
from jaxops._ops.index.layout import Layout, layout_of
from jaxops._ops.index.spec import Scatter
from jaxops._ops.sparse.layout import Access, ProductLayout
from jaxops._ops.sparse.spec import Sparse


class Products(NamedTuple):
    factors: tuple[Access, ...]
    indices: tuple[Access, ...]
    length: int
    width: int
    depth: int
    depth_tile: int


def as_scatter(layout: ProductLayout) -> tuple[Scatter, Layout]:
    """The sum that the rows would take part in, were they stored."""
    problem, rows = layout.problem, layout.axes.row
    addressing = problem.spec.addressing(problem.spec.output, rows)
    scatter = Scatter(addressing, addressing.read, ADD, blank=True)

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
    axes, (factors, indices, orders) = layout.axes, spec.unpack(operands)
    length, width, depth = map(axes.size, (axes.row, axes.column, axes.depth))
    data, chosen = packed(factors, list(map(axes.access, spec.factors))), packed(indices, axes.indices)
    products = Products(data.accesses, chosen.accesses, length, width, depth, tiles.depth)
    arrays, zeros = (*data.buffers, *chosen.buffers), loadable(jnp.zeros(*problem.result))
    if tiles.method == STORES:
        constants = {
            "OUT": axes.access(spec.output),
            "VALUES": products,
            "TILE": Tile(width, cut.rows, cut.columns),
            "TOTAL": triton_dtype(total_dtype(zeros.dtype)),
        }
        outputs = (ArrayType(zeros.shape, zeros.dtype),)
        launch = Launch(kernels.jaxops_products, cut.programs(length, width), outputs, constants, cut.warps)
        return cast(launcher(launch, arrays)[0], spec.dtype)
    scattering = Scattering(*as_scatter(layout), cut, launcher)
    if tiles.method == ATOMICS:
        source = Source(arrays, products, kernels.sums_of_products, kernels.jaxops_products_atomic)
        return cast(scattering.with_atomics(zeros, source, layout.ordering.keys(indices)), spec.dtype)
    source = Source(arrays, products, kernels.sums_of_products, kernels.jaxops_products_sorted)
    return cast(scattering.by_runs(zeros, source, *layout.ordering.in_order(indices, orders)), spec.dtype)
