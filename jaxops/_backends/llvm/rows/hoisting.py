"""Gather once the numbers that a one-hot step would look up many times, as finite elements do.

The index then serves only as a mask, so vectors can run along its entries.
"""

import dataclasses
from typing import NamedTuple

from jaxops._backends.llvm.rows.work import FEWEST_LANES, RowWork
from jaxops._core.operation import Problem
from jaxops._ir.labels import volume
from jaxops._ir.nest import Nest
from jaxops._ir.patterns import written_out
from jaxops._ir.types import ArrayType

FEWEST_LOOKUPS = 4  # of each number


class Hoisted(NamedTuple):
    gathers: dict[int, Problem[Nest]]  # by the position of the factor that each replaces
    rest: Problem[Nest]


def hoisted(problem: Problem[Nest]) -> Hoisted:
    spec, sizes, operands = problem.spec, problem.sizes, list(problem.operands)
    terms, gathers = list(spec.factors), {}
    for at, term in enumerate(spec.factors):
        reach = spec.reach(term)
        is_looked_up = any(label in spec.given for label in term) and set(reach) <= set(spec.entries)
        if (
            is_looked_up
            and spec.is_product
            and not written_out(spec, sizes)
            and not spec.window
            and FEWEST_LOOKUPS * volume(reach, sizes) <= volume(spec.entries, sizes)
        ):
            indices = spec.indices_of(term, spec.unpack(problem.operands)[1])
            gathers[at] = problem.part(Nest.gather(spec.place(term), operands[at]), [operands[at], *indices])
            terms[at], operands[at] = reach, ArrayType(*gathers[at].result)
    rest = problem.part(dataclasses.replace(spec, factors=tuple(terms)), operands) if gathers else problem
    return Hoisted(gathers, rest)


def with_masked_lanes(work: RowWork) -> RowWork:
    """Rows of one number get vectors along their last axis, if no index that varies along it is followed."""
    axes = work.depth or (work.rows[1:] if work.targets is None else ())
    if (
        work.columns
        or not work.is_product
        or work.block
        or work.keeps_old
        or not axes
        or axes[-1].size < FEWEST_LANES
        or not work.total.startswith("float")
    ):
        return work
    last, factors = axes[-1], len(work.factors)
    varying = [at for at, stride in enumerate(last.strides[factors:-1]) if stride]
    if any(factor.steps[at] for factor in work.factors for at in varying) or 1 not in last.strides[:factors]:
        return work
    work = work._replace(indices=[x._replace(masks_lanes=at in varying) for at, x in enumerate(work.indices)])
    return work if work.depth else work._replace(rows=work.rows[:-1], columns=[last])
