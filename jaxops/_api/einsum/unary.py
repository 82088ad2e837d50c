"""The steps of an einsum that touch one array. XLA fuses them with their neighbours."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.arrays import Labelled, accumulator_dtype, align, cast
from jaxops._core.labels import Term, distinct
from jaxops._core.sharding import is_sharded


def _on_diagonal(term: Term, shape: Sequence[Any]) -> jax.Array:
    """Where the axes that share a label are at the same position."""
    position = functools.partial(lax.broadcasted_iota, jnp.int32, shape)
    pairs = ((axis, term.index(label)) for axis, label in enumerate(term) if term.index(label) != axis)
    return functools.reduce(lax.bitwise_and, (position(a) == position(b) for a, b in pairs))


def _diagonals(value: Labelled) -> Labelled:
    array, term = value
    if distinct(term) != term and is_sharded([array]):  # a reshape would have to move data
        repeats = [axis for axis, label in enumerate(term) if term.index(label) != axis]
        kept = jnp.where(_on_diagonal(term, array.shape), array, jnp.zeros((), array.dtype))
        return Labelled(kept.sum(repeats, array.dtype), distinct(term))
    while repeated := [label for label in term if term.count(label) > 1]:
        first = term.index(repeated[0])
        second = term.index(repeated[0], first + 1)
        term = (*term[:first], *term[first + 1 : second], *term[second + 1 :], repeated[0])
        size, others = array.shape[first], jnp.moveaxis(array, (first, second), (-2, -1))
        array = lax.slice_in_dim(others.reshape(*others.shape[:-2], size * size), 0, None, size + 1, axis=-1)
    return Labelled(array, term)


def keep_only(value: Labelled, needed: Collection[str], dtype: Any) -> Labelled:
    """Take the diagonal of each repeated label, and sum the labels not `needed` for a result of `dtype`."""
    array, term = _diagonals(value)
    if not (summed := [axis for axis, label in enumerate(term) if label not in needed]):
        return Labelled(array, term)
    with jax.numpy_dtype_promotion("standard"):
        wide = (
            dtype
            if array.dtype.itemsize < 2 and dtype != jnp.bool_
            else jnp.promote_types(array.dtype, dtype)
        )
    add = lax.reduce_or if wide == jnp.bool_ else lax.reduce_sum
    total = cast(add(cast(array, accumulator_dtype(wide)), summed), wide)
    return Labelled(total, tuple(label for label in term if label in needed))


def spread_to(value: Labelled, output: Term) -> jax.Array:
    """Lay `value` out as `output`, with zeros off the diagonal of each repeated label."""
    array = align(value.array, value.term, distinct(output))
    if not (repeats := [axis for axis, label in enumerate(output) if output.index(label) != axis]):
        return array
    shape = [array.shape[distinct(output).index(label)] for label in output]
    return jnp.where(
        _on_diagonal(output, shape), lax.expand_dims(array, repeats), jnp.zeros_like(array, shape=())
    )
