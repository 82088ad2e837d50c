"""Integers have no infinity, so an empty minimum or maximum of them is the end of the dtype's range."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.arrays import Labelled, cast
from jaxops._ir.reductions import MAX, MIN, Reduction
from jaxops._ir.types import accumulator_dtype


def keeping_empties(values: Sequence[Any], reduction: Reduction, dtype: np.dtype) -> list[Any]:
    """Integer factors in the result's `dtype`, where that is wider. What was empty stays so."""

    def promoted(array: jax.Array) -> jax.Array:
        if not jnp.issubdtype(array.dtype, jnp.integer) or jax.typeof(array).weak_type:
            return array
        own, wanted = reduction.identity(array.dtype), reduction.identity(dtype)
        is_wider = own != 0 and abs(own.item()) < abs(wanted.item())
        # A narrow float would round the others, which are summed in a wider one.
        wide = accumulator_dtype(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype
        return jnp.where(array == own, wanted.astype(wide), cast(array, wide)) if is_wider else array

    if reduction not in (MIN, MAX):
        return list(values)
    return [Labelled(promoted(x.array), x.term) if isinstance(x, Labelled) else x for x in values]


def absorbing(extreme: Any, scaled: Any, alpha: Any, reduction: Reduction, dtype: np.dtype) -> jax.Array:
    """An empty extreme stands for an infinity, which `alpha` may turn round and no addend changes."""
    if not (empty := reduction.identity(dtype)):
        return scaled
    own, other = (x.identity(scaled.dtype) for x in (reduction, MIN if reduction is MAX else MAX))
    sign = 1 if alpha is None else alpha
    return jnp.where((extreme == empty) & (sign != 0), jnp.where(sign > 0, own, other), scaled)
