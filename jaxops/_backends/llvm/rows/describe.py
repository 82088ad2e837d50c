"""Turn a nest into work for the row kernels."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._backends.common.unrolling import Position, Read, unrolled
from jaxops._backends.llvm.rows.hoisting import hoisted, with_masked_lanes
from jaxops._backends.llvm.rows.layout import RowLayout, row_layout
from jaxops._backends.llvm.rows.tiling import dense_work, with_rows_as_lanes
from jaxops._backends.llvm.rows.work import Array, RowWork
from jaxops._backends.llvm.toolchain import processor
from jaxops._core.operation import Problem
from jaxops._ir.addressing import PAIR
from jaxops._ir.axes import Strides, axes_along, extent, strides_of
from jaxops._ir.body import Body
from jaxops._ir.labels import volume
from jaxops._ir.nest import Nest
from jaxops._ir.reductions import ADD, UPDATE
from jaxops._ir.types import accumulator_dtype, arithmetic_dtype

LONGEST_FLOAT32_SUM = 1 << 11  # in one row. Small terms that follow a large one would be lost.
OLD = 0  # among the operands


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


def _as_bits(dtype: np.dtype) -> str:
    return dtype.name if dtype == np.complex128 else f"uint{8 * dtype.itemsize}"


def _is_read_as(stored: np.dtype, wanted: np.dtype) -> str:
    """Floats are widened as they are read. Anything else is converted first."""
    if jnp.issubdtype(stored, jnp.inexact) and wanted.kind in "fc":
        return held_dtype(stored).name
    return wanted.name


def _arithmetic(problem: Problem[Nest], reads: Sequence[Read]) -> tuple[list[str], Body, np.dtype, np.dtype]:
    """Each factor's dtype as it is handed over, the body, and the dtypes of the reduction and the result."""
    nest = problem.spec
    stored, result = [held_dtype(x.dtype) for x in nest.unpack(problem.operands)[0]], held_dtype(nest.dtype)
    if nest.reduction is UPDATE:
        bits = np.dtype(_as_bits(moved_dtype(nest.dtype)))
        return [bits.name], Body.product(1, bits), bits, bits
    total = arithmetic_dtype(result, *stored)
    if nest.reduction.gives_position:
        total = (
            np.dtype("int32")
            if stored[0].kind in "iu" and stored[0].itemsize < 4
            else arithmetic_dtype(stored[0])
        )
    elif not nest.old and total.kind != accumulator_dtype(result).kind:
        result = total
    body = Body.product(len(stored), total)
    if reads or not (nest.old or nest.is_product):
        body = Body.of(
            nest.body.plain.ops,
            change=lambda op: (
                op if op.dtype == "bool" else op._replace(dtype=held_dtype(jnp.dtype(op.dtype)).name)
            ),
        )
    wanted = {reads[at].factor if reads else at: dtype for at, dtype in body.operands.items()}
    return [_is_read_as(x, wanted.get(at, x)) for at, x in enumerate(stored)], body, total, result


def _identity(nest: Nest, total: np.dtype) -> bytes:
    if nest.reduction is UPDATE:
        return nest.empty.astype(moved_dtype(nest.dtype)).tobytes()
    identity = nest.reduction.identity(total if nest.old and nest.dtype != jnp.bool_ else nest.dtype).astype(
        total
    )
    # Only -0 leaves every old value as it is.
    return (
        -identity if nest.reduction is ADD and nest.reads_old and total.kind in "fc" else identity
    ).tobytes()


def read_indices(spec: Nest, layout: RowLayout) -> list[int]:
    """Those that a kernel reads. One that only chooses a row's target is in the keys, with its padding."""
    followed = {label for term in (*spec.factors, layout.block) for label in term}
    return [at for at, x in enumerate(spec.indices) if x.label in followed or x.label not in spec.output]


def _offset(position: Position, strides: Strides) -> int:
    return sum(count * strides[label] for label, count in position)


def work_of(given: Problem[Nest]) -> RowWork:
    written = unrolled(whole := hoisted(given).rest)
    problem = written.rest
    nest, layout, sizes = problem.spec, row_layout(problem, written.block), whole.sizes
    ordering, read, arrays = layout.ordering, read_indices(nest, layout), nest.unpack(problem.operands)[1]
    indices, (dtypes, body, total, result) = (
        [nest.indices[at] for at in read],
        _arithmetic(problem, written.reads),
    )
    terms = (*whole.spec.factors, *(index.term for index in indices), whole.spec.output)
    starts, strides = zip(*(nest.in_memory(term, sizes) for term in terms))
    absent = Strides()
    sources, stored = [*strides[:-1], absent], [*[absent] * (len(strides) - 1), strides[-1]]
    in_row = strides_of((*layout.block, *layout.columns), sizes)
    work = RowWork(
        [
            Array(dtype, start, [own.get(index.label, 0) for index in indices])
            for dtype, start, own in zip(dtypes, starts, strides)
        ],
        [
            Array(index_dtype(arrays[at].dtype).name, classes=x.classes, wraps=x.wraps)
            for at, x in zip(read, indices)
        ],
        Array(result.name, starts[-1]),
        axes_along(ordering.entries, sizes, sources if layout.rows_meet else strides),
        axes_along(layout.depth, sizes, [*strides, in_row] if layout.block else strides),
        axes_along(layout.columns, sizes, strides),
        axes_along(ordering.space.labels, sizes, stored) if layout.rows_meet else None,
        body,
        total.name,
        nest.reduction.name,
        _identity(nest, total).hex(),
        keeps_old=bool(nest.old)
        and not (nest.is_blank and not nest.slices and held_dtype(nest.dtype) == nest.dtype),
        reads_old=nest.reads_old,
        pair=volume(nest.addressing.meeting, sizes)
        if nest.reduction.gives_position
        else strides[-1].get(PAIR, 0),
        clamps=nest.is_gather and nest.promises.in_bounds,
        block=axes_along(layout.block, sizes, stored),
        block_steps=[in_row.get(index.label, 0) for index in indices],
        reads=[(at, _offset(position, strides[at])) for at, position in written.reads],
        places=[_offset(place, strides_of(layout.block, sizes)) for place in written.places],
    )
    # XLA would copy an x that the caller still holds. Where most of x changes, writing it anew is quicker.
    is_rewritten = not (nest.slices or work.pair or OLD in given.computed) and extent(work.rows) >= extent(
        work.targets
    )
    is_long = work.terms_a_place > LONGEST_FLOAT32_SUM and nest.reduction is ADD
    work = work.scheduled(
        follows_pointers=layout.rows_meet and ordering.pointed is not None,
        copies_old=work.keeps_old and is_rewritten,
        sums_in_float64=is_long and total.kind in "fc",
    )
    if nest.indices or nest.old or nest.is_gather or work.is_product:
        return with_rows_as_lanes(with_masked_lanes(work), processor().vectors)
    return dense_work(work, nest, sizes, strides, processor().vectors)
