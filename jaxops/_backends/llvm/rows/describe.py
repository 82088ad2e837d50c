"""Turn a gather, a scatter or a one-hot contraction into work for the row kernels."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._backends.llvm.rows.hoisting import hoisted, with_masked_lanes
from jaxops._backends.llvm.rows.layout import RowLayout, row_layout
from jaxops._backends.llvm.rows.tiling import dense_work
from jaxops._backends.llvm.rows.work import Array, Axis, Work, axes_along
from jaxops._backends.llvm.toolchain import processor
from jaxops._core.arrays import ArrayType, accumulator_dtype
from jaxops._core.labels import Label, Term, row_major_strides, volume
from jaxops._core.operation import Problem
from jaxops._core.reductions import ADD, EXP, UPDATE
from jaxops._ops.index.keys import KeySpace
from jaxops._ops.index.softmax import Softmax
from jaxops._ops.index.spec import PAIR, Addressing, Gather, Scatter, Slice
from jaxops._ops.sparse.scored import Scored, Weighted
from jaxops._ops.sparse.spec import Sparse

Strides = dict[Label, int]
X = 0  # among the operands


def index_dtype(dtype: np.dtype) -> np.dtype:
    """The kernels read signed indices. An unsigned one that turns negative was out of range before."""
    return np.dtype("int64" if dtype.itemsize == 8 else "int32")


def held_dtype(dtype: np.dtype) -> np.dtype:
    """What stands in for a dtype that the kernels do no arithmetic on."""
    if dtype.kind in "iuc" or dtype.name in ("bfloat16", "float32", "float64"):
        return dtype
    if jnp.issubdtype(dtype, jnp.floating):
        return dtype if dtype == np.float16 and processor().converts_float16 else np.dtype("float32")
    return np.dtype("int32")


def moved_dtype(dtype: np.dtype) -> np.dtype:
    """Elements of under a byte are packed in memory."""
    return held_dtype(dtype) if dtype != jnp.bool_ and jax.dtypes.itemsize_bits(dtype) < 8 else dtype


def _strides(term: Term, sizes: dict[Label, int]) -> Strides:
    return dict(zip(term, row_major_strides([sizes[label] for label in term])))


def _as_bits(dtype: np.dtype) -> str:
    return dtype.name if dtype == np.complex128 else f"uint{8 * dtype.itemsize}"


def _total_dtype(result: np.dtype, *operands: np.dtype) -> np.dtype:
    if not jnp.issubdtype(result, jnp.inexact):
        return result
    return np.result_type(
        *(accumulator_dtype(x) for x in (result, *operands) if jnp.issubdtype(x, jnp.inexact))
    )


def _factor_dtype(dtype: np.dtype, total: np.dtype) -> str:
    """Floats are widened as they are read. Anything else is converted first."""
    return (held_dtype(dtype) if jnp.issubdtype(dtype, jnp.inexact) and total.kind in "fc" else total).name


def _addressed(addressing: Addressing, shape: tuple[int, ...]) -> tuple[int, list[int], Strides]:
    """Where x starts, the step of each of its axes, and its strides by the labels that walk it."""
    start, steps = addressing.in_memory(shape)
    walked = {label: step for label, step in zip(addressing.walked, steps) if label is not None}
    return start, steps, walked


def _targets(space: KeySpace, steps: Any, arrays: int) -> list[Axis]:
    return [Axis(size, [0] * (arrays - 1) + [steps[axis]]) for axis, size in space.axes]


def _reading(
    addressing: Addressing,
    x: ArrayType,
    indices: Sequence[ArrayType],
    dtype: str,
    others: Sequence[Term] = (),
) -> Work:
    """Rows that are read from x, which is the last factor. Before it come others that no index addresses."""
    sizes, (start, steps, walked) = addressing.sizes(x, indices), _addressed(addressing, x.shape)
    indices, terms = indices[: addressing.picking], addressing.indices[: addressing.picking]
    picked, output = [addressing.picks.index(number) for number in range(len(indices))], addressing.read
    strides = [_strides(term, sizes) for term in (*others, *terms, output)]
    strides.insert(len(others), walked)
    # Whatever comes before the last entry in the result is walked as rows, so that writes run in order.
    split = max((at + 1 for at, label in enumerate(output) if label in addressing.entries), default=0)
    return Work(
        [Array(dtype, start, [steps[axis] for axis in picked])],
        [Array(index_dtype(index.dtype).name) for index in indices],
        [x.shape[axis] for axis in picked],
        Array(dtype),
        axes_along(output[:split], sizes, strides),
        [],
        axes_along(output[split:], sizes, strides),
        dtype,
        UPDATE.name,
        bytes(np.dtype(dtype).itemsize).hex(),
    )


def gather_work(problem: Problem[Gather]) -> Work:
    spec, (x, *indices) = problem.spec, problem.operands
    work = _reading(spec.addressing, x, indices, _as_bits(moved_dtype(x.dtype)))
    fill = spec.fill_value(x.dtype).astype(moved_dtype(x.dtype))
    return work._replace(identity=fill.tobytes().hex(), clamps=spec.addressing.in_bounds)


def softmax_work(problem: Problem[Softmax]) -> Work:
    """The factors are the values, and the state twice: its maxima, then its sums."""
    spec, (state, values, *indices) = problem.spec, problem.operands
    half, held = ArrayType(state.shape[1:], state.dtype), held_dtype(values.dtype).name
    work = _reading(spec.addressing, half, indices, state.dtype.name, [spec.values])
    (maxima,) = work.factors

    def with_sums(axes: Sequence[Axis]) -> list[Axis]:
        return [Axis(size, [*strides[:2], *strides[1:]]) for size, strides in axes]

    return work._replace(
        factors=[Array(held, 0, [0] * len(work.indices)), maxima, maxima._replace(start=half.size)],
        result=Array(held),
        rows=with_sums(work.rows),
        columns=with_sums(work.columns),
        formula="softmax",
    )


def scatter_space(problem: Problem[Scatter]) -> KeySpace:
    addressing = problem.spec.addressing
    return KeySpace(addressing, addressing.sizes(problem.operands[0], problem.operands[2:]))


def scatter_work(problem: Problem[Scatter]) -> Work:
    spec, (x, updates, *_), space = problem.spec, problem.operands, scatter_space(problem)
    addressing, (start, steps, walked) = spec.addressing, _addressed(spec.addressing, x.shape)
    reduction, held = spec.reduction, held_dtype(x.dtype)
    total, pair = _total_dtype(held, held_dtype(updates.dtype)), walked.get(PAIR, 0)
    if reduction.gives_position:
        values = held_dtype(updates.dtype)
        total = np.dtype("int32") if values.kind in "iu" and values.itemsize < 4 else _total_dtype(values)
        pair = volume(set(addressing.entries) - set(addressing.batch), space.sizes)
    dtypes = _factor_dtype(updates.dtype, total), held.name
    if reduction is UPDATE:
        total, dtypes = np.dtype(bits := _as_bits(moved_dtype(x.dtype))), (bits, bits)
    own = _strides(spec.updates, space.sizes)
    is_whole = not any(isinstance(pick, Slice) for pick in addressing.picks)
    keeps_old = not (spec.blank and is_whole and held == x.dtype)
    # Writing all of a new result is quicker than XLA's copy of x, which would come first.
    copies_old = keeps_old and is_whole and X in problem.read_only and not pair
    identity = reduction.identity(x.dtype if x.dtype == jnp.bool_ else total).astype(total)
    if reduction is ADD and spec.reads_x and total.kind in "fc":  # only -0 leaves every old value as it is
        identity = -identity
    return Work(
        [Array(dtypes[0])],
        [],
        [],
        Array(dtypes[1], start),
        axes_along(space.entries, space.sizes, [own, {}]),
        [],
        axes_along(tuple(x for x in addressing.window if x != PAIR), space.sizes, [own, walked]),
        total.name,
        reduction.name,
        identity.tobytes().hex(),
        _targets(space, steps, 2),
        in_place=keeps_old and not copies_old,
        copies_old=copies_old,
        reads_old=spec.reads_x,
        pair=pair,
    )


def read_indices(spec: Sparse, layout: RowLayout) -> list[int]:
    """Those that a kernel reads. One that only chooses a row's target is in the keys, with its padding."""
    followed = {label for term in (*spec.factors, layout.block) for label in term}
    return [at for at, x in enumerate(spec.indices) if x.label in followed or x.label not in spec.output]


