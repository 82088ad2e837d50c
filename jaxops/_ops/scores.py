"""The bodies of which max, min, logsumexp and softmax are made. JAX derives those of their derivatives.

Every backend must round a score in the same way, since a gradient finds the best terms by equality.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._ir.body import OPERAND, Body, Op
from jaxops._ir.reductions import Reduction
from jaxops._ops.formulas import composed, traced, where
from jaxops._ops.index.exponentials import weight_against


def negligible_gap(dtype: np.dtype) -> float:
    """A score that lies further below its reference gets no weight: under 1e-19 in float32."""
    return math.log(np.finfo(dtype).smallest_normal) / 2


@functools.cache
def score(combine: Reduction, extreme: Reduction, count: int, dtype: np.dtype) -> Body:
    """Some factors, joined from left to right.

    An infinity stays one, but an integer would wrap round. So one that stands for an empty extreme absorbs.
    """

    def joined(*factors: Any) -> Any:
        total = functools.reduce(combine.joined, factors or [jnp.asarray(combine.identity(dtype))])
        empty = extreme.identity(dtype)
        if count < 2 or not jnp.issubdtype(dtype, jnp.integer) or empty == 0:
            return total
        return lax.select(functools.reduce(lax.bitwise_or, (x == empty for x in factors)), empty, total)

    return traced(joined, [dtype] * count)


def _against_next(function: Any, scores: Body, count: int) -> Body:
    """`function` of a score of `count` factors, and of the factor after those."""
    return composed(function, count + 1, scores, Body((Op(OPERAND, scores.dtype.name, value=count),)))


@functools.cache
def ties(scores: Body, count: int) -> Body:
    """Whether a score is the one that the next factor holds. A NaN extreme comes from the NaNs."""
    return _against_next(lambda score, best: (score == best) | (score != score), scores, count)


@functools.cache
def exponentials(scores: Body, count: int) -> Body:
    """exp(score - reference), where the reference is the next factor, a constant that no score passes."""
    counts = _against_next(lambda score, top: ~(score - top < negligible_gap(scores.dtype)), scores, count)
    return where(counts, _against_next(weight_against, scores, count), count + 1)


@functools.cache
def softmax_weights(dtype: np.dtype) -> Body:
    """Of a value, the shift of its place's exponentials, and their sum."""

    def weight(value: Any, shift: Any, total: Any) -> jax.Array:
        return weight_against(value, shift) / total

    return traced(weight, [dtype] * 3)
