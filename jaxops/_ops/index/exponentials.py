"""The terms of the reduction EXP."""

import jax
import jax.numpy as jnp

from jaxops._ops.tangents import with_tangent_of


def finite_below(highest: jax.Array) -> jax.Array:
    """A shift for exponentials that is never -inf."""
    return jnp.where(highest == -jnp.inf, 0, highest)


def as_reference(highest: jax.Array) -> jax.Array:
    """What gives no weight to a term of -inf."""
    return jnp.where(highest == -jnp.inf, jnp.inf, highest)


def weight_against(values: jax.Array, shift: jax.Array) -> jax.Array:
    """exp(values - shift) for a constant shift. Against +inf, a value of +inf weighs 1, and moves."""
    return jnp.exp(with_tangent_of(jnp.where(values == shift, 0, values - shift), values))
