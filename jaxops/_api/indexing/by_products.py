"""Divide each place by the product of its updates, or raise it to that power."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.arrays import Labelled, cast, with_weak_type
from jaxops._core.sharding import cotangent_sharding
from jaxops._ir.reductions import ADD, MUL, Reduction
from jaxops._ir.types import accumulator_dtype
from jaxops._ops.index.factors import is_normal, power_of_two
from jaxops._ops.index.primitive import Places

# The front end forms these by ADD and MUL, so no backend meets them.
DIVIDE = Reduction("divide", MUL.identity, rounds=True)
POWER = Reduction("power", MUL.identity, rounds=True)


def _quotient(x: jax.Array, values: jax.Array, scatter: Callable[..., jax.Array]) -> jax.Array:
    """x over a product that may be out of range where the quotient is not. A rough logarithm scales it."""
    info = jnp.finfo(x.dtype)
    bits = scatter(jnp.zeros_like(x, info.dtype), jnp.log2(abs(jax.lax.stop_gradient(values))), ADD)
    is_finite, margin = jnp.isfinite(bits), info.maxexp // 4
    shift = jnp.where(is_finite, jnp.clip(bits, -margin, margin) - bits, 0)
    scale = cast(power_of_two(jnp.clip(shift, info.minexp, info.maxexp - 1), x.dtype), x.dtype)
    divisor = scatter(scale, values, MUL)
    # Past the reach of any scale it must still be finite and not 0, for an x that is 0 or infinite.
    bound = cast(jnp.where(bits > 0, info.max, info.tiny), x.dtype)
    bound = bound if jnp.iscomplexobj(x) else jnp.where(jnp.signbit(divisor), -bound, bound)
    quotient = x / jnp.where(is_finite & ~is_normal(divisor), bound, divisor)
    return jnp.where(shift == 0, quotient, quotient * scale)


def by_product(places: Places, x: Any, updates: Labelled, reduction: Reduction) -> jax.Array:
    """It computes with every place of x, so an untouched one may not keep its bits."""
    wide = accumulator_dtype(x.dtype) if jnp.issubdtype(x.dtype, jnp.inexact) else x.dtype
    base, values = cast(x, wide), cast(updates.array, wide)

    def scatter(start: jax.Array, values: jax.Array, each: Reduction) -> jax.Array:
        return places.write(start, values, updates.term, each, cotangent_sharding(jax.typeof(x)))

    if reduction is DIVIDE:
        result = _quotient(base, values, scatter)
    else:
        result = jnp.power(base, scatter(jnp.ones_like(base), values, MUL))
    return with_weak_type(cast(result, x.dtype), jax.typeof(x).weak_type)
