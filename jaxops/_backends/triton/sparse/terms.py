"""Triton functions that make terms of loaded factors, and reduce them. `RULE` is a `launches.Rule`."""

import triton
import triton.language as tl


@triton.jit
def term_of(factors: tl.tuple, RULE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    score = factors[0] if RULE.scores > 0 else tl.full((1,), int(RULE.combine == "mul"), DTYPE)
    for f in tl.static_range(1, RULE.scores):
        score = score * factors[f] if RULE.combine == "mul" else score + factors[f]
    if RULE.weight == "none":
        term = score
    else:
        reference = factors[RULE.scores]
        if RULE.weight == "exp":
            term = tl.exp(tl.where(score == reference, 0, score - reference))
            counts = term != 0
        else:
            term = tl.full((1,), 1, DTYPE)
            counts = (score == reference) | (score != score)
        for f in tl.static_range(RULE.scores + 1, len(factors)):
            term = term * factors[f]
        term = tl.where(counts, term, 0)
    return term


@triton.jit
def joined(a: tl.tensor, b: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    if RULE.reduction == "add":
        result = a + b
    elif RULE.reduction == "min":
        result = tl.minimum(a, b, tl.PropagateNan.ALL)
    else:
        result = tl.maximum(a, b, tl.PropagateNan.ALL)
    return result


@triton.jit
def reduced(terms: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    """Along the last axis."""
    if RULE.reduction == "add":
        result = tl.sum(terms, -1)
    else:
        result = tl.min(terms, -1) if RULE.reduction == "min" else tl.max(terms, -1)
        if terms.dtype.is_floating():  # those two pass over NaN
            result += tl.sum(tl.where(terms != terms, terms, 0), -1)
    return result
