"""Arithmetic on floats whose exponent is an integer of its own, so that no product leaves the range."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_REACH = 2**29  # exponents stop here, so that the sum of two fits int32
_ABSENT = -(2**30)


def magnitude(values: Any) -> jax.Array:
    """Of a complex number, that of its larger part, which cannot overflow."""
    return jnp.maximum(abs(values.real), abs(values.imag)) if jnp.iscomplexobj(values) else abs(values)


def is_normal(values: Any) -> jax.Array:
    """Neither zero, subnormal, infinite nor NaN."""
    size, info = magnitude(values), jnp.finfo(values.dtype)
    return (size >= info.tiny) & (size <= info.max)


def power_of_two(exponent: jax.Array, dtype: Any) -> jax.Array:
    """Exact, for exponents in the normal range."""
    info = jnp.finfo(dtype)
    biased = exponent.astype(np.dtype(f"int{info.bits}")) + (info.maxexp - 1)
    return lax.bitcast_convert_type(biased << info.nmant, info.dtype)


def _scaled(values: jax.Array, exponent: jax.Array) -> jax.Array:
    """Times 2^exponent, in two steps, since the power itself may be out of range."""
    if jnp.iscomplexobj(values):
        return lax.complex(_scaled(values.real, exponent), _scaled(values.imag, exponent))
    reach = -2 * jnp.finfo(values.dtype).minexp
    exponent = jnp.clip(exponent, -reach, reach)
    half = exponent >> 1
    return values * power_of_two(half, values.dtype) * power_of_two(exponent - half, values.dtype)


class Extended(NamedTuple):
    """mantissa * 2^exponent. Unlike a zero, an absent number times an infinity or a NaN is still absent."""

    mantissa: jax.Array
    exponent: jax.Array

    @classmethod
    def of(cls, values: jax.Array, exponent: Any = 0, is_absent: Any = False) -> "Extended":
        info = jnp.finfo(values.dtype)
        bits = lax.bitcast_convert_type(magnitude(values), np.dtype(f"uint{info.bits}"))
        own = (bits >> info.nmant).astype(jnp.int32) % (2 * info.maxexp) - (info.maxexp - 1)
        exponent = jnp.where(values == 0, -_REACH, jnp.clip(exponent + own, -_REACH, _REACH))
        return cls(jnp.where(is_absent, 0, _scaled(values, -own)), jnp.where(is_absent, _ABSENT, exponent))

    @classmethod
    def of_tangent(cls, values: jax.Array) -> "Extended":
        """A tangent or cotangent of 0 says that its term is not there."""
        return cls.of(values, is_absent=values == 0)

    def times(self, other: "Extended") -> "Extended":
        is_absent = jnp.minimum(self.exponent, other.exponent) == _ABSENT
        return self.of(self.mantissa * other.mantissa, self.exponent + other.exponent, is_absent)

    def plus(self, other: "Extended") -> "Extended":
        top = jnp.maximum(self.exponent, other.exponent)
        first, second = (_scaled(term.mantissa, term.exponent - top) for term in (self, other))
        return self.of(first + second, top, top == _ABSENT)

    def centred(self) -> "Extended":
        """With a mantissa within a factor of sqrt(2) of 1, so that a product of many seldom drifts far."""
        is_high = magnitude(self.mantissa) > 2**0.5
        return Extended(jnp.where(is_high, self.mantissa / 2, self.mantissa), self.exponent + is_high)

    def rounded(self) -> jax.Array:
        return _scaled(self.mantissa, self.exponent)


# A polynomial in k variables whose squares are 0. The bits of a coefficient's position name its variables.
Polynomial = list[Extended]


def polynomial(value: jax.Array, directions: Sequence[jax.Array]) -> Polynomial:
    """value + e[0] directions[0] + e[1] directions[1] + ..."""
    linear = {1 << bit: direction for bit, direction in enumerate(directions)}
    rest = (linear.get(at, jnp.zeros_like(value)) for at in range(1, 1 << len(directions)))
    return [Extended.of(value), *map(Extended.of_tangent, rest)]


def multiply(first: Polynomial, second: Polynomial) -> Polynomial:
    return [
        functools.reduce(
            Extended.plus,
            (first[part].times(second[at - part]) for part in range(at + 1) if part & at == part),
        )
        for at in range(len(first))
    ]
