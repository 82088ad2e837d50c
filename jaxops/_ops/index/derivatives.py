"""The JVP of `jaxops_scatter`: a scatter of tangents, each weighted by what its update contributed."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jaxops._core.arrays import align, cast
from jaxops._core.primitive import bind
from jaxops._core.sharding import cotangent_sharding, mesh_of
from jaxops._ir.addressing import PAIR
from jaxops._ir.body import Body
from jaxops._ir.labels import volume
from jaxops._ir.nest import Index, Nest, Old
from jaxops._ir.reductions import ADD, EXP, MAX, MIN, MUL
from jaxops._ir.types import accumulator_dtype
from jaxops._ops.index.compact import Compact, has_few_entries
from jaxops._ops.index.exponentials import weight_against
from jaxops._ops.index.others import others
from jaxops._ops.index.primitive import Places, scatter_p
from jaxops._ops.nest import sparse_p
from jaxops._ops.scores import is_tied
from jaxops._ops.tangents import no_tangent
from jaxops._ops.tracing import traced


@dataclasses.dataclass(frozen=True)
class _Primal:
    """A scatter's operands and result, with the updates laid out along what is read."""

    spec: Nest
    places: Places
    x: jax.Array
    updates: jax.Array
    result: jax.Array

    @property
    def wide(self) -> Any:
        return accumulator_dtype(self.result.dtype)

    def total(self, values: Any, dtype: Any = None) -> jax.Array:
        addressing, sizes = self.spec.addressing, self.places.sizes(self.x)
        varying = [axis for axis, label in enumerate(addressing.read) if values.shape[axis] == sizes[label]]
        term = tuple(addressing.read[axis] for axis in varying)
        values = values.squeeze([axis for axis in range(values.ndim) if axis not in varying])
        return self.places.total(jax.typeof(self.result), values, term, dtype or self.wide)

    def x_takes_part(self) -> Any:
        if self.spec.old is not Old.REPLACED:
            return not self.spec.is_blank
        return self.places.counts(jax.typeof(self.result)) == 0


@functools.cache
def _where_tied(*dtypes: Any) -> Body:
    """Of an update, the result at its place, and a value. It is that value if they tie, and else 0."""
    return traced(lambda update, best, value: jnp.where(is_tied(update, best), value, 0), dtypes)


def _total_of_tied(primal: _Primal, values: Any, dtype: Any) -> jax.Array:
    """The sum at each place of those `values` whose updates tie for it. A scalar stands for all."""
    spec, places, read = primal.spec, primal.places, primal.spec.addressing.read
    arrays = [primal.updates, primal.result, values, *places.indices]
    has_rows = set(spec.factors[0]) == set(read) and volume(spec.window, places.sizes(primal.x)) != 1
    if spec.slices or not has_rows or not mesh_of(map(jax.typeof, arrays)).empty:
        return primal.total(jnp.where(is_tied(primal.updates, places.read(primal.result)), values, 0), dtype)
    # As one nest, neither this nor its transpose stores anything for each update.
    is_sorted = spec.promises.is_sorted and len(spec.indices) == 1 and not places.addressing.batch
    indices = tuple(
        Index(x.label, x.term, x.classes, places.addressing.entries if is_sorted else None)
        for x in spec.indices
    )
    body = _where_tied(primal.wide, primal.wide, np.dtype(dtype))
    nest = Nest((read, spec.output, read[: values.ndim]), indices, spec.output, np.dtype(dtype), body)
    return bind(sparse_p, [*map(jax.lax.stop_gradient, arrays[:2]), *arrays[2:]], nest, places.options)


def _extreme_tangent(primal: _Primal, d_x: Any, d_updates: Any) -> jax.Array:
    """The mean tangent of the values that tie for the result."""
    x_ties = is_tied(primal.x, primal.result) & primal.x_takes_part()
    count = _total_of_tied(primal, jnp.int32(1), jnp.int32) + x_ties.astype(jnp.int32)
    parts = [] if d_x is None else [cast(jnp.where(x_ties, d_x, 0), primal.wide)]
    parts += [] if d_updates is None else [_total_of_tied(primal, d_updates, primal.wide)]
    return sum(parts[1:], parts[0]) / jnp.maximum(count, 1).astype(primal.wide)


