"""The primitive `jaxops_others`, of which every derivative of a scatter by products is made.

The factors f of a place are its old value and its updates, so each argument is a pair: one array like x,
and one like what is read. With weights w and directions t[1], ..., t[k], the result for factor i is

    w_i * (the derivative of the product of the other factors of its place, along each direction once).

That derivative is the coefficient of e[1] ... e[k] in the product of the polynomials f + e[1] t[1] + ...,
which takes no division, so it is right at zeros and infinities. A tangent of f is one more direction.
The result is diagonal in w, and its sum over i is symmetric in w and the directions: hence the transposes.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jaxops._core.primitive import lower_with_xla
from jaxops._core.sharding import cotangent_sharding, placed_as
from jaxops._ir.addressing import Addressing
from jaxops._ir.reductions import UPDATE
from jaxops._ops.index.addressed import bind, define, split
from jaxops._ops.index.factors import Extended, is_normal, multiply, polynomial
from jaxops._ops.index.primitive import Places
from jaxops._ops.index.runs import Runs
from jaxops._ops.tangents import no_tangent

Pair = Sequence[Any]


def others(addressing: Addressing, indices: Sequence[Any], product: Any, pairs: Sequence[Pair]) -> Pair:
    """`pairs` holds the factors, the weights and any directions. `product` is that of each place."""
    arrays = (array for pair in pairs for array in pair)
    return bind(others_p, product, *arrays, *indices, addressing=addressing)


def _unpack(addressing: Addressing, operands: Sequence[Any]) -> tuple[Sequence[Any], Any, list[Pair]]:
    (product, *arrays), indices = split(operands, addressing)
    return indices, product, list(zip(arrays[::2], arrays[1::2]))


def _evaluate(addressing: Addressing, *operands: Any) -> list[jax.Array]:
    indices, product, ((x, updates), (x_weights, weights), *directions) = _unpack(addressing, operands)
    untouched = jnp.zeros_like(x) if directions else x_weights
    if 0 in (*x.shape, *updates.shape):
        return [untouched, jnp.zeros_like(updates)]
    places = Places(addressing, indices)
    read, inside = places.clamped(x).read, places.inside(x)

    def by_runs() -> list[jax.Array]:
        runs = Runs.of(places, x)
        old = polynomial(runs.sort(read(x)), [runs.sort(read(pair[0])) for pair in directions])
        new = polynomial(runs.sort(updates), [runs.sort(pair[1]) for pair in directions])
        so_far, from_here = runs.products(new, -1), runs.products(new, 1)
        rest = multiply(multiply(old, runs.neighbours(so_far, -1)), runs.neighbours(from_here, 1))
        of_x, of_updates = (
            runs.unsort(part[-1].times(Extended.of_tangent(runs.sort(weight))).rounded())
            for part, weight in ((so_far, read(x_weights)), (rest, weights))
        )
        # The last entry of a place has met all of its updates, and wins.
        return [places.write(untouched, of_x, addressing.read, UPDATE), jnp.where(inside, of_updates, 0)]

    def quotients() -> tuple[jax.Array, jax.Array]:
        return product / x, jnp.where(inside, read(product) / updates, 1)

    def by_division() -> list[jax.Array]:
        of_x, of_updates = quotients()
        return [of_x * x_weights, jnp.where(inside, of_updates * weights, 0)]

    if directions:
        return by_runs()
    divides = functools.reduce(jnp.logical_and, (is_normal(each).all() for each in (product, *quotients())))
    return lax.cond(divides, by_division, by_runs)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, addressing: Addressing) -> Any:
    indices, product, pairs = _unpack(addressing, primals)
    result, terms = others(addressing, indices, product, pairs), []
    for at, pair in enumerate(_unpack(addressing, tangents)[2]):
        if any(type(tangent) is not ad.Zero for tangent in pair):
            pair = [ad.instantiate_zeros(tangent) for tangent in pair]
            moved = [*pairs[:at], pair, *pairs[at + 1 :]] if at else [*pairs, pair]
            terms.append(others(addressing, indices, product, moved))
    if not terms:
        return result, [no_tangent(array) for array in result]
    return result, [functools.reduce(jnp.add, each) for each in zip(*terms)]


def _transpose(cotangents: Sequence[Any], *operands: Any, addressing: Addressing) -> list[Any]:
    indices, product, pairs = _unpack(addressing, operands)
    (at,) = (at for at, pair in enumerate(pairs) if any(map(ad.is_undefined_primal, pair)))
    linear, given = pairs[at], [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    if at == 1:
        pairs[1] = given
    else:
        pairs[at] = [cotangent * weights for cotangent, weights in zip(given, pairs[1])]
        pairs[1] = [jnp.ones_like(cotangent) for cotangent in given]
    results: list[Any] = [None] * len(operands)
    for side, (operand, found) in enumerate(zip(linear, others(addressing, indices, product, pairs))):
        if ad.is_undefined_primal(operand):
            results[1 + 2 * at + side] = placed_as(found, cotangent_sharding(operand.aval))
    return results


def _abstract_eval(*avals: Any, addressing: Addressing) -> list[Any]:
    return [weights.update(weak_type=False) for weights in _unpack(addressing, avals)[2][1]]


def _lower(ctx: Any, *operands: Any, addressing: Addressing) -> Any:
    return lower_with_xla(ctx, functools.partial(_evaluate, addressing), operands)


others_p = define("jaxops_others", _abstract_eval, _lower)
ad.primitive_jvps[others_p] = _jvp
ad.primitive_transposes[others_p] = _transpose
