"""Accept index arrays of any integer dtype without ever truncating one."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.arrays import as_operand


def as_indices(indices: Any, name: str) -> Any:
    """An integer array, still on the host if it came from there."""
    if isinstance(indices, list | tuple | range):
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(indices))
        indices = jnp.asarray(indices) if traced else np.asarray(indices)
        indices = indices if indices.size else indices.astype(np.int32)
    indices = as_operand(indices, name)
    if type(indices) is int:
        indices = min(max(indices, -(2**63)), 2**63 - 1)
    indices = indices if isinstance(indices, jax.Array) else np.asarray(indices)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        advice = ".astype(int)" + ", or a mask with jnp.nonzero" * (indices.dtype == bool)
        raise TypeError(f"{name} must be integers, not {indices.dtype}; convert them with {advice}")
    return indices


def narrowed(indices: Any, size: Any, name: str) -> Any:
    """`indices` in int32, or in int64 for an axis that needs it. What does not fit stays out of range."""
    dtype = np.dtype("int64" if isinstance(size, int) and size >= 2**31 else "int32")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"{name}: an axis of size {size} needs 64-bit indices; turn on jax_enable_x64")
    if not np.can_cast(indices.dtype, dtype):
        own, limits = jnp.iinfo(indices.dtype), np.iinfo(dtype)
        indices = indices.clip(
            *(indices.dtype.type(x) for x in (max(own.min, limits.min), min(own.max, limits.max)))
        )
    return indices if indices.dtype == dtype else indices.astype(dtype)
