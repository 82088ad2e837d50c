"""Launch the kernels that gather, combine and reduce."""

import dataclasses
import functools
import keyword
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._backends.common.nest_layout import Access, ProductLayout
from jaxops._backends.triton.launch import KERNEL_FLOATS, Launch, Launcher, triton_dtype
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
from jaxops._backends.triton.sparse.outer import columns_last, outer_axes
from jaxops._backends.triton.sparse.packing import packed
from jaxops._backends.triton.sparse.tiling import ProductTiles
from jaxops._core.arrays import cast, ceil_div
from jaxops._core.operation import Problem
from jaxops._ir.body import CONSTANT, Body, Op
from jaxops._ir.nest import Nest
from jaxops._ir.reductions import ADD
from jaxops._ir.types import ArrayType

LONGEST_FLOAT32_SUM = 1 << 11  # in one register


class Instruction(NamedTuple):
    """An operation of a body, in Triton's terms."""

    function: str  # of the module `operations`, unless it is an operand, a constant or a cast
    dtype: Any
    arguments: tuple[int, ...]
    number: Any  # an operand's position, or a constant's bits. Triton keeps the name `value` for itself.


class Rule(NamedTuple):
    """How factors make a term, and terms a result."""

    body: tuple[Instruction, ...]
    reduction: str
    identity: Any
    dtype: Any  # in which a row's terms are reduced


class Products(NamedTuple):
    factors: tuple[Access, ...]
    indices: tuple[Access, ...]
    length: int
    width: int
    depth: int
    depth_tile: int
    rule: Rule


def function_name(op: Op) -> str:
    return op.name + "_" * keyword.iskeyword(op.name)


def _held(dtype: np.dtype) -> Any:
    """Integers keep their width, since a term wraps before it is compared."""
    import triton.language as tl

    return (
        tl.int1
        if dtype == jnp.bool_
        else triton_dtype(dtype if dtype in KERNEL_FLOATS or dtype.kind in "iu" else np.dtype("int8"))
    )


def bits_of(number: Any) -> int:
    return int(number.view(f"uint{8 * number.itemsize}"))


def _instructions(spec: Nest, total: np.dtype) -> tuple[Instruction, ...]:
    body = Body.product(len(spec.factors), total) if spec.is_product else spec.body.plain
    return tuple(
        Instruction(
            function_name(op),
            _held(jnp.dtype(op.dtype)),
            op.arguments,
            bits_of(op.number) if op.name == CONSTANT else op.value or 0,
        )
        for op in body.ops
    )


def rule_of(spec: Nest, total: np.dtype, depth: int, body: tuple[Instruction, ...] = ()) -> Rule:
    """`depth` is how many terms one register takes."""
    # Small terms that follow a large one would be lost.
    drifts = total == jnp.float32 and spec.reduction is ADD and depth > LONGEST_FLOAT32_SUM
    identity = spec.reduction.identity(spec.dtype).astype(total).item()
    return Rule(body, spec.reduction.name, identity, triton_dtype(np.dtype("float64") if drifts else total))


def _unfused(launcher: Launcher, launch: Launch, inputs: Sequence[Any]) -> Sequence[jax.Array]:
    """A score must be rounded before its reference is subtracted, as it was when that was found."""
    return launcher(dataclasses.replace(launch, fuses=False), inputs)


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
    length, width, depth = map(axes.size, (axes.row, axes.column, axes.depth))
    factors, accesses = columns_last(axes, factors) if outer else (factors, [*map(axes.access, spec.factors)])
    data, chosen = packed(factors, accesses), packed(indices, axes.indices)
    blank = loadable(jnp.full(problem.result.shape, spec.reduction.identity(spec.dtype)))
    arrays, total = (*data.buffers, *chosen.buffers), total_dtype(blank.dtype)
    products = Products(
        data.accesses,
        chosen.accesses,
        length,
        width,
        depth,
        tiles.depth,
        rule_of(spec, total, ceil_div(depth, tiles.depth), _instructions(spec, total)),
    )
    if spec.reduction is ADD and not spec.is_product:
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
    scattering = Scattering(spec, scatter_layout(layout), cut, launcher)
    if tiles.method == ATOMICS:
        source = Source(arrays, products, kernels.sums_of_products, kernels.jaxops_products_atomic)
        return cast(scattering.with_atomics(blank, source, layout.ordering.keys(indices)), spec.dtype)
    source = Source(arrays, products, kernels.sums_of_products, kernels.jaxops_products_sorted)
    return cast(scattering.by_runs(blank, source, *layout.ordering.in_order(indices, orders)), spec.dtype)
