"""The primitive `jaxops_sparse_einsum`: any nest. Its derivatives and batches are nests again."""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad, batching

from jaxops._core.arrays import Labelled, align, cast, cotangent_dtype, with_weak_type
from jaxops._core.masks import split_masks
from jaxops._core.operation import NEST, Operation
from jaxops._core.options import Options
from jaxops._core.primitive import batch_by_label, bind, define_primitive
from jaxops._core.sharding import cotangent_sharding, restricted_sharding
from jaxops._ir.body import Body, Ops, constant
from jaxops._ir.labels import Label, distinct, volume
from jaxops._ir.nest import PART, Nest
from jaxops._ir.reductions import ADD
from jaxops._ops.derivatives import slope, tangent, transposed, value_under_jvp
from jaxops._ops.index.shards import join_shards
from jaxops._ops.scores import census, is_reproducible, pinned, ties

FEWEST_FOR_SLOPES = 12  # terms for each element of a result, which repay storing its derivative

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
    # A factor that is not read may still be all that loops over a label, once a tangent is transposed away.
    for at, term in enumerate(nest.factors):
        looped = distinct(nest.entries, nest.given, *(factors[x].term for x in kept if x < count))
        kept += [at] * (not set(term) <= set(looped))
    terms, arrays = (tuple(getattr(factors[at], name) for at in kept) for name in ("term", "array"))
    summed = dataclasses.replace(nest, factors=terms, body=body.renumbered(kept.index), reduction=ADD)
    return bind(sparse_p, [*arrays, *operands[count:]], summed, **params)


def _sharing_a_walk(nest: Nest, positions: Iterable[int], operands: Sequence[Any]) -> list[tuple[int, ...]]:
    """Groups of factors that have one place, so that one nest gives all their cotangents."""
    groups: dict[Any, list[int]] = {}
    for at in positions:
        dtype = getattr(operands[at], "aval", operands[at]).dtype
        groups.setdefault((nest.factors[at], dtype, nest.body.operands.get(at)), []).append(at)
    return list(map(tuple, groups.values()))


def _if_best(body: Body, is_best: Body, options: Options) -> Body:
    if not options.losers:
        return body.where(is_best)
    ops = Ops()
    (holds,), (value,) = ops.include(is_best), ops.include(body)
    zero, one = (ops.add(constant(number, body.dtype)) for number in (0, 1))
    if options.losers == "select_n":
        return ops.finished(ops.apply("select_n", holds, zero, value))
    return ops.finished(ops.apply("mul", ops.apply("select_n", holds, zero, one), value))


def _tangent_parts(
    nest: Nest,
    best: Sequence[Labelled],
    is_best: Body | None,
    primals: Sequence[Any],
    tangents: dict[int, Any],
    params: dict[str, Any],
) -> Iterator[jax.Array]:
    """A sum moves by the sum of its body's tangents, and an extreme by that of the terms that tie for it."""
    if nest.is_product:
        yield from (bind(sparse_p, _replaced(primals, at, x), nest, **params) for at, x in tangents.items())
        return
    for group in _sharing_a_walk(nest, tangents, primals):
        if body := tangent(nest.body, group, len(nest.factors) + len(best)):
            moves = [Labelled(tangents[at], nest.factors[at]) for at in group]
            body = _if_best(body, is_best, params["options"]) if is_best else body
            yield _sum_of(nest, body, primals, [*best, *moves], params)


def _stacked_sums(
    nest: Nest,
    bodies: Sequence[Body],
    operands: Sequence[Any],
    more: Sequence[Labelled],
    params: dict[str, Any],
) -> Sequence[jax.Array]:
    """The sums of several bodies, in one pass."""
    if len(bodies) == 1:
        return [_sum_of(nest, bodies[0], operands, more, params)]
    output = (PART, *nest.output)
    placed = restricted_sharding(params["out_sharding"], nest.output, output)
    nest, params = dataclasses.replace(nest, output=output), params | {"out_sharding": placed}
    return jnp.unstack(_sum_of(nest, Body.stack(bodies), operands, more, params))


def _own_slopes(nest: Nest, moving: Iterable[int], sizes: dict[Label, Any]) -> dict[int, Body]:
    """The derivatives for factors that lie as the result does, each element of which moves only its own.

    The pass that makes the result can sum those too, and the gradient then needs no pass for them.
    """
    body, count = nest.body, len(nest.factors)
    # A function of complex numbers may have no slope, as the conjugate has none.
    is_linear = not (body.has_custom_vjp or any("complex" in op.dtype for op in body.ops))
    terms, places = volume((*nest.entries, *nest.window), sizes), volume(nest.output, sizes)
    repays = isinstance(terms * places, int) and terms >= FEWEST_FOR_SLOPES * places
    if nest.is_product or PART in nest.output or not (repays and is_linear) or body.guarded():
        return {}
    own = (at for at in moving if nest.factors[at] == nest.output)
    return {at: found for at in own if (found := slope(body, at, count))}


def _term_counts(nest: Nest, operands: Sequence[Any], params: dict[str, Any]) -> jax.Array:
    """0 just where the result has no term. Only the indices decide that, so it broadcasts along the rest."""
    output, dtype = tuple(x for x in nest.output if x not in nest.window), np.dtype("int32")
    counting = Nest.sum_of_products((), nest.indices, output, dtype, nest.precision)
    placed = restricted_sharding(params["out_sharding"], nest.output, output)
    counts = bind(sparse_p, operands[len(nest.factors) :], counting, params["options"], placed)
    return align(counts, output, nest.output)


