"""The formulas of a contraction that compares its terms."""

import functools
from collections.abc import Sequence

import numpy as np

from jaxops._backends.llvm.code import Value
from jaxops._backends.llvm.rows.exponential import exp_of_gap
from jaxops._backends.llvm.rows.lanes import Floats, Integers
from jaxops._backends.llvm.rows.work import Work
from jaxops._core.reductions import ADD, EXP
from jaxops._ops.sparse.scored import Scored, Weighted


def with_scores(work: Work, spec: Scored) -> Work:
    formula = "score" if not isinstance(spec, Weighted) else "exp" if spec.judge is EXP else "ties"
    return work._replace(formula=formula, combine=spec.combine.name, scores=spec.scores)


def scored_term(lanes: Floats | Integers, work: Work, factors: Sequence[Value], width: int) -> Value:
    builder, zeros, ones = lanes.builder, *(lanes.filled(np.int32(number), width) for number in (0, 1))
    parts = factors[: work.scores] or [zeros if work.combine == ADD.name else ones]
    score = functools.reduce(functools.partial(lanes.combined, work.combine), parts)
    if work.formula == "score":
        return score
    assert isinstance(lanes, Floats)
    reference, *rest = factors[work.scores :]
    if work.formula == "ties":
        is_best, is_nan = (
            builder.fcmp_ordered("==", score, reference),
            builder.fcmp_unordered("uno", score, score),
        )
        return builder.select(
            builder.or_(is_best, is_nan), functools.reduce(builder.fmul, rest or [ones]), zeros
        )
    weight = exp_of_gap(lanes, score, reference)
    product = functools.reduce(builder.fmul, rest, weight)
    return builder.select(builder.fcmp_ordered("==", weight, zeros), zeros, product) if rest else weight
