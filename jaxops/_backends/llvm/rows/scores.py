"""The formulas of a contraction that compares its terms."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from jaxops._backends.llvm.code import Value
from jaxops._backends.llvm.rows.exponential import exp_of_gap
from jaxops._backends.llvm.rows.lanes import Floats, Integers
from jaxops._backends.llvm.rows.work import Work
from jaxops._core.reductions import ADD
from jaxops._ops.sparse.scored import negligible_gap


def scored_term(lanes: Floats | Integers, work: Work, factors: Sequence[Value], width: int) -> Value:
    builder, zeros, ones = lanes.builder, *(lanes.filled(np.int32(number), width) for number in (0, 1))
    parts = factors[: work.scores] or [zeros if work.combine == ADD.name else ones]
    score = functools.reduce(functools.partial(lanes.combined, work.combine), parts)
    if work.formula == "score":
        return score
    assert isinstance(lanes, Floats)
    reference, *rest = factors[work.scores :]
    if work.formula == "ties":
        counts = builder.fcmp_ordered("==", score, reference)
        if work.has_nans:
            counts = builder.or_(counts, builder.fcmp_unordered("uno", score, score))
        return builder.select(counts, functools.reduce(builder.fmul, rest or [ones]), zeros)

    # A matmul serves most dense work, unless the scores lie far apart. Then few vectors have any weight.
    floor = negligible_gap(lanes.arithmetic.dtype) if work.packed else math.log(np.finfo(work.total).tiny)
    lowest = lanes.arithmetic.filled(width, floor)
    counts = builder.fcmp_unordered(">=", builder.fsub(score, reference), lowest)

    def weighted() -> list[Value]:
        product = functools.reduce(builder.fmul, rest, exp_of_gap(lanes, score, reference))
        return [builder.select(counts, product, zeros) if rest or work.packed else product]

    if not work.packed:
        return weighted()[0]
    bits = builder.bitcast(counts, ir.IntType(width))
    return lanes.code.updated_when(builder.icmp_unsigned("!=", bits, bits.type(0)), [zeros], weighted)[0]
