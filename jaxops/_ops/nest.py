"""The primitive `jaxops_sparse_einsum`: any nest. Its derivatives and batches are nests again."""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from jaxops._core.arrays import Labelled, cast, cotangent_dtype, with_weak_type
from jaxops._core.operation import NEST, Operation
from jaxops._core.primitive import batch_by_label, bind, define_primitive, split_masks
from jaxops._core.sharding import cotangent_sharding
from jaxops._ir.body import Body
from jaxops._ir.labels import distinct
from jaxops._ir.nest import Nest
from jaxops._ir.reductions import ADD
from jaxops._ops.formulas import derivative, where
from jaxops._ops.index.shards import join_shards
from jaxops._ops.scores import ties

sparse_p = define_primitive(
    Operation("sparse_einsum", NEST, xla_runs_per_shard=True, across_shards=join_shards)
)


def _replaced(values: Sequence[Any], at: int, value: Any) -> tuple[Any, ...]:
    return (*values[:at], value, *values[at + 1 :])


def _sum_of(
    nest: Nest, body: Body, operands: Sequence[Any], more: Sequence[Labelled], params: dict[str, Any]
) -> jax.Array:
    """The sum of another body over the same terms, which may read some `more` factors."""
    count = len(nest.factors)
    factors = [*map(Labelled, operands, nest.factors), *more]
    kept = sorted(body.operands)
    for at, factor in enumerate(factors):  # one that is not read may still be all that loops over a label
        looped = distinct(nest.entries, nest.given, *(factors[x].term for x in kept))
        kept += [at] * (not set(factor.term) <= set(looped))
    terms, arrays = (tuple(getattr(factors[at], name) for at in kept) for name in ("term", "array"))
    summed = dataclasses.replace(nest, factors=terms, body=body.renumbered(kept.index), reduction=ADD)
    return bind(sparse_p, [*arrays, *operands[count:]], summed, **params)


def _tangent_parts(
    nest: Nest, primals: Sequence[Any], tangents: dict[int, Any], params: dict[str, Any]
) -> Iterator[jax.Array]:
    """A sum moves by the sum of each partial derivative of its body, times that factor's tangent."""
    for at, tangent in tangents.items():
        if nest.is_product:
            yield bind(sparse_p, _replaced(primals, at, tangent), nest, **params)
        elif body := derivative(nest.body, at, len(nest.factors)):
            yield _sum_of(nest, body, primals, [Labelled(tangent, nest.factors[at])], params)


def _extreme_parts(
    nest: Nest, best: jax.Array, primals: Sequence[Any], tangents: dict[int, Any], params: dict[str, Any]
) -> list[jax.Array]:
    """An extreme moves with the mean of the terms that tie for it."""
    count, reference = len(nest.factors), Labelled(lax.stop_gradient(best), nest.output)
    is_best = ties(nest.body, count)
    parts = [
        _sum_of(
            nest,
            where(is_best, body, count + 2),
            primals,
            [reference, Labelled(tangent, nest.factors[at])],
            params,
        )
        for at, tangent in tangents.items()
        if (body := derivative(nest.body, at, count + 1))
    ]
    tied = _sum_of(
        nest, where(is_best, Body.product(0, nest.body.dtype), count + 1), primals, [reference], params
    )
    return parts and [functools.reduce(operator.add, parts) / jnp.maximum(tied, 1)]


def _jvp(primals: Sequence[Any], all_tangents: Sequence[Any], *, spec: Nest, **params: Any) -> Any:
    primals, params["masks"] = split_masks(primals, params["masks"])
    result, is_smooth = bind(sparse_p, primals, spec, **params), jnp.issubdtype(spec.dtype, jnp.inexact)
    tangents = {at: x for at, x in enumerate(all_tangents) if type(x) is not ad.Zero and is_smooth}
    if spec.reduction is not ADD and tangents:
        parts = _extreme_parts(spec, result, primals, tangents, params)
    else:
        parts = list(_tangent_parts(spec, primals, tangents, params))
    return result, functools.reduce(operator.add, parts) if parts else ad.Zero(
        jax.typeof(result).to_tangent_aval()
    )


# The body is linear in the unknown factor, so that and the output play symmetric roles: they change places.
def _transpose(cotangent: Any, *operands: Any, spec: Nest, options: Any, masks: Any, **_: Any) -> Any:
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


ad.primitive_jvps[sparse_p] = _jvp
ad.primitive_transposes[sparse_p] = _transpose
batching.fancy_primitive_batchers[sparse_p] = functools.partial(batch_by_label, sparse_p)
