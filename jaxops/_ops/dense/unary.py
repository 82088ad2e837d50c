"""The primitive `jaxops_unary_einsum`: the diagonals, sums and permutation of one array."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from jaxops._core.arrays import Labelled, align, cast
from jaxops._core.operation import Operation
from jaxops._core.primitive import bind, define_primitive
from jaxops._core.sharding import is_sharded
from jaxops._ir.contraction import Unary
from jaxops._ir.labels import Term, distinct, fresh_label, with_label
from jaxops._ir.types import accumulator_dtype


def on_diagonal(term: Term, shape: Sequence[Any]) -> jax.Array:
    """Where the axes that share a label are at the same position."""
    position = functools.partial(lax.broadcasted_iota, jnp.int32, shape)
    pairs = ((axis, term.index(label)) for axis, label in enumerate(term) if term.index(label) != axis)
    return functools.reduce(lax.bitwise_and, (position(a) == position(b) for a, b in pairs))


def _diagonals(value: Labelled) -> Labelled:
    array, term = value
    if distinct(term) != term and is_sharded([array]):  # a reshape would have to move data
        repeats = [axis for axis, label in enumerate(term) if term.index(label) != axis]
        kept = jnp.where(on_diagonal(term, array.shape), array, jnp.zeros((), array.dtype))
        return Labelled(kept.sum(repeats, array.dtype), distinct(term))
    while repeated := [label for label in term if term.count(label) > 1]:
        first = term.index(repeated[0])
        second = term.index(repeated[0], first + 1)
        term = (*term[:first], *term[first + 1 : second], *term[second + 1 :], repeated[0])
        size, others = array.shape[first], jnp.moveaxis(array, (first, second), (-2, -1))
        array = lax.slice_in_dim(others.reshape(*others.shape[:-2], size * size), 0, None, size + 1, axis=-1)
    return Labelled(array, term)


def in_lax(spec: Unary, array: Any) -> jax.Array:
    """The same in JAX's own operations, for any dtype."""
    array, term = _diagonals(Labelled(array, spec.term))
    if summed := [axis for axis, label in enumerate(term) if label not in spec.output]:
        add = lax.reduce_or if spec.dtype == jnp.bool_ else lax.reduce_sum
        array = add(cast(array, accumulator_dtype(spec.dtype)), summed)
    return align(cast(array, spec.dtype), tuple(label for label in term if label in spec.output), spec.output)


unary_p = define_primitive(Operation("unary_einsum", "unary_einsum"))


def _transpose(cotangent: Any, operand: Any, *, spec: Unary, options: Any, **_: Any) -> Any:
    if len(spec.term) > len(spec.output):  # a broadcast, which XLA fuses into what follows
        return jax.linear_transpose(functools.partial(in_lax, spec), operand.aval)(cotangent)
    return [bind(unary_p, [cotangent], Unary(spec.output, spec.term, operand.aval.dtype), options)]


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[Any], *, spec: Unary, **params: Any) -> Any:
    if axes[0] is None:
        return bind(unary_p, operands, spec, **params), None
    label = fresh_label("vmap", spec.term)
    spec = Unary(with_label(spec.term, axes[0], label), (label, *spec.output), spec.dtype)
    return bind(unary_p, operands, spec, **params), 0


ad.deflinear2(unary_p, _transpose)
batching.fancy_primitive_batchers[unary_p] = _batch
