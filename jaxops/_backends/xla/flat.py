"""Merge the indices of neighbouring axes into one. On a CPU, XLA would store a table of them side by side."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.arrays import align, cast
from jaxops._core.operation import Problem
from jaxops._ir.labels import Term, volume
from jaxops._ir.nest import Index, Nest, Promises
from jaxops._ir.reductions import ADD
from jaxops._ops.index.keys import PADDING

MOST_GROWTH = 8  # of the merged index over the largest operand


def _entries(nest: Nest, run: Term) -> Term:
    return tuple(x for x in nest.entries if any(x in nest.given[label].term for label in run))


def mergeable(problem: Problem[Nest]) -> Term:
    """Neighbouring labels of one tensor, which indices give and no other tensor has."""
    nest, sizes = problem.spec, problem.sizes
    is_plain = (nest.is_gather or nest.reduction is ADD) and not any(x.is_permuted for x in nest.indices)
    is_fixed = all(isinstance(size, int) and size for size in sizes.values())
    if not (is_plain and is_fixed and problem.platform == "cpu") or problem.partitioned:
        return ()
    own = {x for x in nest.given if sum(term.count(x) for term in nest.tensors) == 1}
    runs = (
        tuple(x) for term in nest.tensors for holds, x in itertools.groupby(term, own.__contains__) if holds
    )
    most = MOST_GROWTH * max(x.size for x in problem.operands)
    fitting = (x for x in runs if volume(x, sizes) < 2**31 and volume(_entries(nest, x), sizes) <= most)
    return next((run for run in fitting if len(run) > 1), ())


def _keys(nest: Nest, run: Term, arrays: Sequence[Any], clamps: bool) -> jax.Array:
    keys, inside, term = jnp.int32(0), [], _entries(nest, run)
    for label in run:
        index = nest.given[label]
        array = align(arrays[nest.indices.index(index)], index.term, term)
        nearest = jnp.clip(array, 0, min(index.classes - 1, jnp.iinfo(array.dtype).max))
        keys = keys * index.classes + cast(nearest, jnp.int32)
        inside.append(nearest == array)
    return keys if clamps else jnp.where(functools.reduce(jnp.logical_and, inside), keys, PADDING)


def merged(lower: Callable[..., jax.Array], problem: Problem[Nest], run: Term, *operands: Any) -> jax.Array:
    """`lower`, on the nest in which the first label of `run` stands for them all. No index wraps."""
    nest, (factors, indices, _) = problem.spec, problem.spec.unpack(operands)
    sizes = problem.sizes | {run[0]: volume(run, problem.sizes)}
    kept, clamps = (
        [index.label not in run for index in nest.indices],
        nest.is_gather and nest.promises.in_bounds,
    )
    *terms, output = (tuple(x for x in term if x not in run[1:]) for term in nest.tensors)
    flat = dataclasses.replace(
        nest,
        factors=tuple(terms),
        indices=(Index(run[0], _entries(nest, run), sizes[run[0]]), *itertools.compress(nest.indices, kept)),
        output=output,
        promises=Promises(clamps),
    )
    arrays = [*operands[: bool(nest.old)], *factors]
    arrays = [x.reshape([sizes[label] for label in term]) for x, term in zip(arrays, flat.inputs)]
    arrays += [_keys(nest, run, indices, clamps), *itertools.compress(indices, kept)]
    return lower(problem.part(flat, arrays), *arrays).reshape(problem.result.shape)
