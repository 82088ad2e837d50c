"""Carry out an einsum whose arguments have been checked."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxops._api.einsum.empties import absorbing, keeping_empties
from jaxops._api.einsum.expand import expand, sized
from jaxops._api.einsum.fitting import check_fits, could_be_sparse
from jaxops._api.einsum.function import with_function
from jaxops._api.einsum.parse import Equation
from jaxops._api.operands.operand import Operand, stored_values
from jaxops._core.arrays import Labelled, broadcasts_to, cast, drop_broadcast_axes, with_weak_type
from jaxops._core.options import Options
from jaxops._core.sharding import (
    is_sharded,
)
from jaxops._ir.body import Body
from jaxops._ir.labels import distinct
from jaxops._ir.types import Precision, accumulator_dtype
from jaxops._plan.algebra import PLAIN, Algebra
from jaxops._plan.applied import Applied
from jaxops._plan.batches import Batches, Mapped
from jaxops._plan.contract import Contractor
from jaxops._plan.epilogue import Epilogue, scale_and_add, sharded_for, working_dtype
from jaxops._plan.indexed_steps import hots_of
from jaxops._plan.reduce import Reducer
from jaxops._plan.unary import spread_to


@dataclasses.dataclass(frozen=True)
class Request:
    """Everything about a call but its arrays."""

    equation: Equation
    optimize: Hashable
    precision: Precision
    dtype: np.dtype | None
    out_sharding: NamedSharding | None
    conj: tuple[bool, ...]
    options: Options
    reads_addend: bool
    trusts_order: tuple[bool, ...]  # for each one-hot that is given, alone or in a sparse array
    memory_limit: float | None = None
    algebra: Algebra = PLAIN
    function: Body | None = None  # of the dense values, and then of the scalars that it closes over
    function_is_weak: bool = False
    known: tuple[tuple[int, ...] | None, ...] = ()  # for each one-hot, as `Index.known`
    mapped: Mapped = Mapped()  # noqa: RUF009  (it is immutable)


def _prepare(request: Request, values: list[Any], dtype: np.dtype, sums: np.dtype) -> list[Any]:
    """Convert the dense operands that are factors of a product."""
    has_one_hots = bool(hots_of(values))

    def prepared(value: Labelled) -> Labelled:
        array, term = value
        # A kernel widens floats as it loads them; other mixtures meet in the result's dtype.
        mixes_kinds = jnp.issubdtype(dtype, jnp.floating) and not jnp.issubdtype(array.dtype, jnp.inexact)
        if mixes_kinds and request.dtype is None:
            array = cast(array, dtype)
        elif jax.typeof(array).weak_type or (mixes_kinds and dtype.itemsize < 4):
            array = cast(array, dtype if not mixes_kinds and jnp.issubdtype(dtype, jnp.inexact) else sums)
        if has_one_hots and jax.dtypes.itemsize_bits(array.dtype) < 8:  # XLA's dot cannot widen such floats
            array = cast(array, accumulator_dtype(array.dtype))
        return Labelled(array, term)

    return [prepared(x) if isinstance(x, Labelled) else x for x in values]


def _conjugated(value: Any, flag: bool) -> Any:
    is_complex = isinstance(value, Labelled) and jnp.iscomplexobj(value.array)
    return Labelled(value.array.conj(), value.term) if flag and is_complex else value


def check_addend(equation: Equation, addend: Any, shape: tuple[Any, ...]) -> None:
    if not broadcasts_to(addend.shape, shape):
        raise equation.error(f"addend of shape {addend.shape} does not broadcast to the result's, {shape}")


def contraction_dtype(request: Request, operands: Sequence[Operand]) -> tuple[np.dtype, list[Any]]:
    """That of the result before `alpha` and `addend`, and the arrays or the dtype that promote to it."""
    dense = stored_values(operands)
    if request.function:
        dense = [with_weak_type(jnp.zeros((), request.function.dtype), request.function_is_weak)]
    factors = (dense or [jax.dtypes.canonicalize_dtype(float)]) if request.dtype is None else [request.dtype]
    dtype = jax.dtypes.result_type(*factors)
    if any(x.compares for x in request.algebra) and any(map(jnp.iscomplexobj, [*dense, np.zeros((), dtype)])):
        raise TypeError(
            f"{request.equation}: complex numbers have no order, so they have no max, min or logsumexp"
        )
    if request.dtype is None and (fractional := request.algebra.result_dtype(dtype)) != dtype:
        return fractional, [fractional]
    return dtype, factors


def _by_algebra(
    reducer: Reducer, values: list[Any], optimize: Hashable, fill: Any, dtype: np.dtype, unrounded: np.dtype
) -> jax.Array:
    """`fill` is of `dtype`, as is the identity that stands in for it."""
    contractor = reducer.contractor
    identity = contractor.algebra.reduction.identity
    result, has_term = reducer.reduced(values, optimize)
    is_default = fill is None and identity(dtype).item() == identity(contractor.working).item()
    result, fill = cast(result, unrounded), cast(identity(dtype) if fill is None else fill, unrounded)
    if not is_default:
        result = jnp.where(has_term(), result, fill)
    return spread_to(Labelled(result, reducer.output), contractor.output, fill)


def evaluate(
    request: Request,
    operands: Sequence[Operand],
    alpha: Any,
    beta: Any,
    addend: Any,
    fill: Any,
    captured: Sequence[Any],
) -> jax.Array:
    """An `alpha` or `beta` of None stands for 1, and a `fill` of None for the reduction's identity."""
    equation = sized(request.equation, operands)
    parts = expand(operands, equation, request.trusts_order, request.known)
    values = list(map(_conjugated, parts.values, parts.each(request.conj)))
    if request.function and isinstance(request.optimize, tuple) and request.optimize:
        raise request.equation.error("a path cannot order the operands of a function; leave out optimize")
    request = dataclasses.replace(request, optimize=parts.path(request.optimize))
    if request.function:
        is_whole = request.function.has_custom_vjp
        values = with_function(values, request.function, captured, request.algebra.splits and not is_whole)
        if is_whole:
            request = dataclasses.replace(request, optimize=(tuple(range(len(values))),))
    one_hots, has_function = hots_of(values), any(isinstance(value, Applied) for value in values)
    output, sizes = equation.output, equation.sizes
    extras = [extra for extra in (alpha, beta, addend) if extra is not None]
    dense = [value.array for value in values if isinstance(value, Labelled)]
    dtype, factors = contraction_dtype(request, operands)
    final, weak_type = jax.dtypes.result_type(*factors, *extras, return_weak_type_flag=True)
    if one_hots and could_be_sparse(output, [*one_hots.values()], sizes):
        check_fits(request.equation, tuple(sizes[label] for label in output), final, operands)
    if addend is not None:
        check_addend(request.equation, addend, tuple(sizes[label] for label in output))
    if not request.reads_addend:
        beta = addend = None

    is_plain = request.algebra == PLAIN and fill is None
    made = [jnp.zeros((), value.body.dtype) for value in values if isinstance(value, Applied)]
    working = working_dtype(request.algebra.result_dtype(dtype), [*dense, *made])
    if working == jnp.bool_ and (has_function or not is_plain):  # a sum is "or" and a product "and"
        working = np.dtype("int32")
    # What alpha will scale is rounded only afterwards, though a real dtype keeps just its real part.
    drops_imaginary = working.kind == "c" and dtype.kind != "c"
    unrounded = dtype if not extras else np.finfo(working).dtype if drops_imaginary else working
    if one_hots and request.algebra == PLAIN and jax.dtypes.itemsize_bits(working) < 8:
        working = np.dtype("int8")  # XLA lacks some narrower dots, and the low bits come out the same
    values = _prepare(request, keeping_empties(values, request.algebra.reduction, dtype), dtype, working)
    epilogue = None
    in_kernel = len(values) > 1 and not (one_hots or has_function) and distinct(output) == output
    is_one_kind = any(
        jnp.issubdtype(dtype, kind) and jnp.issubdtype(final, kind)
        for kind in (jnp.floating, jnp.complexfloating)
    )
    holds_sum = working_dtype(final, dense) == accumulator_dtype(final)
    if extras and is_plain and in_kernel and is_one_kind and holds_sum and not is_sharded([*dense, *extras]):
        labelled = (
            None
            if addend is None
            else drop_broadcast_axes(Labelled(addend, output[len(output) - addend.ndim :]), sizes)
        )
        epilogue = Epilogue(alpha, beta, labelled, final)

    # Only a dense step sums floats that are wider than its result, and only into floats.
    narrows = working != accumulator_dtype(dtype) and (
        one_hots or has_function or not jnp.issubdtype(dtype, jnp.inexact)
    )
    limit, last = request.memory_limit, working if narrows or not is_plain else unrounded
    contractor = Contractor(
        output,
        working,
        last,
        request.precision,
        request.options,
        request.out_sharding,
        weak_type,
        epilogue,
        request.algebra,
        Batches.of(request.mapped, operands),
    )
    if is_plain:
        plan, values = contractor.plan(values, sizes, request.optimize, limit, request.equation.error)
        # Each slice would add the addend, and only a pair's primitive takes one.
        if plan.lengths or any(len(step.inputs) > 2 for step in plan.steps):
            contractor = dataclasses.replace(contractor, epilogue=(epilogue := None))
        labels = distinct(output) if plan.steps else values[0].term
        result = spread_to(Labelled(contractor.run(plan, values, sizes), labels), output)
    else:
        reducer = Reducer(contractor, sizes, limit, request.equation.error)
        result = _by_algebra(reducer, values, request.optimize, fill, dtype, unrounded)
    if not epilogue:
        result = cast(result, unrounded)
        if addend is not None:
            result, addend = sharded_for(request.out_sharding, result, addend)
        scaled = scale_and_add(result, alpha, beta, addend, final) if extras else result
        has_empty = request.algebra.reduction.compares and fill is None and jnp.issubdtype(dtype, jnp.integer)
        has_empty &= not jnp.issubdtype(final, jnp.complexfloating)
        result = (
            absorbing(result, scaled, alpha, request.algebra.reduction, dtype)
            if extras and has_empty
            else scaled
        )
    if request.out_sharding is not None:
        result = jax.reshard(result, request.out_sharding)
    return with_weak_type(result, weak_type)
