"""Operands to try a candidate on, and whether its result agrees with XLA's."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.operation import Problem
from jaxops._core.precision import Arithmetic, kernel_arithmetic
from jaxops._core.recording import Sighting
from jaxops._ir.nest import Nest
from jaxops._ir.reductions import ADD, UPDATE

SUM_TOLERANCE = 1e-3  # what a long float32 sum's order can change


@functools.partial(jax.jit, static_argnums=(0, 1, 3))
def random_array(shape: tuple[int, ...], dtype: np.dtype, seed: int, in_eighths: bool = False) -> jax.Array:
    values = jax.random.normal(jax.random.key(seed), shape)
    return (jnp.round(8 * values) / 8 if in_eighths else values).astype(dtype)


def _precision_of(spec: Any) -> Any:
    """None for work that only moves and reduces its values."""
    is_plain = isinstance(spec, Nest) and (spec.old or spec.is_gather)
    return None if is_plain else getattr(spec, "precision", None)


def operands_for(sighting: Sighting) -> list[jax.Array]:
    """The real indices, and random floats.

    Skewed indices make a few sums far longer than the rest, and their rounding would pass for a fault.
    Eighths add up exactly. Factors that must be multiplied in full keep every bit, so that a loss shows.
    """
    problem = sighting.problem
    if _precision_of(problem.spec):
        in_eighths = bool(sighting.values) and tolerance_of(problem) > SUM_TOLERANCE
    else:
        in_eighths = getattr(problem.spec, "reduction", None) is ADD
    return [
        jnp.asarray(sighting.values[at]) if at in sighting.values else random_array(*array, at, in_eighths)
        for at, array in enumerate(problem.operands)
    ]


def tolerance_of(problem: Problem) -> float:
    """Eight roundings of a 16-bit result or of TF32 factors; else what a long sum's order can change."""
    spec, dtype = problem.spec, problem.result.dtype
    if not jnp.issubdtype(dtype, jnp.floating):
        return 0
    roundings = [float(jnp.finfo(dtype).eps)]
    if precision := _precision_of(spec):
        floats = [each for each in problem.dtypes[:-1] if jnp.issubdtype(each, jnp.floating)]
        if isinstance(arithmetic := kernel_arithmetic(precision, floats, dtype), Arithmetic):
            roundings.append(
                float(jnp.finfo("float16" if arithmetic.mode == "tf32" else arithmetic.dtype).eps)
            )
    elif not getattr(spec, "reduction", UPDATE).rounds:
        return 0
    return max(8 * max(roundings), 1e-9 if max(roundings) < 1e-15 else SUM_TOLERANCE)


@functools.partial(jax.jit, static_argnums=2)
def _disagreements(found: jax.Array, expected: jax.Array, tolerance: float) -> jax.Array:
    if not tolerance:
        return jnp.sum((found != expected) & ((found == found) | (expected == expected)))
    found, expected = (x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in (found, expected))
    counted = jnp.isfinite(expected) & (expected != 0)
    typical = jnp.nan_to_num(jnp.mean(jnp.abs(expected), where=counted))
    return jnp.sum(~jnp.isclose(found, expected, tolerance, tolerance * typical, equal_nan=True))


def fault_of(call: Callable[[], Any], expected: jax.Array, tolerance: float) -> str | None:
    # The result may get the memory of the last right one, which would hide what a kernel leaves unwritten.
    jax.block_until_ready(jnp.full_like(expected, 113))
    wrong = int(_disagreements(call(), expected, tolerance))
    return f"{wrong:,} of its {expected.size:,} values disagree with XLA's" if wrong else None
