"""Reduce updates into an array. What is narrowed to its dtype is the result, never the updates."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._api.indexing.by_products import DIVIDE, POWER, by_product
from jaxops._core.arrays import Labelled, cast
from jaxops._core.sharding import cotangent_sharding, infer_sharding, is_sharded, only_splits, placed_as
from jaxops._ir.addressing import PAIR
from jaxops._ir.labels import volume
from jaxops._ir.nest import Old
from jaxops._ir.reductions import ADD, EXP, MAX, MEAN, MIN, MUL, UPDATE, Reduction
from jaxops._ir.types import accumulator_dtype
from jaxops._ops.index.exponentials import as_reference, weight_against
from jaxops._ops.index.primitive import Places

_OF_BOOLS = {ADD: MAX, MUL: MIN, MEAN: MIN}  # as in NumPy, a sum is "or" and a product "and"
_WRAP_AROUND = (ADD, MUL, POWER)  # their integer updates are added or multiplied in the dtype of x


def _integer_mean(places: Places, x: Any, updates: Labelled, count: Any, include_self: bool) -> jax.Array:
    """Long division of the sum, in digits so short that no digit's sum can overflow."""
    limits, most = jnp.iinfo(x.dtype), 1 + volume(places.addressing.meeting, places.sizes(x))
    wide = jax.dtypes.canonicalize_dtype("uint64")
    word = 8 * wide.itemsize
    # With an offset nothing is negative, so division floors. Unlike dtypes need a bit beyond the word.
    bits, lowest = (limits.bits, limits.min) if updates.array.dtype == x.dtype else (word + 1, 0)
    digit_bits = min(word - min(most.bit_length() if isinstance(most, int) else 31, 31), bits)
    offset, mask = (np.array(value, wide) for value in (-lowest, (1 << digit_bits) - 1))

    def digit(array: Any, shift: int) -> jax.Array:
        within = ((cast(array, wide) + offset) >> shift) & mask
        return (
            within | (cast(array >= 0, wide) << word - shift) if shift + digit_bits > word < bits else within
        )

    count = count.astype(wide)
    mean = rest = jnp.zeros((), wide)
    for shift in reversed(range(0, bits, digit_bits)):
        total = places.total(jax.typeof(x), digit(updates.array, shift), updates.term, wide)
        total += digit(x, shift) if include_self else 0
        carried = rest << digit_bits
        rest = carried % count + total % count
        mean = (mean << digit_bits) + carried // count + total // count + rest // count
        rest %= count
    return cast(mean - offset, x.dtype)


def _is_less(a: Any, b: Any) -> jax.Array:
    """For integers of any two dtypes, which may have no common one."""
    wide = jax.dtypes.canonicalize_dtype("uint64")
    return jnp.where((a < 0) == (b < 0), cast(a, wide) < cast(b, wide), a < 0)


def _integer_extreme(
    places: Places, x: Any, updates: Labelled, reduction: Reduction, include_self: bool
) -> Any:
    """For updates that x's dtype may not hold."""
    dtype, like = updates.array.dtype, jax.typeof(x)
    start = jnp.full_like(x, reduction.identity(dtype), dtype)
    best = places.write(start, *updates, reduction, cotangent_sharding(like), old=Old.BLANK)
    wins = (_is_less(x, best) if reduction is MAX else _is_less(best, x)) | (not include_self)
    return jnp.where(wins & (places.counts(like) > 0), cast(best, x.dtype), x)


def _mean_into(places: Places, x: Any, updates: Labelled, include_self: bool) -> jax.Array:
    like, wide = jax.typeof(x), accumulator_dtype(x.dtype)
    landed = places.counts(like)
    count = landed + int(include_self)
    if jnp.issubdtype(x.dtype, jnp.inexact):
        total = places.total(like, *updates, wide)
        mean = MEAN.finish(total + cast(x, wide) if include_self else total, count)
        return jnp.where(landed > 0, cast(mean, x.dtype), x)
    return jnp.where(landed > 0, _integer_mean(places, x, updates, jnp.maximum(count, 1), include_self), x)


def maximum_and_sum(
    places: Places, shape: tuple[Any, ...], updates: Labelled, placed: Any = None
) -> jax.Array:
    """Each place's maximum m, stacked on its sum of exp(update - m), from one pass over the updates."""
    wide = accumulator_dtype(updates.array.dtype)
    start = jnp.stack([jnp.full(shape, value, wide, out_sharding=placed) for value in (-jnp.inf, 0)])
    addressing = places.addressing.mapped(PAIR, 0, [None] * len(places.indices))
    paired = dataclasses.replace(places, addressing=addressing)
    return paired.write(start, *updates, EXP, placed and jax.typeof(start).sharding, old=Old.BLANK)


