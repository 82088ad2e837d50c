"""Launch the row kernels for gathers, scatters, softmax and one-hot contractions."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._backends.llvm.rows import verdicts
from jaxops._backends.llvm.rows.describe import (
    gather_work,
    moved_dtype,
    read_indices,
    scatter_space,
    scatter_work,
    softmax_work,
    sparse_work,
)
from jaxops._backends.llvm.rows.hoisting import hoisted
from jaxops._backends.llvm.rows.layout import row_layout
from jaxops._backends.llvm.rows.sinks import plans
from jaxops._backends.llvm.rows.work import Array, Work, extent
from jaxops._backends.xla.shifted import through_matmul
from jaxops._core.arrays import cast
from jaxops._core.backend import Kernel
from jaxops._core.devices import Cpu
from jaxops._core.operation import Problem
from jaxops._core.options import Options
from jaxops._core.reductions import UPDATE
from jaxops._ops.index.bits import narrowed_onto
from jaxops._ops.index.compact import Compact, are_few
from jaxops._ops.index.keys import KeySpace
from jaxops._ops.index.primitive import Places
from jaxops._ops.index.softmax import Softmax
from jaxops._ops.index.spec import Gather, Scatter
from jaxops._ops.sparse.ordering import Ordering
from jaxops._ops.sparse.spec import Sparse

Launcher = Callable[..., jax.Array]


def _converted(operands: Sequence[Any], arrays: Sequence[Array]) -> list[Any]:
    return [cast(operand, jnp.dtype(array.dtype)) for operand, array in zip(operands, arrays)]


def _wrapped(problem: Problem, operands: Sequence[Any], but: Sequence[int]) -> tuple[list[Any], list[int]]:
    """The operands with XLA wrapping all `but` some, and what the kernel must add in those."""
    wraps = problem.wraps or [0] * len(operands)
    pairs = enumerate(zip(operands, wraps))
    return [jnp.where(x < 0, x + n, x) if n and at not in but else x for at, (x, n) in pairs], [
        wraps[at] for at in but
    ]


def _launch(
    problem: Problem, work: Work, launch: Launcher, dtype: Any, *operands: Any, narrows: bool = True
) -> jax.Array:
    like = jax.ShapeDtypeStruct(problem.result.shape, dtype)
    result = launch(f"rows {work.text()}", like, *operands, in_place=work.in_place)
    return cast(result, problem.result.dtype) if narrows else result


def sorted_table(
    launch: Launcher, keys: jax.Array, count: int, order: Any = None, wrap: int = 0
) -> jax.Array:
    """A call of its own, so that XLA shares it among the operations that have the same keys."""
    description = json.dumps([keys.size, count, wrap, order is not None])
    table = jax.ShapeDtypeStruct((count + 1 + keys.size,), "int32")
    return launch(f"sort {description}", table, keys, *[order] * (order is not None))


def _keys(space: KeySpace, indices: Sequence[Any], order: Any) -> jax.Array:
    """Wide indices are clipped, or one that is out of range could wrap into it."""
    narrow = [jnp.clip(cast(x, jnp.int64), -1, 2**31 - 1) if x.dtype.itemsize == 8 else x for x in indices]
    return space.keys(narrow, order)


def entry_keys(ordering: Ordering, indices: Sequence[Any]) -> jax.Array:
    return _keys(ordering.space, ordering.spec.indices_of(ordering.term, indices), ordering.entries)


def entry_table(
    launch: Launcher, ordering: Ordering, indices: Sequence[Any], orders: Sequence[Any]
) -> jax.Array:
    """The table of a step's entries. A known order is only checked."""
    order = None if ordering.needs_sort else ordering.known_order(orders)
    return sorted_table(launch, entry_keys(ordering, indices), ordering.space.count, order)


def _gather(problem: Problem[Gather], work: Work, launch: Launcher, *operands: Any) -> jax.Array:
    (x, *indices), wraps = _wrapped(problem, operands, range(1, len(operands)))
    work = work._replace(indices=[index._replace(wrap=wrap) for index, wrap in zip(work.indices, wraps)])
    x = cast(x, moved_dtype(x.dtype))
    return _launch(problem, work, launch, x.dtype, x, *_converted(indices, work.indices))


