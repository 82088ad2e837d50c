"""The terms of a contraction that compares them."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxops._core.reductions import EXP
from jaxops._ops.sparse.scored import Scored, Weighted


def scored_terms(spec: Scored, factors: Sequence[jax.Array], ones: jax.Array) -> jax.Array:
    """The factors broadcast together, and `ones` has their rank and dtype."""
    nothing = ones * spec.combine.identity(ones.dtype)
    score = functools.reduce(spec.combine.joined, factors[: spec.scores] or [nothing])
    if not isinstance(spec, Weighted):
        return score
    _, reference, rest = spec.parts(factors)
    if spec.judge is not EXP:
        counts = (score == reference) | (score != score)
        return jnp.where(counts, functools.reduce(jnp.multiply, rest or [ones]), 0)
    weight = jnp.exp(jnp.where(score == reference, 0, score - reference))
    return jnp.where(weight == 0, 0, functools.reduce(jnp.multiply, rest, weight))
