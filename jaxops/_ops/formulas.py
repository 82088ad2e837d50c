"""Turn a function of scalars into a body and back, so that JAX can differentiate it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._core.arrays import cast
from jaxops._ir.body import CAST, CONSTANT, OPERAND, Body, Op, constant
from jaxops._ops.tangents import with_tangent_of

# XLA's table: each operation of a body, in jax.lax.
OPERATIONS: dict[str, Callable[..., jax.Array]] = {
    "add": lax.add,
    "sub": lax.sub,
    "mul": lax.mul,
    "div": lax.div,
    "exp": lax.exp,
    "eq": lax.eq,
    "ne": lax.ne,
    "lt": lax.lt,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "not": lax.bitwise_not,
    "select_n": lambda *arguments: lax.select_n(*jnp.broadcast_arrays(*arguments)),
    "stop_gradient": lax.stop_gradient,
    "jaxops_with_tangent_of": with_tangent_of,
}
_RENAMED = {"add_any": "add"}
# On a scalar these change nothing, unless it is the dtype.
_CONVERSIONS = (CAST, "broadcast_in_dim", "reshape", "reduce_sum", "squeeze", "copy", "reshard", "stage")


def evaluate(body: Body, factors: Sequence[Any]) -> jax.Array:
    """The factors have one rank, and broadcast together."""
    values: list[Any] = []
    for op in body.ops:
        arguments = [values[at] for at in op.arguments]
        if op.name == CONSTANT:
            values.append(np.asarray(op.number))
        elif op.name in (OPERAND, CAST):
            values.append(
                cast(factors[op.value] if op.name == OPERAND else arguments[0], jnp.dtype(op.dtype))
            )
        else:
            values.append(OPERATIONS[op.name](*arguments))
    return jnp.asarray(values[-1])


def _read(closed: Any, inputs: Sequence[int], ops: list[Op]) -> list[int]:
    """Append a jaxpr's operations, and return the positions of its results."""

    def append(op: Op) -> int:
        ops.append(op)
        return len(ops) - 1

    jaxpr, constants = closed.jaxpr, (append(constant(x, x.dtype)) for x in closed.consts)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs]))

    def position(atom: Any) -> int:
        return append(constant(atom.val, atom.aval.dtype)) if hasattr(atom, "val") else known[atom]

    for equation in jaxpr.eqns:
        name, arguments = equation.primitive.name, tuple(map(position, equation.invars))
        dtype = equation.outvars[0].aval.dtype.name
        if name == "jit":
            results = _read(equation.params["jaxpr"], arguments, ops)
        elif name in _CONVERSIONS and (first := ops[arguments[0]]).name == CONSTANT:
            results = [append(constant(first.number, dtype))]
        elif name in _CONVERSIONS and first.dtype == dtype:
            results = [arguments[0]]
        else:
            results = [append(Op(_RENAMED.get(name, name), dtype, arguments))]
        known.update(zip(equation.outvars, results))
    return list(map(position, jaxpr.outvars))


def traced(function: Callable[..., Any], dtypes: Sequence[Any]) -> Body:
    """`function` takes a scalar of each dtype."""
    jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct((), dtype) for dtype in dtypes))
    ops = [Op(OPERAND, jnp.dtype(dtype).name, value=at) for at, dtype in enumerate(dtypes)]
    (result,) = _read(jaxpr, range(len(ops)), ops)
    return Body.of(ops, result)


def _dtypes(body: Body, count: int) -> list[np.dtype]:
    return [body.operands.get(at, body.dtype) for at in range(count)]


def composed(function: Callable[..., Any], count: int, *bodies: Body) -> Body:
    """`function` of the values of some bodies, which read the same `count` factors."""
    dtypes = functools.reduce(dict.__or__, (body.operands for body in bodies))

    def whole(*factors: Any) -> Any:
        return function(*(evaluate(body, factors) for body in bodies))

    return traced(whole, [dtypes.get(at, bool) for at in range(count)])


def where(condition: Body, value: Body, count: int) -> Body:
    """0 wherever the condition fails, even if `value` is NaN there. So are all its derivatives."""
    return composed(
        lambda holds, term: lax.select(holds, term, jnp.zeros_like(term)), count, condition, value
    )


@functools.lru_cache(1024)
def derivative(body: Body, factor: int, count: int) -> Body | None:
    """The partial derivative for one of `count` factors, times one more factor. None if it is always 0.

    A number times a real number is its own transpose, so this one body serves tangents and cotangents.
    """
    if guard := body.guarded():
        inner = derivative(body.part(guard[1]), factor, count)
        return inner and where(body.part(guard[0]), inner, count + 1)

    def pulled_back(*factors: Any) -> Any:
        def along(x: Any) -> jax.Array:
            return evaluate(body, [*factors[:factor], x, *factors[factor + 1 :]])

        return jax.vjp(along, factors[factor])[1](factors[count])[0]

    if factor not in body.operands or not jnp.issubdtype(body.operands[factor], jnp.inexact):
        return None
    found = traced(pulled_back, [*_dtypes(body, count), body.dtype])
    return found if count in found.operands else None
