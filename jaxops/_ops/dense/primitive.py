"""The primitive `jaxops_einsum`. Its derivatives and batches are contractions again."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import ad, batching

from jaxops._core.arrays import align, cast, sum_to, with_weak_type
from jaxops._core.masks import batched_masks, split_masks
from jaxops._core.operation import Operation
from jaxops._core.primitive import bind, define_primitive
from jaxops._core.sharding import MeshAxes, batched_sharding, cotangent_sharding, on_first_shard
from jaxops._ir.contraction import Contraction
from jaxops._ir.labels import fresh_label, with_label
from jaxops._ir.types import accumulator_dtype
from jaxops._ops.dense.epilogue import apply_epilogue


def _contract_across(spec: Contraction, axes: MeshAxes, run: Callable[..., Any], *shards: Any) -> jax.Array:
    if spec.addend is not None:
        shards = (*shards[:-1], on_first_shard(shards[-1], axes))
    return jax.lax.psum(run(*shards), axes)


einsum_p = define_primitive(Operation("einsum", "einsum", across_shards=_contract_across))


def contract(spec: Contraction, lhs: Any, rhs: Any, alpha: Any = None, **params: Any) -> jax.Array:
    """alpha * sum(lhs * rhs), whatever epilogue `spec` has."""
    spec = dataclasses.replace(spec, scaled=alpha is not None, addend=None)
    return bind(einsum_p, (lhs, rhs, alpha)[: 2 + spec.scaled], spec, **params)


def _unrounded(spec: Contraction, lhs: Any, rhs: Any, **params: Any) -> jax.Array:
    return contract(dataclasses.replace(spec, dtype=accumulator_dtype(spec.dtype)), lhs, rhs, **params)


def unfused(*operands: Any, spec: Contraction, **params: Any) -> jax.Array:
    """The same as the primitive, with the epilogue left to JAX."""
    lhs, rhs, *epilogue = spec.unpack(operands)
    return apply_epilogue(spec, _unrounded(spec, lhs, rhs, **params), *epilogue)


# d(alpha l.r + beta c) = alpha (dl.r + l.dr) + dalpha l.r + dbeta c + beta dc
def _contract_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, spec: Contraction, **params: Any
) -> Any:
    primals, params["masks"] = split_masks(list(map(jax.numpy.asarray, primals)), params["masks"])
    result = bind(einsum_p, primals, spec, **params)
    lhs, rhs, alpha, beta, addend = spec.unpack(primals)
    d_lhs, d_rhs, d_alpha, d_beta, d_addend = spec.unpack(
        [None if type(t) is ad.Zero else jax.numpy.asarray(t) for t in tangents[: len(primals)]]
    )
    tangent_type = jax.typeof(result).to_tangent_aval()
    if tangent_type.dtype == jax.dtypes.float0:
        return result, ad.Zero(tangent_type)

    def spread(scale: Any, array: Any) -> jax.Array:
        assert spec.addend is not None
        scaled = scale * cast(align(array, spec.addend, spec.output), scale.dtype)
        return jax.numpy.broadcast_to(scaled, result.shape, out_sharding=cotangent_sharding(tangent_type))

    parts = []
    if d_lhs is not None:
        parts.append(contract(spec, d_lhs, rhs, alpha, **params))
    if d_rhs is not None:
        parts.append(contract(spec, lhs, d_rhs, alpha, **params))
    if d_alpha is not None:
        parts.append(d_alpha * _unrounded(spec, lhs, rhs, **params))
    if d_beta is not None:
        parts.append(spread(d_beta, addend))
    if d_addend is not None:
        parts.append(spread(beta, d_addend))
    return result, functools.reduce(operator.add, (cast(part, spec.dtype) for part in parts))


# The three terms play symmetric roles: an operand's cotangent is the contraction of the other two.
def _contract_transpose(cotangent: Any, *given: Any, spec: Contraction, options: Any, **params: Any) -> Any:
    if type(cotangent) is ad.Zero or not jax.numpy.issubdtype(spec.dtype, jax.numpy.inexact):
        return [None] * len(given)
    operands, masks = split_masks(given, params.pop("masks"))
    lhs, rhs, alpha, beta, addend = spec.unpack(operands)
    wide = cast(cotangent, accumulator_dtype(spec.dtype))

    def of_factor(unknown: Any, term: Any, other: Any, other_term: Any) -> jax.Array:
        # A real factor of a complex product takes the real part only afterwards.
        keeps_kind = jax.numpy.iscomplexobj(cotangent) == (unknown.aval.dtype.kind == "c")
        dtype = unknown.aval.dtype if keeps_kind else spec.dtype
        back = Contraction(spec.output, other_term, term, dtype, spec.precision)
        scale = None if alpha is None else cast(alpha, accumulator_dtype(dtype))
        placed = cotangent_sharding(unknown.aval)
        return contract(back, cotangent, other, scale, options=options, out_sharding=placed, masks=masks)

    def of_addend() -> jax.Array:
        assert spec.addend is not None
        return beta * sum_to(wide, spec.output, spec.addend)

    rules = [lambda: of_factor(lhs, spec.lhs, rhs, spec.rhs), lambda: of_factor(rhs, spec.rhs, lhs, spec.lhs)]
    if spec.scaled:
        rules.append(lambda: (wide * _unrounded(spec, lhs, rhs, options=options, **params)).sum())
    if (term := spec.addend) is not None:
        rules += [lambda: (wide * cast(align(addend, term, spec.output), wide.dtype)).sum(), of_addend]
    return [
        with_weak_type(cast(rule(), operand.aval.dtype), operand.aval.weak_type)
        if ad.is_undefined_primal(operand)
        else None
        for rule, operand in zip(rules, operands)
    ] + [None] * (len(given) - len(operands))


def _contract_batch(
    axis_data: Any,
    operands: Sequence[Any],
    axes: Sequence[Any],
    *,
    spec: Contraction,
    out_sharding: Any,
    **params: Any,
) -> Any:
    (operands, masks), all_axes = split_masks(operands, params.pop("masks")), axes
    axes = axes[: len(operands)]
    if all(axis is None for axis in axes):
        masks = batched_masks(masks, all_axes, None)
        return bind(einsum_p, operands, spec, out_sharding=out_sharding, masks=masks, **params), None
    lhs_axis, rhs_axis, alpha_axis, beta_axis, addend_axis = spec.unpack(axes)
    if alpha_axis is not None or beta_axis is not None or (lhs_axis is None and rhs_axis is None):
        # The epilogue takes one alpha and one beta, and a shared product should be formed once.
        each = functools.partial(unfused, spec=spec, out_sharding=out_sharding, **params)
        return jax.vmap(each, tuple(axes))(*operands), 0
    label = fresh_label("vmap", *spec.inputs)
    spec = dataclasses.replace(
        spec,
        lhs=with_label(spec.lhs, lhs_axis, label),
        rhs=with_label(spec.rhs, rhs_axis, label),
        output=(label, *spec.output),
        addend=None if spec.addend is None else with_label(spec.addend, addend_axis, label),
    )
    params["masks"] = batched_masks(masks, all_axes, label)
    return bind(einsum_p, operands, spec, out_sharding=batched_sharding(out_sharding, axis_data), **params), 0


ad.primitive_jvps[einsum_p] = _contract_jvp
ad.primitive_transposes[einsum_p] = _contract_transpose
batching.fancy_primitive_batchers[einsum_p] = _contract_batch