def _best_sums(
    nest: Nest, result: jax.Array, slopes: Iterable[Body], primals: Sequence[Any], params: dict[str, Any]
) -> tuple[list[Labelled], Sequence[jax.Array]]:
    """The further factors of `ties`. Then the number of best terms, and their sum of each slope."""
    count, best = len(nest.factors), [Labelled(lax.stop_gradient(result), nest.output)]

    def counted(condition: Body) -> list[Body]:
        ones = Body.product(0, nest.body.dtype).where(condition)
        return [ones, *(_if_best(each, condition, params["options"]) for each in slopes)]

    if is_reproducible(nest.body.plain):
        return best, _stacked_sums(nest, counted(ties(nest.body, count)), primals, best, params)
    is_equal, is_near, closeness = census(nest.body, count)
    *sums, close = _stacked_sums(
        nest, [*counted(is_equal), *counted(is_near), closeness], primals, best, params
    )
    equal, near = sums[: len(sums) // 2], sums[len(sums) // 2 :]
    # Where none is equal, this kernel rounds otherwise than the one that found the extreme.
    is_contested = (equal[0] > 0) & (near[0] > equal[0])
    slack = Labelled(jnp.where(is_contested, 0.5 / lax.stop_gradient(close), jnp.inf), nest.output)
    return [*best, slack], [jnp.where(is_contested, *pair) for pair in zip(equal, near)]


def _jvp(primals: Sequence[Any], all_tangents: Sequence[Any], *, spec: Nest, **params: Any) -> Any:
    primals, params["masks"] = split_masks(list(map(jnp.asarray, primals)), params["masks"])
    is_smooth, count = jnp.issubdtype(spec.dtype, jnp.inexact), len(spec.factors)
    tangents = {at: x for at, x in enumerate(all_tangents) if type(x) is not ad.Zero and is_smooth}
    body = value_under_jvp(spec.body, tuple(tangents), count)
    # A selection lets a loser's NaN into a gradient and not into a tangent, which no sum of slopes can do.
    slopes = (
        {} if params["options"].losers == "select_n" else _own_slopes(spec, tangents, spec.sizes(primals))
    )
    terms = None
    valued = dataclasses.replace(spec, body=body if spec.reduction is ADD or not tangents else pinned(body))
    if spec.reduction is ADD and slopes:
        result, *sums = _stacked_sums(spec, [body, *slopes.values()], primals, (), params)
        terms = _term_counts(spec, primals, params) if spec.indices else None
    else:
        result, sums = bind(sparse_p, primals, valued, **params), []
    best, is_best = list[Labelled](), None
    if spec.reduction is not ADD and tangents:
        best, (terms, *sums) = _best_sums(valued, result, slopes.values(), primals, params)
        is_best = ties(valued.body, count)
    moves = (cast(tangents.pop(at), spec.dtype) for at in slopes)
    # An element that has no term passes on nothing, not even a NaN.
    parts = [total * (x if terms is None else jnp.where(terms != 0, x, 0)) for total, x in zip(sums, moves)]
    if not (parts := [*parts, *_tangent_parts(spec, best, is_best, primals, tangents, params)]):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    total = functools.reduce(operator.add, parts)
    if terms is None or spec.reduction is ADD:
        return result, total
    return result, total / jnp.maximum(lax.stop_gradient(terms), 1)


def _cotangents(
    nest: Nest, group: tuple[int, ...], cotangent: Any, operands: Sequence[Any], options: Any, masks: Any
) -> Sequence[jax.Array]:
    """The factors in `group` and the results change places."""
    aval, count, term = operands[group[0]].aval, len(nest.factors), nest.factors[group[0]]
    dtype, placed = cotangent_dtype(aval, cotangent), cotangent_sharding(aval)
    factors = _replaced(nest.factors, group[0], nest.output)
    # A label that only this factor has would lose its loop.
    if nest.is_product and set(term) <= set(distinct(*factors, nest.entries, nest.given)):
        back = dataclasses.replace(nest, factors=factors, output=term, dtype=dtype)
        return [bind(sparse_p, _replaced(operands, group[0], cotangent), back, options, placed, masks=masks)]
    is_stacked = PART in nest.output
    parts = jnp.unstack(cotangent, axis=nest.output.index(PART)) if is_stacked else [cotangent]
    own = tuple(label for label in nest.output if label != PART)
    output = (PART, *term) if len(group) > 1 else term
    back = dataclasses.replace(nest, factors=(*nest.factors, *[own] * len(parts)), output=output, dtype=dtype)
    known = [ad.instantiate_zeros(ad.Zero(x.aval)) if ad.is_undefined_primal(x) else x for x in operands]
    params = {"options": options, "out_sharding": restricted_sharding(placed, term, output)}
    body = transposed(nest.body, group, count)
    total = _sum_of(back, body, [*known[:count], *parts, *known[count:]], (), params)
    return jnp.unstack(total) if len(group) > 1 else [total]


def _transpose(cotangent: Any, *operands: Any, spec: Nest, options: Any, masks: Any, **_: Any) -> Any:
    if spec.reduction is not ADD:
        raise NotImplementedError(f"an einsum with reduction={spec.reduction.name!r} is not linear")
    own, masks = split_masks(operands, masks)
    unknown = [at for at, x in enumerate(own) if ad.is_undefined_primal(x) and type(cotangent) is not ad.Zero]
    found: list[Any] = [None] * len(operands)
    for group in _sharing_a_walk(spec, unknown, own):
        for at, total in zip(group, _cotangents(spec, group, cotangent, own, options, masks)):
            found[at] = with_weak_type(
                cast(total, cotangent_dtype(own[at].aval, cotangent)), own[at].aval.weak_type
            )
    return found


ad.primitive_jvps[sparse_p] = _jvp
ad.primitive_transposes[sparse_p] = _transpose
batching.fancy_primitive_batchers[sparse_p] = functools.partial(batch_by_label, sparse_p)
