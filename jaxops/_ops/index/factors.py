"""A product in parts from which one factor can be taken out again, whatever the others are."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _times_power_of_two(values: jax.Array, exponent: jax.Array) -> jax.Array:
    """Exact, in two steps, since the power itself may be out of range."""
    info = jnp.finfo(values.dtype)
    reach = 2 * (info.maxexp - 2)
    exponent = jnp.clip(exponent, -reach, reach).astype(np.dtype(f"int{info.bits}"))
    for half in (exponent >> 1, exponent - (exponent >> 1)):
        power = lax.bitcast_convert_type((half + info.maxexp - 1) << info.nmant, info.dtype)
        values = values * power.astype(values.dtype)
    return values


def _nearest_integer(values: Any) -> jax.Array:
    return jnp.round(lax.stop_gradient(values)).astype(jnp.int32)


class Factors(NamedTuple):
    """One factor, or many: their values and mantissas multiply, and every other part adds up.

    A zero, an infinity or a NaN is counted, and stands as a factor of size 1.
    """

    value: jax.Array
    mantissa: jax.Array  # of one factor, within [1 / sqrt 2, sqrt 2] in size
    logarithm: jax.Array  # of the mantissa, without the sign of a real one; it carries the derivatives
    exponent: jax.Array
    negatives: jax.Array
    zeros: jax.Array
    zero_sum: jax.Array  # 0 in value, but its derivative makes the second order right
    infinities: jax.Array
    nans: jax.Array

    @classmethod
    def of(cls, factor: jax.Array) -> "Factors":
        is_real = not jnp.iscomplexobj(factor)
        is_zero, is_infinite, is_nan = factor == 0, jnp.isinf(factor), jnp.isnan(factor)
        is_negative = factor < 0 if is_real else jnp.zeros_like(is_zero)
        unit = jnp.where(is_negative, -1, jnp.ones_like(factor))
        plain = jnp.where(is_zero | is_infinite | is_nan, unit, factor)
        exponent = _nearest_integer(jnp.log2(jnp.abs(plain)))
        mantissa = _times_power_of_two(plain, -exponent)
        negatives, zeros, *others = (x.astype(jnp.int32) for x in (is_negative, is_zero, is_infinite, is_nan))
        logarithm, zero_sum = jnp.log(mantissa * unit), jnp.where(is_zero, factor, 0)
        return cls(
            *lax.stop_gradient((plain, mantissa)), logarithm, exponent, negatives, zeros, zero_sum, *others
        )

    def without(self, one: "Factors") -> jax.Array:
        """The product of all but one of these."""
        sums = (a - b for a, b in zip(self[2:], one[2:]))
        rest = Factors(self.value / one.value, self.mantissa / one.mantissa, *sums)
        fixed = lax.stop_gradient(rest.logarithm)
        shift = _nearest_integer(fixed.real / math.log(2))
        # Hundreds of mantissas can leave the range too. The logarithms, which round most, come last.
        mantissa = jnp.exp(fixed - shift.astype(fixed.dtype) * math.log(2))
        mantissa = jnp.where(rest.negatives % 2 == 1, -mantissa, mantissa)
        for part, exponent in ((rest.value, rest.exponent + shift), (rest.mantissa, shift)):
            better = _times_power_of_two(part, -exponent)
            mantissa = jnp.where((jnp.abs(better) > 0.25) & (jnp.abs(better) < 4), better, mantissa)
        mantissa = mantissa * jnp.exp(rest.logarithm - fixed)
        # Before it is scaled, so that a zero wins over an overflow.
        mantissa = mantissa * jnp.where(rest.zeros == 0, 1, jnp.where(rest.zeros == 1, rest.zero_sum, 0))
        product = _times_power_of_two(mantissa, rest.exponent + shift)
        is_plain = (rest.infinities == 0) & (rest.nans == 0)
        return jnp.where(
            is_plain, product, lax.stop_gradient(mantissa) * jnp.where(rest.nans == 0, jnp.inf, jnp.nan)
        )
