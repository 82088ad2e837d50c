"""What stands where there is nothing to read or reduce. A value that the dtype cannot hold is refused."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.arrays import as_operand, cast
from jaxops._ir.types import accumulator_dtype
from jaxops._ops.check import Bounds, check_p, is_partly_manual


def _default_fill(dtype: np.dtype) -> Any:
    """That of `jnp.take`."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.nan
    if dtype == jnp.bool_:
        return True
    return jnp.iinfo(dtype).min if jnp.issubdtype(dtype, jnp.signedinteger) else jnp.iinfo(dtype).max


def _is_held(xp: Any, given: Any, stored: Any) -> Any:
    """Floats may round, but not to an infinity or a NaN."""
    if jnp.issubdtype(stored.dtype, jnp.inexact):
        return (xp.isfinite(stored) == xp.isfinite(given)) & (xp.isnan(stored) == xp.isnan(given))
    is_same = (stored.astype(given.dtype) == given) & ((stored < 0) == (given < 0))
    if jnp.issubdtype(given.dtype, jnp.floating) and stored.dtype != jnp.bool_:
        # XLA saturates, and the highest integer may round back up to the float just beyond it.
        is_same &= given.astype(accumulator_dtype(given.dtype)) < float(jnp.iinfo(stored.dtype).max + 1)
    return is_same


def _always_holds(dtype: np.dtype, given: np.dtype) -> bool:
    if given == dtype or not jnp.issubdtype(dtype, jnp.inexact):
        return np.can_cast(given, dtype)
    is_float = jnp.issubdtype(given, jnp.inexact)
    return jnp.finfo(dtype).maxexp >= (jnp.finfo(given).maxexp if is_float else 8 * given.itemsize + 1)


def _traced_fill(fill: Any, dtype: np.dtype, message: str) -> jax.Array:
    stored = cast(fill, dtype)
    if _always_holds(dtype, fill.dtype) or is_partly_manual():
        return stored
    is_lost = (~_is_held(jnp, fill, stored)).astype(jnp.int32)
    is_lost = check_p.bind(is_lost, bounds=Bounds(0, 1, ValueError, message, is_required=False))
    return jnp.where(is_lost == 0, stored, jnp.zeros_like(stored))  # so that the check is kept


def fill_array(caller: str, fill_value: Any, dtype: np.dtype) -> Any:
    known, traced = checked_fill(caller, fill_value, dtype)
    return traced if known is None else np.frombuffer(known, dtype).reshape(())


def checked_fill(caller: str, fill_value: Any, dtype: np.dtype) -> tuple[bytes | None, jax.Array | None]:
    """Its bytes in `dtype` if it is known, and else the traced value."""
    if fill_value is None:
        return np.array(_default_fill(dtype), dtype).tobytes(), None
    if np.shape(fill := as_operand(fill_value, f"{caller}: fill_value")):
        raise ValueError(f"{caller}: fill_value must be a scalar, but its shape is {np.shape(fill)}")
    is_traced = isinstance(fill, jax.core.Tracer)
    message = (
        f"{caller}: fill_value {'' if is_traced else f'{fill} '}does not fit the result's dtype, {dtype}"
    )
    if jnp.iscomplexobj(fill) and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise ValueError(message)
    if is_traced:
        return None, _traced_fill(fill, dtype, message)
    try:
        value = np.asarray(fill).item()
        given = np.array(float(value) if isinstance(value, int) and abs(value) >> 63 > 1 else value)
        with np.errstate(all="ignore"):
            stored = given.astype(dtype)
            if _is_held(np, given, stored):
                return stored.tobytes(), None
    except OverflowError:
        pass
    raise ValueError(message)
