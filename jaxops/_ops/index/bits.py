"""Keep the bits of places that no index touches.

Arithmetic and conversions do not: a CPU flushes subnormals, -0 + 0 is 0, and a NaN may lose its payload.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._core.arrays import cast, with_weak_type
from jaxops._ops.tangents import with_tangent_of


def _bits(array: Any) -> jax.Array:
    return lax.bitcast_convert_type(array, np.dtype(f"uint{8 * array.dtype.itemsize}"))


def _has_float_bits(dtype: Any) -> bool:
    """Floats of under a byte have no NaN, and convert exactly."""
    return jnp.issubdtype(dtype, jnp.floating) and jax.dtypes.itemsize_bits(dtype) % 8 == 0


def is_widened_to_move(dtype: Any) -> bool:
    """Whether XLA may convert a whole array of this dtype just to select from it or to write into it."""
    narrow = dtype.itemsize == 1 or (dtype == jnp.bfloat16 and jax.__version_info__ < (0, 12))
    return narrow and _has_float_bits(dtype)


def same_bits(a: Any, b: Any) -> jax.Array:
    if jnp.iscomplexobj(a):
        return same_bits(a.real, b.real) & same_bits(a.imag, b.imag)
    return _bits(a) == _bits(b)


def select_bits(condition: Any, a: Any, b: Any) -> jax.Array:
    """On integers, since a compiler may fold a choice between floats into the arithmetic before it."""
    if jnp.iscomplexobj(a):
        return lax.complex(select_bits(condition, a.real, b.real), select_bits(condition, a.imag, b.imag))
    return lax.bitcast_convert_type(jnp.where(condition, _bits(a), _bits(b)), a.dtype)


def narrowed_onto(x: Any, result: Any) -> jax.Array:
    """In x's dtype, the result of some work on a widened x. What that left alone is taken from x itself."""
    if result.dtype == x.dtype or not _has_float_bits(x.dtype):
        return cast(result, x.dtype)
    if (x.dtype, result.dtype) == (jnp.bfloat16, jnp.float32):  # the upper half is x, which need not be kept
        bits = _bits(result)
        upper = jnp.where(bits << 16 == 0, cast(bits >> 16, jnp.uint16), _bits(cast(result, x.dtype)))
        return lax.bitcast_convert_type(upper, x.dtype)
    return select_bits(same_bits(result, cast(x, result.dtype)), x, cast(result, x.dtype))


def moved_as_bits(move: Callable[..., jax.Array], a: Any, b: Any, where: Any) -> jax.Array:
    """`move(a, b, where)`, which only picks among the elements of two arrays of one dtype."""
    if not is_widened_to_move(a.dtype):
        return move(a, b, where)
    return lax.bitcast_convert_type(move(_bits(a), _bits(b), where), a.dtype)


def moved(move: Callable[..., jax.Array], a: Any, b: Any, where: Any) -> jax.Array:
    """The same, with the derivatives of `move`, which bits do not have."""
    result = moved_as_bits(move, a, b, where)
    if is_widened_to_move(a.dtype):
        result = with_tangent_of(result, move(a, b, where))
    return with_weak_type(result, jax.typeof(a).weak_type)


def replaced(old: Any, new: Any, where: Any) -> jax.Array:
    return moved(lambda old, new, where: jnp.where(where, new, old), old, new, where)
