"""Carry out an einsum whose arguments have been checked."""

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxops._contract.primitive import einsum_p
from jaxops._contract.spec import Contraction
from jaxops._einsum.parse import Equation, apply_shapes
from jaxops._einsum.plan import plan_steps
from jaxops._einsum.unary import keep_only, spread_to
from jaxops._runtime.arrays import (
    Labelled,
    accumulator_dtype,
    broadcasts_to,
    cast,
    drop_broadcast_axes,
    with_weak_type,
)
from jaxops._runtime.labels import Term, distinct
from jaxops._runtime.options import Options
from jaxops._runtime.precision import Precision
from jaxops._runtime.primitive import bind
from jaxops._runtime.sharding import is_sharded, restricted_sharding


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


@dataclasses.dataclass(frozen=True)
class _Epilogue:
    """alpha * product + beta * addend in `dtype`. None stands for an alpha of 1 and for no addend."""

    alpha: Any
    beta: Any
    addend: Labelled | None
    dtype: np.dtype

    def operands(self) -> list[Any]:
        wide = accumulator_dtype(self.dtype)
        operands = [] if self.alpha is None else [cast(self.alpha, wide)]
        if self.addend is not None:
            beta = jnp.ones((), wide) if self.beta is None else cast(self.beta, wide)
            inexact = jnp.issubdtype(self.addend.array.dtype, jnp.inexact)
            operands += [beta, self.addend.array if inexact else cast(self.addend.array, self.dtype)]
        return operands


def _scale_and_add(product: Any, alpha: Any, beta: Any, addend: Any, dtype: np.dtype) -> jax.Array:
    wide = accumulator_dtype(dtype)
    total = cast(product, wide)
    if alpha is not None:
        total = cast(alpha, wide) * total
    if addend is not None:
        addend = jax.lax.broadcast_to_rank(cast(addend, wide), total.ndim)
        total = total + (addend if beta is None else cast(beta, wide) * addend)
    return cast(total, dtype)


def _check_addend(equation: Equation, addend: Any, shape: tuple[Any, ...]) -> None:
    if not broadcasts_to(addend.shape, shape):
        raise equation.error(f"addend of shape {addend.shape} does not broadcast to the result's, {shape}")


def _prepare(
    request: Request, values: list[Labelled], output: Term, dtype: np.dtype, sums: np.dtype
) -> list[Labelled]:
    """Leave each operand with distinct labels that something else needs."""
    uses = collections.Counter(label for term in (*(v.term for v in values), output) for label in set(term))
    needed = {label for label, count in uses.items() if count > 1}
    prepared = []
    for value, conjugate in zip(values, request.conj):
        array, term = keep_only(value, needed, sums)
        # A kernel widens floats as it loads them; other mixtures meet in the result's dtype.
        mixes_kinds = jnp.issubdtype(dtype, jnp.floating) and not jnp.issubdtype(array.dtype, jnp.inexact)
        if jax.typeof(array).weak_type or (mixes_kinds and request.dtype is None):
            array = cast(array, dtype)
        prepared.append(Labelled(array.conj() if conjugate and jnp.iscomplexobj(array) else array, term))
    return prepared


def _contract_all(
    request: Request,
    values: list[Labelled],
    output: Term,
    sizes: dict[str, Any],
    dtypes: tuple[np.dtype, np.dtype],
    weak_type: bool,
    epilogue: _Epilogue | None,
) -> Labelled:
    steps = plan_steps([value.term for value in values], distinct(output), sizes, request.optimize)
    for step in steps:
        lhs, rhs = values[step.lhs], values[step.rhs]
        spec = Contraction(lhs.term, rhs.term, step.output, dtypes[step is steps[-1]], request.precision)
        operands = [lhs.array, rhs.array]
        if epilogue and step is steps[-1]:
            addend = epilogue.addend and epilogue.addend.term
            spec = dataclasses.replace(
                spec, dtype=epilogue.dtype, scaled=epilogue.alpha is not None, addend=addend
            )
            operands += epilogue.operands()
        placed = restricted_sharding(request.out_sharding, output, step.output)
        values.append(
            Labelled(bind(einsum_p, operands, spec, request.options, placed, weak_type), step.output)
        )
    return values[-1]


def evaluate(request: Request, operands: Sequence[Any], alpha: Any, beta: Any, addend: Any) -> jax.Array:
    """An `alpha` or `beta` of None stands for 1."""
    equation = apply_shapes(request.equation, [operand.shape for operand in operands])
    output, sizes = equation.output, equation.sizes
    extras = [extra for extra in (alpha, beta, addend) if extra is not None]
    factors = operands if request.dtype is None else [request.dtype]
    dtype = jax.dtypes.result_type(*factors)
    final, weak_type = jax.dtypes.result_type(*factors, *extras, return_weak_type_flag=True)
    if addend is not None:
        _check_addend(request.equation, addend, tuple(sizes[label] for label in output))
    if not request.reads_addend:
        beta = addend = None

    values = [drop_broadcast_axes(Labelled(*pair), sizes) for pair in zip(operands, equation.inputs)]
    # What alpha will scale is rounded only afterwards.
    unrounded = accumulator_dtype(dtype) if extras else dtype
    values = _prepare(request, values, output, dtype, unrounded)
    epilogue = None
    in_kernel = len(values) > 1 and distinct(output) == output and not is_sharded([*operands, *extras])
    if extras and in_kernel and jnp.issubdtype(dtype, jnp.floating) and jnp.issubdtype(final, jnp.floating):
        labelled = (
            None
            if addend is None
            else drop_broadcast_axes(Labelled(addend, output[len(output) - addend.ndim :]), sizes)
        )
        epilogue = _Epilogue(alpha, beta, labelled, final)

    dtypes = (dtype, unrounded)
    result = spread_to(_contract_all(request, values, output, sizes, dtypes, weak_type, epilogue), output)
    if not epilogue:
        result = cast(result, unrounded)
        result = _scale_and_add(result, alpha, beta, addend, final) if extras else result
    if request.out_sharding is not None:
        result = jax.reshard(result, request.out_sharding)
    return with_weak_type(result, weak_type)