def sparse_work(problem: Problem[Sparse]) -> Work:
    problem = hoisted(problem).rest
    spec, layout = problem.spec, row_layout(problem)
    ordering, (factors, arrays, _) = layout.ordering, spec.unpack(problem.operands)
    sizes, read = ordering.sizes, read_indices(spec, layout)
    indices = [spec.indices[at] for at in read]
    result, held = held_dtype(spec.dtype), [held_dtype(factor.dtype) for factor in factors]
    inexact = [dtype for dtype in (result, *held) if jnp.issubdtype(dtype, jnp.inexact)]
    total = _total_dtype(*inexact or [result])
    if total.kind != accumulator_dtype(result).kind:
        result = total
    strides = [_strides(term, sizes) for term in (*spec.factors, *(x.term for x in indices), spec.output)]
    in_row, steps = _strides((*layout.block, *layout.columns), sizes), [strides[-1][x] for x in ordering.term]
    work = Work(
        [
            Array(_factor_dtype(factor.dtype, total), 0, [own.get(index.label, 0) for index in indices])
            for factor, own in zip(factors, strides)
        ],
        [Array(index_dtype(arrays[at].dtype).name) for at in read],
        [index.classes for index in indices],
        Array(result.name),
        axes_along(ordering.entries, sizes, strides),
        axes_along(layout.depth, sizes, [*strides, in_row] if layout.block else strides),
        axes_along(layout.columns, sizes, strides),
        total.name,
        spec.reduction.name,
        spec.reduction.identity(spec.dtype).astype(total).tobytes().hex(),
        _targets(ordering.space, steps, len(strides)) if layout.rows_meet else None,
        block=axes_along(layout.block, sizes, [*[{}] * (len(strides) - 1), strides[-1]]),
        block_steps=[in_row.get(index.label, 0) for index in indices],
    )
    if not isinstance(spec, Scored):
        return with_masked_lanes(work)
    formula = "score" if not isinstance(spec, Weighted) else "exp" if spec.judge is EXP else "ties"
    work = work._replace(formula=formula, combine=spec.combine.name, scores=spec.scores)
    return work if spec.indices else dense_work(work, spec, sizes, strides, processor().vectors)
