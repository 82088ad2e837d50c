"""Transpose small tensors that indices address along their last axis, so that vectors can run along rows."""

import dataclasses
import functools

from jaxops._core.operation import Problem
from jaxops._ir.axes import strides_of
from jaxops._ir.join import is_join
from jaxops._ir.labels import Term, distinct, innermost, volume
from jaxops._ir.nest import PART, Nest
from jaxops._ir.patterns import written_out
from jaxops._ir.types import ArrayType

FEWEST_USES = 4  # of each element, which repay its copy
NARROWEST = 4
# Numbers that lie a multiple of this stride apart share a few sets of the cache. In a row of more than its
# ways, each use then costs so many times more.
SET_STRIDE, WAYS, CONFLICT = 256, 8, 16


def with_rows_last(problem: Problem[Nest]) -> Problem[Nest]:
    nest, sizes = problem.spec, problem.sizes
    is_special = nest.is_gather or nest.slices or nest.reduction.leader or PART in nest.output
    if is_special or not nest.is_blank or is_join(nest.indices) or written_out(nest, sizes):
        return problem
    largest = max(nest.tensors, key=lambda term: volume(term, sizes))
    last = functools.partial(innermost, sizes=sizes)

    def better(term: Term) -> Term:
        row = tuple(x for x in distinct(largest, term) if x in term and x in nest.window)
        uses, is_in_rows = volume(nest.reach(term), sizes), set(last(term)) <= set(nest.window)
        if volume(row, sizes) < NARROWEST or is_in_rows:
            return term
        conflicts = volume(row, sizes) > WAYS and all(
            strides_of(term, sizes)[x] % SET_STRIDE == 0 for x in row
        )
        if uses * (CONFLICT if conflicts else 1) < FEWEST_USES * volume(term, sizes):
            return term
        # Any tensor that such vectors would cross must be touched far less often.
        crossed = (x for x in nest.tensors if last(row)[0] in x and last(x) != last(row))
        rivals = (nest.reach(x) for x in crossed if not nest.given.keys() & x)
        if any(FEWEST_USES * volume(reach, sizes) > uses for reach in rivals):
            return term
        return (*(label for label in term if label not in row), *row)

    *factors, output = map(better, nest.tensors)
    spec = dataclasses.replace(nest, factors=tuple(factors), output=output)
    moved = (
        ArrayType(tuple(sizes[x] for x in term), y.dtype) for term, y in zip(spec.inputs, problem.operands)
    )
    return problem if spec == nest else dataclasses.replace(problem, spec=spec, operands=tuple(moved))
