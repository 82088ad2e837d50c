"""Every operation in jax.lax: the lowering that always works."""

from collections.abc import Callable
from typing import Any

import jax

from jaxops._backends.common.results import run_apart
from jaxops._backends.common.wrapping import wrapped_first
from jaxops._backends.xla import dense, flat, joins, pointers, rows, sparse
from jaxops._backends.xla.masks import with_masks
from jaxops._core.backend import Fallback
from jaxops._core.operation import NEST, Problem
from jaxops._ir.join import is_join
from jaxops._ir.nest import PART, Nest


def _nest(problem: Problem[Nest], *given: Any) -> jax.Array:
    if is_join(problem.spec.indices):
        return joins.contract(_nest, problem, *given)
    problem, operands = wrapped_first(problem, given)
    nest = problem.spec
    if PART in nest.output:
        return run_apart(sparse.contract, problem, *operands)
    if run := flat.mergeable(problem):
        return flat.merged(_nest, problem, run, *operands)
    factors, indices, _ = nest.unpack(operands)
    if nest.is_gather:
        return rows.gather(nest.addressing, factors[0], indices, nest.empty)
    if nest.old:
        return rows.scatter(problem, operands[0], factors[0], indices)
    return sparse.contract(problem, *operands)


LOWERINGS: dict[str, Callable[..., jax.Array]] = {
    "einsum": dense.contract,
    "unary_einsum": dense.unary,
    "row_ids": pointers.row_ids,
    "pattern": joins.pattern,
    NEST: _nest,
}
BACKEND = Fallback(LOWERINGS, with_masks)
