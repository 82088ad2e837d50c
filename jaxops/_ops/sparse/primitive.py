"""The primitive `jaxops_sparse_einsum`. Its derivatives and batches are such contractions again."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from jaxops._core.arrays import cast, cotangent_dtype, with_weak_type
from jaxops._core.labels import fresh_label, with_label
from jaxops._core.operation import Operation
from jaxops._core.primitive import bind, define_primitive
from jaxops._core.sharding import batched_sharding, cotangent_sharding
from jaxops._ops.sparse.spec import Sparse

sparse_p = define_primitive(Operation("sparse_einsum", xla_runs_per_shard=True))


def _replaced(values: Sequence[Any], at: int, value: Any) -> tuple[Any, ...]:
    return (*values[:at], value, *values[at + 1 :])


# The result is linear in each factor.
def _sparse_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, spec: Sparse, **params: Any) -> Any:
    result = bind(sparse_p, primals, spec, **params)
    parts = [
        bind(sparse_p, _replaced(primals, at, tangent), spec, **params)
        for at, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero and jnp.issubdtype(spec.dtype, jnp.inexact)
    ]
    tangent = (
        functools.reduce(operator.add, parts) if parts else ad.Zero(jax.typeof(result).to_tangent_aval())
    )
    return result, tangent


# Factors and output play symmetric roles: a factor's cotangent has the two change places.
def _sparse_transpose(cotangent: Any, *operands: Any, spec: Sparse, options: Any, **_: Any) -> Any:
    def of_factor(at: int, aval: Any) -> jax.Array:
        factors, dtype = _replaced(spec.factors, at, spec.output), cotangent_dtype(aval, cotangent)
        back = dataclasses.replace(spec, factors=factors, output=spec.factors[at], dtype=dtype)
        total = bind(sparse_p, _replaced(operands, at, cotangent), back, options, cotangent_sharding(aval))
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
    if all(axis is None for axis in axes):
        return bind(sparse_p, operands, spec, out_sharding=out_sharding, **params), None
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
    return bind(sparse_p, operands, spec, out_sharding=batched_sharding(out_sharding, axis_data), **params), 0


ad.primitive_jvps[sparse_p] = _sparse_jvp
ad.primitive_transposes[sparse_p] = _sparse_transpose
batching.fancy_primitive_batchers[sparse_p] = _sparse_batch