def _scatter_few(problem: Problem[Scatter], launch: Launcher, *operands: Any) -> jax.Array:
    """The kernel visits every place, so it gets only those that are touched."""
    (x, updates, *indices), _ = _wrapped(problem, operands, ())
    compact = Compact.of(Places(problem.spec.addressing, indices, Options()), x)
    x, rows = compact.take_out(x)
    operands = (rows, updates, *compact.inner.indices)
    part = problem.part(dataclasses.replace(problem.spec, addressing=compact.inner.addressing), operands)
    return compact.put_back(x, _scatter(part, scatter_work(part), launch, *operands))


def _scatter(problem: Problem[Scatter], work: Work, launch: Launcher, *operands: Any) -> jax.Array:
    spec, space = problem.spec, scatter_space(problem)
    if work.in_place and not spec.blank and are_few(spec.addressing, operands[0], operands[2:]):
        return _scatter_few(problem, launch, *operands)
    index_is_key = len(space.axes) == 1 and spec.addressing.picking == 1 and operands[2].dtype == jnp.int32
    (x, updates, *indices), wraps = _wrapped(problem, operands, [2] * index_is_key)
    if spec.reduction is UPDATE:
        x, updates = (cast(array, moved_dtype(x.dtype)) for array in (x, cast(updates, x.dtype)))
    else:
        x, updates = _converted([x, updates], [work.result, *work.factors])
    keys = _keys(space, indices, space.entries)
    if work.copies:
        work = work._replace(key_wrap=sum(wraps))
    else:
        order = indices[-1].ravel() if spec.addressing.has_order else None
        keys = sorted_table(launch, keys, extent(work.targets), order, sum(wraps))
    result = _launch(problem, work, launch, x.dtype, updates, keys, *[x] * work.keeps_old, narrows=spec.blank)
    return result if spec.blank else narrowed_onto(operands[0], result)


def _softmax(
    problem: Problem[Softmax], work: Work, launch: Launcher, state: Any, values: Any, *indices: Any
) -> jax.Array:
    arrays = _converted([values, state, state, *indices], [*work.factors, *work.indices])
    return _launch(problem, work, launch, work.result.dtype, *arrays)


def _sparse(problem: Problem[Sparse], work: Work, launch: Launcher, *operands: Any) -> jax.Array:
    (factors, indices, orders), (gathers, rest) = problem.spec.unpack(operands), hoisted(problem)
    for at, gather in gathers.items():
        own = problem.spec.indices_of(problem.spec.factors[at], indices)
        factors[at] = _gather(gather, gather_work(gather), launch, factors[at], *own)
    ordering = (layout := row_layout(rest)).ordering
    arrays = _converted([*factors, *(indices[at] for at in read_indices(rest.spec, layout))], work.arrays)
    if work.targets is not None:
        arrays.append(
            entry_keys(ordering, indices) if work.copies else entry_table(launch, ordering, indices, orders)
        )
    if work.surveyed:  # a score is NaN only if an operand is, or if infinities of both signs meet
        arrays.append(cast(jnp.isnan(sum(x.sum(dtype=work.total) for x in arrays[:2])), jnp.int32))
    return through_matmul(
        problem, operands, lambda: _launch(problem, work, launch, work.result.dtype, *arrays)
    )


def _plans_of(describe: Callable[[Problem], Work]) -> Callable[[Problem, Cpu], list[Work] | str]:
    return lambda problem, cpu: plans(describe(problem))


KERNELS: dict[str, Kernel[Any, Work, Cpu]] = {
    "gather": Kernel(_plans_of(gather_work), verdicts.gather, _gather, wraps_indices=True),
    "scatter": Kernel(_plans_of(scatter_work), verdicts.scatter, _scatter, wraps_indices=True),
    "softmax": Kernel(_plans_of(softmax_work), verdicts.softmax, _softmax),
    "sparse_einsum": Kernel(_plans_of(sparse_work), verdicts.sparse, _sparse),
}
