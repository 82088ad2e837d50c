"""XLA's table of the operations of a body, and the body as a JAX function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._core.arrays import cast
from jaxops._ir.body import CAST, CONSTANT, GUARD, OPERAND, STACK, Body, Call, Op
from jaxops._ops.tangents import with_tangent_of


def _round_to_float16(x: jax.Array) -> jax.Array:
    """XLA would skip a cast there and back, and `reduce_precision` has no subnormals."""
    steps = lax.round(x * 2.0**24, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(abs(x) < 2.0**-14, steps * 2.0**-24, lax.reduce_precision(x, 5, 10))


_AS_IN_LAX = (
    "add sub mul div rem neg abs sign max min floor ceil sqrt rsqrt cbrt exp exp2 expm1 log log1p tanh "
    "logistic erf erfc sin cos tan pow atan2 is_finite eq ne lt le gt ge stop_gradient"
)
OPERATIONS: dict[str, Callable[..., jax.Array]] = {name: getattr(lax, name) for name in _AS_IN_LAX.split()}
OPERATIONS |= {name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")}
OPERATIONS |= {
    "round_to_even": functools.partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN),
    "closest_exp": functools.partial(lax.exp, accuracy=lax.AccuracyMode.HIGHEST),
    "float_as_bits": lambda x: lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}"),
    "bits_as_float": lambda x: lax.bitcast_convert_type(x, f"float{8 * x.dtype.itemsize}"),
    "round_away": lax.round,
    "round_to_bfloat16": lambda x: lax.reduce_precision(x, 8, 7),
    "round_to_float16": _round_to_float16,
    "clamp": lambda *arguments: lax.clamp(*jnp.broadcast_arrays(*arguments)),
    "select_n": lambda *arguments: lax.select_n(*jnp.broadcast_arrays(*arguments)),
    "multiply_add": lambda x, y, z: lax.add(lax.mul(x, y), z),
    "jaxops_with_tangent_of": with_tangent_of,
    GUARD: lambda holds, value: jnp.where(holds, value, jnp.zeros_like(value, shape=())),
}


def _called(call: Call, arguments: Sequence[Any]) -> Sequence[jax.Array]:
    function, arrays = call.function, jnp.broadcast_arrays(*arguments)
    for _ in arrays[0].shape if arrays else ():
        function = jax.vmap(function)
    return function(*arrays)


def results_of(
    body: Body, factors: Sequence[Any], change: Callable[[int, Op, Any], Any] = lambda at, op, value: value
) -> list[jax.Array]:
    """The factors have one rank, and broadcast together. `change` may replace the value of each operation."""
    values: list[Any] = []
    calls: dict[Any, Sequence[jax.Array]] = {}
    for at, op in enumerate(op for op in body.ops if op.name != STACK):
        arguments, dtype = [values[at] for at in op.arguments], jnp.dtype(op.dtype)
        value: Any
        if op.name == CONSTANT:
            value = np.asarray(op.number)
        elif op.name in (OPERAND, CAST):
            value = cast(factors[op.value] if op.name == OPERAND else arguments[0], dtype)
        elif isinstance(op.value, Call):
            if (key := (op.value.key, op.arguments)) not in calls:
                calls[key] = _called(op.value, arguments)
            value = cast(calls[key][op.value.result], dtype)
        else:
            value = OPERATIONS[op.name](*arguments)
        values.append(change(at, op, value))
    return [jnp.asarray(values[at]) for at in body.results]


def evaluate(body: Body, factors: Sequence[Any]) -> jax.Array:
    (result,) = results_of(body, factors)
    return result
