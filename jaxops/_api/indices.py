"""Accept index arrays of any integer dtype without ever truncating one."""

import numbers
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.arrays import as_operand


def _check_nested(items: Any, name: str, bits: int) -> tuple[Any, ...]:
    """The shape of nested lists. Raises what keeps them from being one array of integers."""
    if isinstance(items, int) and not -(2 ** (bits - 1)) <= items < 2 ** (bits - 1):
        raise IndexError(f"{name} hold {items}, which does not fit {bits} bits and is beyond any axis")
    if not isinstance(items, list | tuple | range):
        if not isinstance(items, numbers.Number | np.generic | np.ndarray | jax.Array):
            raise TypeError(f"{name} must be integers, not {type(items).__name__}")
        return getattr(items, "shape", ())
    first, *others = dict.fromkeys(_check_nested(item, name, bits) for item in items) or [()]
    if others:
        raise ValueError(
            f"{name} must be rectangular, but a list holds items of shapes {first} and {others[0]}; "
            "pad the rows to one length"
        )
    return (len(items), *first)


def stacked(items: Any, name: str) -> Any:
    """Nested lists as one array."""
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(items))
    try:
        array = jnp.asarray(items) if is_traced else np.asarray(items)
    except (OverflowError, TypeError, ValueError) as error:
        fault = error
    else:
        if array.dtype.kind in "fO":  # as NumPy makes of integers that no one dtype holds
            _check_nested(items, name, 64)
        return array
    _check_nested(items, name, 8 * jax.dtypes.canonicalize_dtype(int).itemsize if is_traced else 64)
    raise fault


def static_integer(value: Any, name: str, may_be_symbolic: bool = False) -> Any:
    try:
        return value if may_be_symbolic and jax.export.is_symbolic_dim(value) else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a Python integer (static under jit), not {value!r}") from None


def as_indices(indices: Any, name: str) -> Any:
    """An integer array, still on the host if it came from there."""
    if isinstance(indices, list | tuple | range):
        indices = stacked(indices, name)
        indices = indices if indices.size else indices.astype(np.int32)
    indices = as_operand(indices, name)
    if type(indices) is int:
        indices = min(max(indices, -(2**63)), 2**63 - 1)
    indices = indices if isinstance(indices, jax.Array) else np.asarray(indices)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        advice = ".astype(int)" + ", or a mask with jnp.nonzero" * (indices.dtype == bool)
        raise TypeError(f"{name} must be integers, not {indices.dtype}; convert them with {advice}")
    return indices


def clipped(indices: Any, lowest: Any, highest: Any) -> Any:
    # jet fails on a maximum of integers, but gives no series to a bitwise result. XLA drops the "or".
    return (indices | 0 if isinstance(indices, jax.core.Tracer) else indices).clip(lowest, highest)


def narrowed(indices: Any, size: Any, name: str) -> Any:
    """`indices` in int32, or in int64 for an axis that needs it. What does not fit stays out of range."""
    dtype = np.dtype("int64" if isinstance(size, int) and size >= 2**31 else "int32")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"{name}: an axis of size {size} needs 64-bit indices; turn on jax_enable_x64")
    if not np.can_cast(indices.dtype, dtype):
        own, limits = jnp.iinfo(indices.dtype), np.iinfo(dtype)
        indices = clipped(
            indices, *(indices.dtype.type(x) for x in (max(own.min, limits.min), min(own.max, limits.max)))
        )
    return indices if indices.dtype == dtype else indices.astype(dtype)
