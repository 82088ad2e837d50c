"""The primitive `jaxops_sparse_einsum`. Its derivatives and batches are such contractions again."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from jaxops._core.arrays import cast, cotangent_dtype, with_weak_type
from jaxops._core.labels import fresh_label, with_label
from jaxops._core.operation import Operation
from jaxops._core.primitive import batched_masks, bind, define_primitive, split_masks
from jaxops._core.reductions import ADD, EXP, MUL
from jaxops._core.sharding import MeshAxes, batched_sharding, cotangent_sharding
from jaxops._ops.index.shards import extreme_across
from jaxops._ops.sparse.scored import Extreme, Weighted
from jaxops._ops.sparse.spec import Sparse


def _across(spec: Sparse, axes: MeshAxes, run: Callable[..., jax.Array], *shards: Any) -> jax.Array:
    part = run(*shards)
    return jax.lax.psum(part, axes) if spec.reduction is ADD else extreme_across(part, axes, spec.reduction)


sparse_p = define_primitive(Operation("sparse_einsum", xla_runs_per_shard=True, across_shards=_across))


def _replaced(values: Sequence[Any], at: int, value: Any) -> tuple[Any, ...]:
    return (*values[:at], value, *values[at + 1 :])


def _weighted_score_tangents(
    spec: Weighted, primals: Sequence[Any], tangents: dict[int, Any], params: dict[str, Any]
) -> Iterator[jax.Array]:
    """The parts of the sum in which each term is also multiplied by the tangent of its score."""
    count = len(spec.factors)
    for at in (at for at in tangents if at < spec.scores):
        involved = range(spec.scores) if spec.combine is MUL else [at]
        arrays = [tangents[at] if own == at else primals[own] for own in involved]
        longer = spec.with_factors([spec.factors[own] for own in involved])
        yield bind(sparse_p, [*primals[:count], *arrays, *primals[count:]], longer, **params)


# An extreme moves with the mean of the scores that tie for it.
def _extreme_tangent(
    spec: Extreme, best: jax.Array, primals: Sequence[Any], tangents: dict[int, Any], params: dict[str, Any]
) -> jax.Array:
    ties, operands = spec.weighted(spec.judge), [*primals[: spec.scores], best, *primals[spec.scores :]]
    total = functools.reduce(operator.add, _weighted_score_tangents(ties, operands, tangents, params))
    return total / jnp.maximum(bind(sparse_p, operands, ties, **params), 1)


# A sum is linear in each factor. Only an exponential weight moves: by itself, times its score's move.
def _sparse_jvp(primals: Sequence[Any], all_tangents: Sequence[Any], *, spec: Sparse, **params: Any) -> Any:
    primals, params["masks"] = split_masks(primals, params["masks"])
    result = bind(sparse_p, primals, spec, **params)
    is_smooth = jnp.issubdtype(spec.dtype, jnp.inexact)
    tangents = {at: x for at, x in enumerate(all_tangents) if type(x) is not ad.Zero and is_smooth}
    if isinstance(spec, Extreme) and tangents:
        return result, _extreme_tangent(spec, result, primals, tangents, params)
    first = spec.scores + 1 if isinstance(spec, Weighted) else 0
    parts = [
        bind(sparse_p, _replaced(primals, at, x), spec, **params) for at, x in tangents.items() if at >= first
    ]
    if isinstance(spec, Weighted) and spec.judge is EXP:
        parts += _weighted_score_tangents(spec, primals, tangents, params)
    tangent = (
        functools.reduce(operator.add, parts) if parts else ad.Zero(jax.typeof(result).to_tangent_aval())
    )
    return result, tangent


# Factors and output play symmetric roles: a factor's cotangent has the two change places.
def _sparse_transpose(
    cotangent: Any, *operands: Any, spec: Sparse, options: Any, masks: Any, **_: Any
) -> Any:
    own, masks = split_masks(operands, masks)

    def of_factor(at: int, aval: Any) -> jax.Array:
        factors, dtype = _replaced(spec.factors, at, spec.output), cotangent_dtype(aval, cotangent)
        back = dataclasses.replace(spec, factors=factors, output=spec.factors[at], dtype=dtype)
        total = bind(
            sparse_p, _replaced(own, at, cotangent), back, options, cotangent_sharding(aval), masks=masks
        )
        return with_weak_type(cast(total, dtype), aval.weak_type)

    return [
        of_factor(at, operand.aval)
        if ad.is_undefined_primal(operand) and type(cotangent) is not ad.Zero
        else None
        for at, operand in enumerate(operands)
    ]


def _sparse_batch(
    axis_data: Any,
    operands: Sequence[Any],
    axes: Sequence[Any],
    *,
    spec: Sparse,
    out_sharding: Any,
    **params: Any,
) -> Any:
    operands, masks = split_masks(operands, params.pop("masks"))
    if all(axis is None for axis in axes[: len(operands)]):
        masks = batched_masks(masks, axes, None)
        return bind(sparse_p, operands, spec, out_sharding=out_sharding, masks=masks, **params), None
    label = fresh_label("vmap", spec.given, *spec.inputs)
    factors, indices, orders = spec.unpack(
        [with_label(term, axis, label) for term, axis in zip(spec.inputs, axes)]
    )
    mapped = (
        index._replace(term=term, order=order) for index, term, order in zip(spec.indices, indices, orders)
    )
    spec = dataclasses.replace(
        spec, factors=tuple(factors), indices=tuple(mapped), output=(label, *spec.output)
    )
    params["masks"] = batched_masks(masks, axes, label)
    return bind(sparse_p, operands, spec, out_sharding=batched_sharding(out_sharding, axis_data), **params), 0


ad.primitive_jvps[sparse_p] = _sparse_jvp
ad.primitive_transposes[sparse_p] = _sparse_transpose
batching.fancy_primitive_batchers[sparse_p] = _sparse_batch