def _logsumexp_into(places: Places, x: Any, updates: Labelled, include_self: bool) -> jax.Array:
    rows = Labelled(places.spread(x, *updates), places.addressing.read)
    highest, total = jnp.unstack(maximum_and_sum(places, x.shape, rows, cotangent_sharding(jax.typeof(x))))
    highest = jax.lax.stop_gradient(highest)
    is_touched = places.counts(jax.typeof(x)) > 0
    if include_self:
        old = jnp.where(is_touched, cast(x, highest.dtype), 0)
        peak = jnp.maximum(highest, jax.lax.stop_gradient(old))
        shift = as_reference(peak)
        highest, total = peak, total * weight_against(highest, shift) + weight_against(old, shift)
    return jnp.where(is_touched, cast(EXP.finish(highest, total), x.dtype), x)


def reduce_into(
    places: Places, x: Any, updates: Labelled, reduction: Reduction, placed: Any, old: Old
) -> jax.Array:
    if x.dtype == jnp.bool_ and reduction is not UPDATE:
        logical = _OF_BOOLS.get(reduction, reduction)
        as_bytes = Labelled(cast(updates.array, jnp.uint8), updates.term)
        return reduce_into(places, cast(x, jnp.uint8), as_bytes, logical, placed, old) != 0
    is_exact, given = not jnp.issubdtype(x.dtype, jnp.inexact), updates.array.dtype
    if not is_exact and given not in (x.dtype, accumulator_dtype(x.dtype) if reduction.rounds else x.dtype):
        return cast(reduce_into(places, cast(x, given), updates, reduction, placed, old), x.dtype)
    operands = [x, updates.array, *places.indices]
    if reduction is not ADD and (placed or is_sharded(operands)):
        # Means and derivatives combine the operands elementwise, with the result and with reads of it.
        terms = (places.addressing.x, updates.term, *places.addressing.indices)
        sharding = placed or infer_sharding("scatter", terms, terms[0], list(map(jax.typeof, operands)))
        x = jax.reshard(x, only_splits(sharding))
        places, updates = places.agreeing(updates, sharding)
    if reduction is MEAN:
        result = _mean_into(places, x, updates, old is Old.COMBINED)
    elif reduction is EXP:
        result = _logsumexp_into(places, x, updates, old is Old.COMBINED)
    elif reduction in (DIVIDE, POWER):
        result = by_product(places, x, updates, reduction)
    elif reduction.compares and given != x.dtype:
        result = _integer_extreme(places, x, updates, reduction, old is Old.COMBINED)
    else:
        return places.write(x, updates.array, updates.term, reduction, placed, old)
    return placed_as(result, placed)


def updates_for(caller: str, updates: Any, dtype: np.dtype, reduction: Reduction) -> jax.Array:
    """In x's dtype wherever narrowing them first gives the same result, and else in one that holds them."""
    kinds = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    given, held = ([jnp.issubdtype(d, kind) for kind in kinds].index(True) for d in (updates.dtype, dtype))
    if given > max(held, 1):
        raise TypeError(f"{caller}: updates of {updates.dtype} do not fit x of {dtype}; cast one of them")
    if updates.dtype == dtype or reduction is UPDATE or dtype == jnp.bool_:
        return cast(updates, dtype)
    if not jnp.issubdtype(dtype, jnp.inexact):
        return (
            cast(updates, dtype)
            if reduction in _WRAP_AROUND or np.can_cast(updates.dtype, dtype)
            else updates
        )
    # Rounding keeps the order, but 8-bit floats may overflow to NaN.
    if reduction in (MIN, MAX) and dtype.itemsize > 1:
        return cast(updates, dtype)
    given_dtype = dtype if jax.typeof(updates).weak_type else updates.dtype
    with jax.numpy_dtype_promotion("standard"):
        return cast(updates, jnp.promote_types(*map(accumulator_dtype, (dtype, given_dtype))))


def python_integer_for(
    caller: str, update: int, dtype: np.dtype, reduction: Reduction, include_self: bool
) -> Any:
    """jit would take it for an int32, which may hold less than x does, or more."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return float(update)
    if dtype == jnp.bool_:
        return bool(update)
    limits = jnp.iinfo(dtype)
    if reduction in _WRAP_AROUND:
        update = (update - limits.min) % (1 << limits.bits) + limits.min
    elif reduction.compares and include_self:  # one that must lose need not fit
        update = max(update, limits.min) if reduction is MAX else min(update, limits.max)
    if not limits.min <= update <= limits.max:
        raise ValueError(f"{caller}: the update {update} does not fit x's dtype, {dtype}")
    return np.array(update, dtype)
