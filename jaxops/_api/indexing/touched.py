"""Confine a reduction to the places that it touches: the others cost nothing, and keep their bits."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._api.indexing.by_products import DIVIDE, POWER
from jaxops._api.indexing.updates import reduce_into
from jaxops._core.arrays import Labelled, with_weak_type
from jaxops._core.sharding import shard_counts
from jaxops._ir.nest import Old
from jaxops._ir.reductions import UPDATE, Reduction
from jaxops._ir.types import accumulator_dtype
from jaxops._ops.index.bits import is_widened_to_move, replaced
from jaxops._ops.index.compact import Compact, has_few_entries
from jaxops._ops.index.primitive import Places


def _works_in_place(places: Places, x: Any, updates: Any, reduction: Reduction) -> bool:
    """Whether it is one scatter, in x's own dtype."""
    if reduction is UPDATE:
        return True
    widens = reduction.rounds and accumulator_dtype(x.dtype) != x.dtype and not places.addressing.is_unique
    return reduction.combine is not None and updates.dtype == x.dtype != jnp.bool_ and not widens


def _passes_through_arithmetic(places: Places, x: Any, updates: Labelled, reduction: Reduction) -> bool:
    """Whether all of x does so outside the backends: in a conversion, or in a collective."""
    if reduction is UPDATE or not jnp.issubdtype(x.dtype, jnp.inexact):
        return False
    if reduction in (DIVIDE, POWER):
        return True
    if updates.array.dtype not in (x.dtype, accumulator_dtype(x.dtype) if reduction.rounds else x.dtype):
        return True
    if reduction.leader:  # these end in a select of their own
        return is_widened_to_move(x.dtype)
    values = [updates, *zip(places.indices, places.addressing.indices)]
    split = {label for array, term in values for label in shard_counts(term, jax.typeof(array).sharding)}
    return not split <= set(places.addressing.x)


def reduce_touched(
    places: Places, x: Any, updates: Labelled, reduction: Reduction, placed: Any, include_self: bool
) -> jax.Array:
    old = Old.COMBINED if include_self else Old.REPLACED
    is_direct = placed or _works_in_place(places, x, updates.array, reduction)
    if not is_direct and has_few_entries(places, x, updates.array):
        compact = Compact.of(places, x)
        x, rows = compact.take_out(x)
        rows = reduce_into(compact.inner, rows, updates, reduction, None, old)
        return with_weak_type(compact.put_back(x, rows), jax.typeof(rows).weak_type)
    result = reduce_into(places, x, updates, reduction, placed, old)
    if not _passes_through_arithmetic(places, x, updates, reduction):
        return result
    like = jax.typeof(result)
    x = jax.reshard(x, like.sharding) if like.sharding.mesh.explicit_axes else x
    return replaced(x, result, places.counts(like) > 0)
