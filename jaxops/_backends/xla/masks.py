"""Apply a product's masks around any backend's lowering of the product without them.

Masks only keep infinities and NaNs out of absent terms. Where they would cost a copy of a large operand, or a
matmul, the product is taken without them for as long as its data are finite.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._backends.xla.sparse import contract
from jaxops._core.arrays import Labelled, align, are_fixed
from jaxops._core.masks import Recipe, split_masks
from jaxops._core.operation import Problem
from jaxops._ir.labels import Term
from jaxops._ir.nest import Nest
from jaxops._ops.tracing import traced

CACHED_ELEMENTS = 1 << 17  # a smaller array is masked in less time than a branch takes
MARKING = 32  # elements are masked in the time that it takes to mark the place of one index


def _as_nest(problem: Problem) -> Nest:
    if isinstance(spec := problem.spec, Nest):
        return spec
    return Nest.sum_of_products(spec.inputs, (), spec.output, spec.dtype, spec.precision, problem.dtypes)


def _lacking(spec: Nest, mask: Term) -> list[int]:
    """The tensors that cannot hold the mask. If there are two, zeroing the others is not enough."""
    return [at for at, term in enumerate(spec.tensors) if not set(mask) <= set(term)]


def _suspects(spec: Nest, mask: Term) -> Sequence[int]:
    """The factors whose infinities could show without the mask.

    Where only one of a pair holds the mask, its masked elements reach only the result's. They are 0, or
    those are not used.
    """
    lacking = _lacking(spec, mask)
    return lacking if len(spec.factors) == 2 and lacking in ([0], [1]) else range(len(spec.factors))


def _zeroed(array: Any, term: Term, masks: Sequence[Labelled]) -> jax.Array:
    for mask in (mask for mask in masks if set(mask.term) <= set(term)):
        array = jnp.where(align(*mask, term), array, jnp.zeros((), array.dtype))
    return array


def _term_by_term(problem: Problem[Nest], operands: Sequence[Any], masks: Sequence[Labelled]) -> jax.Array:
    spec, count = problem.spec, len(problem.spec.factors)
    total = count + len(masks)
    holds = traced(lambda *factors: functools.reduce(lax.bitwise_and, factors[count:]), [bool] * total)
    terms = (*spec.factors, *(mask.term for mask in masks))
    spec = dataclasses.replace(spec, factors=terms, body=spec.body.where(holds))
    operands = [*operands[:count], *(mask.array for mask in masks), *operands[count:]]
    return contract(problem.part(spec, operands), *operands)


def _is_finite(arrays: Sequence[Any]) -> jax.Array:
    return functools.reduce(jnp.logical_and, (jnp.isfinite(array).all() for array in arrays), jnp.array(True))


def with_masks(
    problem: Problem, run: Callable[..., jax.Array], recipes: Sequence[Recipe], *given: Any
) -> jax.Array:
    """`given` holds the problem's operands, and then the sources of the masks."""
    spec, (operands, unmade) = _as_nest(problem), split_masks(given, recipes)
    factors, terms = operands[: len(spec.factors)], [recipe.term for recipe in recipes]
    spans = [len(_lacking(spec, term)) > 1 for term in terms]

    def exactly() -> jax.Array:
        masks = [mask.made() for mask in unmade]
        spanning = list(itertools.compress(masks, spans))
        zeroed = [
            *map(functools.partial(_zeroed, masks=masks), factors, spec.factors),
            *operands[len(factors) :],
        ]
        total = _term_by_term(problem.part(spec, zeroed), zeroed, spanning) if spanning else run(*zeroed)
        return _zeroed(total, spec.output, masks)

    sizes = [array.size for array in (*factors, problem.result)]
    marked = [MARKING * x.size for mask in unmade if mask.recipe.make for x in mask.sources]
    is_fixed = are_fixed((*sizes, *marked))
    # On a GPU a branch waits for the host. XLA fuses a mask with elementwise work on any device.
    saves = is_fixed and problem.platform == "cpu" and max(*sizes, *marked) >= CACHED_ELEMENTS
    if not any(spans) and not (saves and (spec.reduces or spec.indices or sum(marked) > max(sizes))):
        return exactly()
    suspects = {at for term in terms for at in _suspects(spec, term)}
    if is_fixed and sum(sizes[at] for at in suspects) <= sizes[-1]:
        return lax.cond(_is_finite([factors[at] for at in suspects]), lambda: run(*operands), exactly)
    unmasked = run(*operands)
    return lax.cond(_is_finite([unmasked]), lambda: unmasked, exactly)