def _product_tangent(primal: _Primal, d_x: Any, d_updates: Any) -> jax.Array:
    """Each factor's tangent times the product of the others."""
    places, addressing = primal.places, primal.spec.addressing
    inside, takes_part = places.inside(primal.x), primal.x_takes_part()
    wide = primal.updates.dtype if primal.updates.dtype.itemsize > primal.wide.itemsize else primal.wide
    placed = cotangent_sharding(jax.typeof(primal.result))

    def taking_part(old: Any, new: Any, otherwise: int) -> tuple[jax.Array, jax.Array]:
        spread = places.spread(primal.x, jnp.where(inside, cast(new, wide), otherwise), addressing.read)
        return jnp.where(takes_part, cast(old, wide), otherwise), spread

    x, updates = taking_part(primal.x, primal.updates, 1)
    old, new = taking_part(
        jnp.zeros_like(x) if d_x is None else d_x,
        jnp.zeros_like(updates) if d_updates is None else d_updates,
        0,
    )
    if addressing.is_unique:
        old = old if d_x is None else places.write(old, updates, addressing.read, MUL, placed)
        new = places.read(x) * new
    else:
        is_wide = primal.result.dtype == wide
        product = primal.result if is_wide else places.write(x, updates, addressing.read, MUL, placed)
        old, new = others(
            addressing, places.indices, jax.lax.stop_gradient(product), [(x, updates), (old, new)]
        )
    parts = ([] if d_x is None else [old]) + ([] if d_updates is None else [primal.total(new, wide)])
    return sum(parts[1:], parts[0])


# The maximum counts as a constant: softmax and logsumexp do not depend on which shift is used.
def _maximum_and_sum_tangent(primal: _Primal, _: Any, d_updates: Any) -> jax.Array:
    axis, read_axis = primal.spec.output.index(PAIR), primal.spec.addressing.read.index(PAIR)
    places, like = primal.places.without([PAIR], jax.typeof(primal.result))
    addressing = places.addressing
    shift = places.read(jax.lax.stop_gradient(jnp.unstack(primal.result, axis=axis)[0]))
    counts = places.inside(like) & (shift != -jnp.inf)
    values = cast(primal.updates.squeeze(read_axis), primal.wide)
    # Masked on the way in too, so that no derivative holds a NaN.
    weights = jnp.where(counts, weight_against(jnp.where(counts, values, 0), jnp.where(counts, shift, 0)), 0)
    d_sum = places.total(
        like, weights * cast(d_updates.squeeze(read_axis), primal.wide), addressing.read, primal.wide
    )
    return jnp.stack([jnp.zeros_like(d_sum), d_sum], axis)


_TANGENTS = {
    MIN: _extreme_tangent,
    MAX: _extreme_tangent,
    MUL: _product_tangent,
    EXP: _maximum_and_sum_tangent,
}


def _whole_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, spec: Nest, **params: Any) -> Any:
    result = bind(scatter_p, primals, spec, **params)
    x, updates, *indices = primals
    d_x, d_updates = (None if type(tangent) is ad.Zero else tangent for tangent in tangents[:2])
    if not jnp.issubdtype(result.dtype, jnp.inexact) or (
        d_updates is None and (d_x is None or spec.is_blank)
    ):
        return result, no_tangent(result)
    if spec.reduction.is_linear:
        term, old = () if d_updates is None else spec.factors[0], Old.BLANK if d_x is None else spec.old
        linear = dataclasses.replace(spec, factors=(term,), old=old)
        d_updates = jnp.zeros((), updates.dtype) if d_updates is None else d_updates
        return result, bind(
            scatter_p, (ad.instantiate_zeros(tangents[0]), d_updates, *indices), linear, **params
        )
    read = spec.addressing.read
    places = Places.of(spec, primals, params["options"])
    primal = _Primal(spec, places, x, align(updates, spec.factors[0], read), result)
    d_updates = None if d_updates is None else align(d_updates, spec.factors[0], read)
    return result, cast(_TANGENTS[spec.reduction](primal, d_x, d_updates), result.dtype)


def _scatter_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, spec: Nest, **params: Any) -> Any:
    """Even where a scatter works in place, its derivative counts winners, ties or factors at every place."""
    (x, updates, *_), (d_x, d_updates, *_) = primals, tangents
    places = Places.of(spec, primals, params["options"])
    is_plain = (
        spec.is_blank or (spec.reduction is ADD and spec.old is not Old.REPLACED) or params["out_sharding"]
    )
    if is_plain or not (jnp.issubdtype(x.dtype, jnp.inexact) and has_few_entries(places, x, updates)):
        return _whole_jvp(primals, tangents, spec=spec, **params)
    compact = Compact.of(places, x)
    (x, rows), (slots,) = compact.take_out(x), compact.inner.indices
    is_fixed, d_x = type(d_x) is ad.Zero, ad.instantiate_zeros(d_x)
    d_x, d_rows = (d_x, no_tangent(rows)) if is_fixed else compact.take_out(d_x)
    inner, operands = compact.inner.scatter(
        rows, updates, spec.factors[0], spec.reduction, spec.old or Old.BLANK
    )
    rows, d_rows = _whole_jvp(operands, (d_rows, d_updates, no_tangent(slots)), spec=inner, **params)
    return compact.put_back(x, rows), compact.put_back(d_x, ad.instantiate_zeros(d_rows))


ad.primitive_jvps[scatter_p] = _scatter_jvp
