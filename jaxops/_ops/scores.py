"""The bodies of which max, min, logsumexp and softmax are made. JAX derives those of their derivatives.

A gradient computes each score again to find the best terms, perhaps on another backend.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._core.arrays import cast
from jaxops._ir.body import CONSTANT, OPERAND, Body, Call, Op
from jaxops._ir.reductions import Reduction
from jaxops._ops.formulas import evaluate, results_of
from jaxops._ops.index.exponentials import weight_against
from jaxops._ops.tangents import with_tangent_of
from jaxops._ops.tracing import composed, traced

# These round nothing.
_EXACT = [
    "neg",
    "abs",
    "sign",
    "max",
    "min",
    "clamp",
    "select_n",
    "floor",
    "ceil",
    "round_to_even",
    "round_away",
    "operand",
    "constant",
]
DOUBTED_ULPS = 8  # by which two backends may differ in one operation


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
        if count < 2 or combine.compares or not jnp.issubdtype(dtype, jnp.integer) or empty == 0:
            return total
        return lax.select(functools.reduce(lax.bitwise_or, (x == empty for x in factors)), empty, total)

    return traced(joined, [dtype] * count)


def _against_next(function: Any, scores: Body, count: int) -> Body:
    """`function` of a score of `count` factors, and of the factor after those."""
    return composed(function, count + 1, scores, Body((Op(OPERAND, scores.dtype.name, value=count),)))


def _rounds(op: Op) -> bool:
    return op.dtype in ("float32", "float64") and op.name not in _EXACT


def _is_reproducible(body: Body) -> bool:
    """Whether every backend rounds it alike: no compiler could fuse two operations or regroup constants."""

    def has_constant(op: Op) -> bool:
        return any(body.ops[at].name == CONSTANT for at in op.arguments)

    def source(at: int) -> Op:
        return source(op.arguments[0]) if (op := body.ops[at]).name == "neg" else op

    return all(
        op.name in ("add", "sub", "mul")
        and not any(
            _rounds(x) and ((x.name == "mul" != op.name) or (has_constant(x) and has_constant(op)))
            for x in map(source, op.arguments)
        )
        for op in filter(_rounds, body.ops)
    )


def _doubt(body: Body, factors: Sequence[Any]) -> jax.Array:
    """How far the score moves, to first order, if each operation is off by DOUBTED_ULPS."""
    doubted = {at: np.zeros((), op.dtype) for at, op in enumerate(body.ops) if _rounds(op)}

    def with_errors(errors: dict[int, Any]) -> jax.Array:
        def change(at: int, op: Op, value: Any) -> Any:
            still = lax.stop_gradient(value)
            value = still if isinstance(op.value, Call) else value
            return with_tangent_of(still, value + errors[at] * still) if at in errors else value

        return results_of(body, factors, change)[0]

    slopes = jax.grad(with_errors)(doubted).values()
    total = sum(cast(abs(x) * (DOUBTED_ULPS * np.finfo(x.dtype).eps), body.dtype) for x in slopes)
    return jnp.where(jnp.isfinite(total), total, 0)


@functools.lru_cache(1024)
def ties(scores: Body, count: int) -> Body:
    """Whether a score is the one that the next factor holds. A NaN extreme comes from the NaNs."""
    if _is_reproducible(plain := scores.plain):
        return _against_next(lambda score, best: (score == best) | (score != score), scores, count)

    def is_near(*factors: Any) -> jax.Array:
        score, best = evaluate(plain, factors), factors[count]
        return (score == best) | (score != score) | (abs(score - best) <= _doubt(plain, factors))

    return traced(is_near, [*(scores.operands.get(at, bool) for at in range(count)), plain.dtype])


@functools.lru_cache(1024)
def exponentials(scores: Body, count: int) -> Body:
    """exp(score - reference), where the reference is the next factor, a constant that no score passes."""
    counts = _against_next(lambda score, top: ~(score - top < negligible_gap(scores.dtype)), scores, count)
    return _against_next(weight_against, scores, count).where(counts)


@functools.cache
def softmax_weights(dtype: np.dtype) -> Body:
    """Of a value, the shift of its place's exponentials, and their sum."""

    def weight(value: Any, shift: Any, total: Any) -> jax.Array:
        return weight_against(value, shift) / total

    return traced(weight, [dtype] * 3)
