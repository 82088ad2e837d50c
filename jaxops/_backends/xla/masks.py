"""Apply a product's masks around any backend's lowering of the product without them.

Masks only keep infinities and NaNs out of absent terms. Where they would cost a copy of a large operand, or a
matmul, the product is taken without them for as long as its data are finite.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._backends.xla.sparse import contract
from jaxops._backends.xla.sparse_whole import gathered
from jaxops._core.arrays import Labelled, align, cast
from jaxops._core.labels import Term, fresh_label
from jaxops._core.operation import Problem
from jaxops._ops.dense.spec import Contraction
from jaxops._ops.sparse.spec import Index, Sparse

CACHED_ELEMENTS = 1 << 17  # a smaller array is masked in less time than a branch takes


def _as_sparse(spec: Contraction | Sparse) -> Sparse:
    is_dense = isinstance(spec, Contraction)
    return Sparse(spec.inputs, (), spec.output, spec.dtype, spec.precision) if is_dense else spec  # type: ignore[return-value]


def _lacking(spec: Sparse, mask: Term) -> list[int]:
    """The tensors that cannot hold the mask. If there are two, zeroing the others is not enough."""
    return [at for at, term in enumerate(spec.tensors) if not set(mask) <= set(term)]


def _suspects(spec: Sparse, mask: Term) -> Sequence[int]:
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


def _term_by_term(problem: Problem[Sparse], operands: Sequence[Any], masks: Sequence[Labelled]) -> jax.Array:
    """A mask becomes an index of one class, which is padding wherever the mask is false."""
    spec, (factors, indices, orders) = problem.spec, problem.spec.unpack(operands)
    for mask in masks:
        keeps, term = gathered(problem, mask.term, mask.array, indices)
        index = Index(fresh_label("mask", spec.given, *spec.inputs), term, 1)
        spec = dataclasses.replace(spec, indices=(*spec.indices, index))
        indices = [*indices, cast(keeps, jnp.int32) - 1]
    operands = [*factors, *indices, *(order for order in orders if order is not None)]
    return contract(problem.part(spec, operands), *operands)


def _is_finite(arrays: Sequence[Any]) -> jax.Array:
    return functools.reduce(jnp.logical_and, (jnp.isfinite(array).all() for array in arrays), jnp.array(True))


def with_masks(
    problem: Problem, run: Callable[..., jax.Array], terms: Sequence[Term], *given: Any
) -> jax.Array:
    """`given` holds the problem's operands, and then a mask for each of `terms`."""
    spec, operands = _as_sparse(problem.spec), given[: len(problem.operands)]
    masks, factors = list(map(Labelled, given[len(operands) :], terms)), operands[: len(spec.factors)]
    spanning = [mask for mask in masks if len(_lacking(spec, mask.term)) > 1]

    def exactly() -> jax.Array:
        zeroed = [
            *map(functools.partial(_zeroed, masks=masks), factors, spec.factors),
            *operands[len(factors) :],
        ]
        total = _term_by_term(problem.part(spec, zeroed), zeroed, spanning) if spanning else run(*zeroed)
        return _zeroed(total, spec.output, masks)

    sizes = [array.size for array in (*factors, problem.result)]
    is_fixed = all(isinstance(size, int) for size in sizes)
    # On a GPU a branch waits for the host, and XLA fuses a mask with its neighbours.
    if not spanning and not (is_fixed and problem.platform == "cpu" and max(sizes) >= CACHED_ELEMENTS):
        return exactly()
    suspects = {at for term in terms for at in _suspects(spec, term)}
    if is_fixed and sum(sizes[at] for at in suspects) <= sizes[-1]:
        return lax.cond(_is_finite([factors[at] for at in suspects]), lambda: run(*operands), exactly)
    unmasked = run(*operands)
    return lax.cond(_is_finite([unmasked]), lambda: unmasked, exactly)
