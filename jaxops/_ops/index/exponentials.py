"""The terms of the reduction EXP. Softmax forms the same ones, so that XLA computes them once."""

import jax
import jax.numpy as jnp

from jaxops._core.reductions import EXP


def finite_below(highest: jax.Array) -> jax.Array:
    """The shift of the exponentials."""
    return jnp.where(highest == -jnp.inf, 0, highest)


def shifted_exp(values: jax.Array, shift: jax.Array) -> jax.Array:
    """exp(values - shift), in which each value of +inf weighs 1 against a shift of +inf."""
    return jnp.exp(jnp.where((values == jnp.inf) & (shift == jnp.inf), 0, values - shift))


def logsumexp_of(highest: jax.Array, total: jax.Array) -> jax.Array:
    """`total` is the sum of exp(term - highest). Where every term is -inf the gradient is 0."""
    return EXP.finish(highest, jnp.where(highest == -jnp.inf, 1, total))


def as_reference(highest: jax.Array) -> jax.Array:
    """What gives no weight to a term of -inf."""
    return jnp.where(highest == -jnp.inf, jnp.inf, highest)


@jax.custom_jvp
def weight_against(values: jax.Array, shift: jax.Array) -> jax.Array:
    """exp(values - shift) for a constant shift. A value of +inf keeps its share of the gradient."""
    return shifted_exp(values, shift)


weight_against.defjvps(lambda tangent, weight, *_: weight * tangent, None)
