"""The bodies of which max, min, logsumexp and softmax are made. JAX derives those of their derivatives.

A gradient computes each score again to find the best terms. `pinned` makes a backend round it alike each
time. Another backend may still differ a little, so a term is best if it is within some slack of the extreme.
That is never more than half the way to the runner-up, which `census` finds.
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
from jaxops._ir.body import CONSTANT, MARKERS, OPERAND, Body, Call, Op, Ops
from jaxops._ir.reductions import Reduction
from jaxops._ops.formulas import evaluate, results_of
from jaxops._ops.index.exponentials import weight_against
from jaxops._ops.tangents import with_tangent_of
from jaxops._ops.tracing import composed, traced

# These round nothing.
_ROUNDINGS = ("floor", "ceil", "round_to_even", "round_away")
_EXACT = (OPERAND, CONSTANT, "neg", "abs", "sign", "max", "min", "clamp", "select_n", *_ROUNDINGS)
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


def _rounds(op: Op, body: Body) -> bool:
    is_modulus = op.name == "abs" and "complex" in body.ops[op.arguments[0]].dtype
    return op.dtype in ("float32", "float64") and (op.name not in _EXACT or is_modulus)


def is_reproducible(body: Body) -> bool:
    """Whether every backend rounds it alike: no compiler could fuse two operations or regroup constants."""

    def has_constant(op: Op) -> bool:
        return any(body.ops[at].name == CONSTANT for at in op.arguments)

    def source(at: int) -> Op:
        return source(op.arguments[0]) if (op := body.ops[at]).name == "neg" else op

    return all(
        op.name in ("add", "sub", "mul")
        and not any(
            _rounds(x, body) and ((x.name == "mul" != op.name) or (has_constant(x) and has_constant(op)))
            for x in map(source, op.arguments)
        )
        for op in body.ops
        if _rounds(op, body)
    )


def _doubt(body: Body, factors: Sequence[Any]) -> jax.Array:
    """How far the score moves, to first order, if each operation is off by DOUBTED_ULPS."""
    doubted = {at: np.zeros((), op.dtype) for at, op in enumerate(body.ops) if _rounds(op, body)}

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
def pinned(scores: Body) -> Body:
    """The same, but no product can be fused with a sum, as it might be in one kernel and not in another."""
    if is_reproducible(scores.plain):
        return scores
    (still, with_tangent), ops, moved = MARKERS, Ops(), list[int]()
    for op in scores.plain.ops:
        at = ops.add(op._replace(arguments=tuple(moved[at] for at in op.arguments)))
        if op.name == OPERAND:
            at = ops.apply(still, at)
        elif op.name == "mul" and _rounds(op, scores.plain):
            at = ops.apply("select_n", ops.add(Op("ne", "bool", (at, at))), at, ops.apply("add", at, at))
        moved.append(at)
    return ops.finished(ops.apply(with_tangent, ops.cast(moved[-1], scores.dtype.name), *ops.include(scores)))


def _compared(scores: Body, count: int, more: int, function: Any) -> Body:
    """`function` of a score's gap to the next factor, of whether that is mere rounding, and of `more`."""
    plain = scores.plain

    def whole(*factors: Any) -> Any:
        score, (best, *rest) = evaluate(plain, factors := lax.stop_gradient(factors)), factors[count:]
        gap = jnp.where(is_tied(score, best), 0, abs(score - best))
        return function(gap, gap <= _doubt(plain, factors), *rest)

    return traced(
        whole, [*(scores.operands.get(at, bool) for at in range(count)), *[plain.dtype] * (1 + more)]
    )


@functools.lru_cache(1024)
def census(scores: Body, count: int) -> list[Body]:
    """Whether a score is the next factor, whether it is near that, and 1 / gap if it is only near."""
    return [
        _compared(scores, count, 0, function)
        for function in (
            lambda gap, _: gap == 0,
            lambda _, is_near: is_near,
            lambda gap, is_near: jnp.where(is_near & (gap != 0), 1 / gap, 0),
        )
    ]


def is_tied(score: Any, best: Any) -> Any:
    """A NaN extreme comes from the NaNs."""
    return (score == best) | (score != score)


@functools.lru_cache(1024)
def ties(scores: Body, count: int) -> Body:
    """Whether a score is the one that the next factor holds.

    Unless it `is_reproducible`, one more factor holds the slack.
    """
    if is_reproducible(scores.plain):
        return _against_next(is_tied, scores, count)
    return _compared(scores, count, 1, lambda gap, is_near, slack: is_near & (gap <= slack))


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
