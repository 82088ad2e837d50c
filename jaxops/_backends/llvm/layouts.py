"""Transpose small tensors that indices address along their last axis, so that vectors can run along rows."""

import dataclasses

from jaxops._core.operation import Problem
from jaxops._ir.join import is_join
from jaxops._ir.labels import Term, volume
from jaxops._ir.nest import PART, Nest
from jaxops._ir.patterns import written_out
from jaxops._ir.types import ArrayType

FEWEST_USES = 4  # of each element, which repay its copy
NARROWEST = 4


def with_rows_last(problem: Problem[Nest]) -> Problem[Nest]:
    nest, sizes = problem.spec, problem.sizes
    if nest.old or nest.is_gather or PART in nest.output or is_join(nest.indices) or written_out(nest, sizes):
        return problem

    def last(term: Term) -> Term:
        return tuple(label for label in term if sizes[label] > 1)[-1:]

    def better(term: Term) -> Term:
        row, uses = tuple(x for x in term if x in nest.window), volume(nest.reach(term), sizes)
        if (
            volume(row, sizes) < NARROWEST
            or last(term) == last(row)
            or uses < FEWEST_USES * volume(term, sizes)
        ):
            return term
        # Any tensor that such vectors would cross must be touched far less often.
        crossed = (x for x in nest.tensors if last(row)[0] in x and last(x) != last(row))
        rivals = (nest.reach(x) for x in crossed if not nest.given.keys() & x)
        if any(FEWEST_USES * volume(reach, sizes) > uses for reach in rivals):
            return term
        return (*(label for label in term if label not in row), *row)

    *factors, output = map(better, nest.tensors)
    moved = (ArrayType(tuple(sizes[x] for x in term), y.dtype) for term, y in zip(factors, problem.operands))
    spec = dataclasses.replace(nest, factors=tuple(factors), output=output)
    return dataclasses.replace(problem, spec=spec, operands=(*moved, *problem.operands[len(factors) :]))
