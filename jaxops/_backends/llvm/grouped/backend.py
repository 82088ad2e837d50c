"""Which one-hot contractions the grouped kernels serve, when "auto" takes them, and how they are launched."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._backends.llvm.dense.backend import DTYPES
from jaxops._backends.llvm.grouped.describe import GroupedOperands
from jaxops._backends.llvm.grouped.work import RIGHT, SCORE, GroupedWork
from jaxops._backends.llvm.rows import backend as rows
from jaxops._backends.llvm.tables import Launcher, sorted_table
from jaxops._backends.llvm.toolchain import TOO_SMALL, processor
from jaxops._backends.xla.sparse import contract
from jaxops._core.arrays import align, cast, sum_to
from jaxops._core.backend import Verdict
from jaxops._core.operation import Problem
from jaxops._ir.body import Body
from jaxops._ir.nest import Nest
from jaxops._ir.patterns import grouping_of

MOST_COUNTED = 2**31 - 2  # rows are numbered and sorted in int32
# With fewer, XLA gathers a matrix for each row, which is as quick as a kernel and quicker to compile.
FEWEST_PRODUCTS = 1 << 15


def _layout(problem: Problem[Nest]) -> GroupedOperands | None:
    """None where the row kernels must serve."""
    spec = problem.spec
    sizes, dtypes = spec.sizes(problem.operands), [*problem.dtypes[: len(spec.factors)], spec.dtype]
    if (
        (grouping := grouping_of(spec, sizes)) is None
        or any(dtype.name not in DTYPES for dtype in dtypes)
        or (any(dtype.name == "float16" for dtype in dtypes) and not processor().converts_float16)
        or (any(dtype.kind == "c" for dtype in dtypes) and spec.dtype.kind != "c")
        or not (isinstance(spec.precision, tuple) or spec.precision == lax.DotAlgorithmPreset.DEFAULT)
    ):
        return None
    layout = GroupedOperands(problem, grouping)
    work, scales = layout.work, (problem.operands[at].size for at in layout.scales)
    counts = (work.rows + work.targets, work.lefts, work.rights, *scales, *sizes.values())
    return layout if max(counts) <= MOST_COUNTED else None


def work_of(problem: Problem[Nest]) -> GroupedWork | None:
    return layout.work if (layout := _layout(problem)) else None


def verdict(problem: Problem[Nest], work: GroupedWork) -> Verdict:
    if work.products <= FEWEST_PRODUCTS:
        return TOO_SMALL
    return Verdict(True, "rows that share a matrix are gathered, multiplied and summed in one pass")


def _from_scores(layout: GroupedOperands, launch: Launcher, scores: jax.Array, *operands: Any) -> jax.Array:
    """What is left is a contraction of one number for each row."""
    problem, spec = layout.problem, layout.problem.spec
    if not layout.scales and not spec.scatters:
        return cast(sum_to(scores, layout.rows, spec.output), spec.dtype)
    terms = (layout.rows, *(spec.factors[at] for at in layout.scales))
    rest = dataclasses.replace(spec, factors=terms, body=Body.product(len(terms), spec.body.dtype))
    arrays = [scores, *(operands[at] for at in layout.scales), *operands[layout.output :]]
    part = problem.part(rest, arrays)
    if isinstance(tilings := rows.tilings(part), str):
        return contract(part, *arrays)
    return rows.run(part, tilings[0], launch, *arrays)


def run(problem: Problem[Nest], work: GroupedWork, launch: Launcher, *operands: Any) -> jax.Array:
    layout, spec = _layout(problem), problem.spec
    assert layout is not None
    factors, indices, orders = spec.unpack(operands)
    arrays = layout.operands(factors, indices)
    if not work.pooled:
        keys = arrays["right_row" if work.form == RIGHT else "group"]
        order = None if layout.ordering.needs_sort else layout.ordering.known_order(orders)
        arrays["table"] = sorted_table(launch, keys, work.targets, order)

    def launched(shape: Any, dtype: Any) -> jax.Array:
        chosen = (arrays[name] for name in work.operands)
        return launch(work, jax.ShapeDtypeStruct(shape, dtype), *chosen)

    if work.form == SCORE:
        scores = jnp.where(arrays["group"] >= 0, launched([work.rows], work.total), 0)
        return _from_scores(layout, launch, scores.reshape(layout.shape(layout.rows)), *operands)
    labels = layout.labels(work.form)
    return align(launched(layout.shape(labels), spec.dtype), labels, spec.output)
