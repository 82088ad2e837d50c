"""Launch the row kernels for a nest."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._backends.common.ordering import Ordering
from jaxops._backends.common.unrolling import unrolled
from jaxops._backends.common.wrapping import wrapped_first
from jaxops._backends.llvm.rows.describe import moved_dtype, read_indices, work_of
from jaxops._backends.llvm.rows.hoisting import hoisted
from jaxops._backends.llvm.rows.layout import row_layout
from jaxops._backends.llvm.rows.operations import lacking
from jaxops._backends.llvm.rows.sinks import plans
from jaxops._backends.llvm.rows.verdicts import verdict as verdict
from jaxops._backends.llvm.rows.work import Array, RowWork
from jaxops._backends.llvm.tables import Launcher, StartsOfPointers, sorted_table, table
from jaxops._backends.xla.shifted import through_matmul
from jaxops._core.arrays import cast
from jaxops._core.operation import Problem
from jaxops._core.options import Options
from jaxops._ir.nest import Nest, Old
from jaxops._ir.reductions import UPDATE
from jaxops._ops.index.bits import narrowed_onto
from jaxops._ops.index.compact import Compact, are_few
from jaxops._ops.index.primitive import Places


def _keys(ordering: Ordering, indices: Sequence[Any]) -> jax.Array:
    """Wide indices are clipped, or one that is out of range could wrap into it."""
    own = ordering.spec.indices_of(ordering.term, indices)
    narrow = [jnp.clip(cast(x, jnp.int64), -1, 2**31 - 1) if x.dtype.itemsize == 8 else x for x in own]
    return ordering.space.keys(narrow, ordering.entries)


def _handed_over(operand: Any, array: Array, moved: np.dtype | None = None) -> jax.Array:
    """What is only `moved` goes as it is, though the kernel takes it for integers."""
    return (
        cast(operand, jnp.dtype(array.dtype))
        if moved is None
        else cast(cast(operand, moved), moved_dtype(moved))
    )


def _scatter_few(problem: Problem[Nest], launch: Launcher, *operands: Any) -> jax.Array:
    """The kernel visits every place, so it gets only those that are touched."""
    nest = problem.spec
    compact = Compact.of(Places.of(nest, operands, Options()), operands[0])
    x, rows = compact.take_out(operands[0])
    part = problem.part(
        *(
            inner := compact.inner.scatter(
                rows, operands[1], nest.factors[0], nest.reduction, nest.old or Old.BLANK
            )
        )
    )
    return compact.put_back(x, run(part, work_of(part), launch, *inner[1]))


def _launch(problem: Problem[Nest], work: RowWork, launch: Launcher, given: Sequence[Any]) -> jax.Array:
    shape, written = problem.result.shape, unrolled(problem)
    problem, given = written.rest, written.operands(given)
    nest, layout = problem.spec, row_layout(problem, written.block)
    ordering, read = layout.ordering, read_indices(nest, layout)
    # The kernels wrap the indices that they read, and one that is a key as it stands.
    is_key = len(ordering.space.axes) == 1 and [x.dtype for x in nest.unpack(given)[1]] == [jnp.int32]
    key_wrap = sum(index.classes for index in nest.indices if index.wraps and is_key and layout.rows_meet)
    _, operands = wrapped_first(
        problem, given, but=nest.indices if is_key else [nest.indices[at] for at in read]
    )
    (factors, indices, orders), moved = (
        nest.unpack(operands),
        nest.dtype if nest.reduction is UPDATE else None,
    )
    arrays = [_handed_over(*pair, moved) for pair in zip(factors, work.factors)]
    arrays += [_handed_over(indices[at], array) for at, array in zip(read, work.indices)]
    if work.schedule.copies:
        arrays, work = [*arrays, _keys(ordering, indices)], work._replace(key_wrap=key_wrap)
    elif work.schedule.follows_pointers:
        pointers = cast(orders[ordering.pointed or 0], jnp.int32)
        arrays.append(
            table(launch, StartsOfPointers(len(pointers), ordering.length), len(pointers), pointers)
        )
    elif work.targets is not None:
        order = None if ordering.needs_sort else ordering.known_order(orders)
        arrays.append(sorted_table(launch, _keys(ordering, indices), ordering.space.count, order, key_wrap))
    if (
        work.schedule.has_nan_flag
    ):  # a score is NaN only if an operand is, or if infinities of both signs meet
        arrays.append(cast(jnp.isnan(sum(x.sum(dtype=work.total) for x in arrays[:2])), jnp.int32))
    if work.keeps_old:
        arrays.append(_handed_over(operands[0], work.result, moved))
    like = jax.ShapeDtypeStruct(shape, work.result.dtype if moved is None else moved_dtype(moved))
    result = launch(work, like, *arrays, in_place=work.in_place)
    return cast(result, nest.dtype) if nest.is_blank else narrowed_onto(operands[0], result)


def run(problem: Problem[Nest], work: RowWork, launch: Launcher, *operands: Any) -> jax.Array:
    nest, (gathers, rest) = problem.spec, hoisted(problem)
    indices, arrays = nest.unpack(operands)[1], list(operands)
    if not nest.is_blank and work.in_place and are_few(nest.addressing, operands[0], indices):
        return _scatter_few(problem, launch, *operands)
    for at, gather in gathers.items():
        arrays[at] = _launch(
            gather, work_of(gather), launch, [arrays[at], *nest.indices_of(nest.factors[at], indices)]
        )
    return through_matmul(problem, operands, lambda: _launch(rest, work, launch, arrays))


def tilings(problem: Problem[Nest]) -> list[RowWork] | str:
    nest = problem.spec
    if not (nest.old or nest.is_gather or nest.is_product) and (name := lacking(nest.body.plain)):
        return f"the kernels have no {name}"
    return plans(work_of(problem))
