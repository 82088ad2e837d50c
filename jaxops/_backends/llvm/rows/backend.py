"""Which gathers, scatters and one-hot contractions the row kernels serve, and how they are launched."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._backends.llvm.rows import verdicts
from jaxops._backends.llvm.rows.describe import (
    gather_work,
    moved_dtype,
    scatter_space,
    scatter_work,
    sparse_work,
)
from jaxops._backends.llvm.rows.work import Array, Work, extent
from jaxops._core.arrays import cast
from jaxops._core.backend import Kernel
from jaxops._core.devices import Cpu
from jaxops._core.operation import Problem
from jaxops._core.reductions import UPDATE
from jaxops._ops.index.spec import Gather, Scatter
from jaxops._ops.sparse.layout import ProductLayout
from jaxops._ops.sparse.spec import Sparse

Launcher = Callable[..., jax.Array]
MOST_ARRAYS = 12
MOST_ROWS = 2**31 - 2  # and targets, together; the sort counts in int32
LONGEST_SUM = 1 << 20  # of one row, which is added up in one run


def _plans(work: Work) -> list[Work] | str:
    if work.targets is not None and extent(work.rows) + extent(work.targets) > MOST_ROWS:
        return f"the kernel takes up to {MOST_ROWS:,} entries and places together"
    if extent(work.depth) > LONGEST_SUM:
        return f"the kernel sums up to {LONGEST_SUM:,} terms for one entry"
    if len(work.arrays) > MOST_ARRAYS:
        return f"a step has at most {MOST_ARRAYS - 1} operands"
    return [work]


def _moved_plans(problem: Problem, describe: Callable[[Problem], Work]) -> list[Work] | str:
    if problem.result.dtype.itemsize > 8:
        return "the kernel moves elements of up to 8 bytes"
    return _plans(describe(problem))


def _scatter_plans(problem: Problem[Scatter], cpu: Cpu) -> list[Work] | str:
    is_move = problem.spec.reduction is UPDATE
    return _moved_plans(problem, scatter_work) if is_move else _plans(scatter_work(problem))


def _converted(operands: Sequence[Any], arrays: Sequence[Array]) -> list[Any]:
    return [cast(operand, jnp.dtype(array.dtype)) for operand, array in zip(operands, arrays)]


def _launch(problem: Problem, work: Work, launch: Launcher, dtype: Any, *operands: Any) -> jax.Array:
    result = jax.ShapeDtypeStruct(problem.result.shape, dtype)
    return cast(
        launch(f"rows {work.text()}", result, *operands, in_place=work.in_place), problem.result.dtype
    )


def _sorted(work: Work, keys: jax.Array, launch: Launcher) -> jax.Array:
    """A call of its own, so that XLA shares it among the operations that have the same keys."""
    targets = extent(work.targets or ())
    return launch(
        f"sort [{keys.size},{targets}]", jax.ShapeDtypeStruct((targets + 1 + keys.size,), "int32"), keys
    )


def _keys(space: Any, indices: Sequence[Any], order: Any) -> jax.Array:
    """Wide indices are clipped, or one that is out of range could wrap into it."""
    narrow = [jnp.clip(cast(x, jnp.int64), -1, 2**31 - 1) if x.dtype.itemsize == 8 else x for x in indices]
    return space.keys(narrow, order)


def _gather(problem: Problem[Gather], work: Work, launch: Launcher, x: Any, *indices: Any) -> jax.Array:
    x = cast(x, moved_dtype(x.dtype))
    return _launch(problem, work, launch, x.dtype, x, *_converted(indices, work.indices))


def _scatter(
    problem: Problem[Scatter], work: Work, launch: Launcher, x: Any, updates: Any, *indices: Any
) -> jax.Array:
    spec, space = problem.spec, scatter_space(problem)
    if spec.reduction is UPDATE:
        x, updates = (cast(array, moved_dtype(x.dtype)) for array in (x, cast(updates, x.dtype)))
    else:
        x, updates = _converted([x, updates], [work.result, *work.factors])
    table = _sorted(work, _keys(space, indices, space.entries), launch)
    return _launch(problem, work, launch, x.dtype, updates, table, *[x] * work.in_place)


def _sparse(problem: Problem[Sparse], work: Work, launch: Launcher, *operands: Any) -> jax.Array:
    spec, ordering = problem.spec, ProductLayout(problem).ordering
    factors, indices, _ = spec.unpack(operands)
    arrays = _converted([*factors, *indices], work.arrays)
    if work.targets is not None:
        keys = _keys(ordering.space, spec.indices_of(spec.output, indices), ordering.entries)
        arrays.append(_sorted(work, keys, launch))
    return _launch(problem, work, launch, work.result.dtype, *arrays)


KERNELS: dict[str, Kernel[Any, Work, Cpu]] = {
    "gather": Kernel(lambda problem, cpu: _moved_plans(problem, gather_work), verdicts.gather, _gather),
    "scatter": Kernel(_scatter_plans, verdicts.scatter, _scatter),
    "sparse_einsum": Kernel(lambda problem, cpu: _plans(sparse_work(problem)), verdicts.sparse, _sparse),
}
