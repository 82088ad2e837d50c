"""Bring index arrays of any integer dtype, under any mode, to the form that the primitives take."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MODES = ("fill", "drop", "clip", "raise", "promise_in_bounds")


def check_mode(mode: Any, caller: str) -> str:
    if isinstance(mode, jax.lax.GatherScatterMode):
        mode = mode.name.lower().removesuffix("_or_drop")
    if mode is not None and mode not in MODES:
        raise ValueError(f"{caller}: mode must be one of {', '.join(map(repr, MODES))}, not {mode!r}")
    return "fill" if mode in (None, "drop") else mode


def out_of_range(caller: str, index: Any, axis: int, size: int) -> IndexError:
    return IndexError(f"{caller}: index {index} is out of range for axis {axis} of size {size}")


def _raise_on_host(caller: str, axis: int, size: int, wrap: bool, indices: Any) -> np.ndarray:
    indices = np.asarray(indices)
    if (outside := indices[(indices < -size * wrap) | (indices >= size)]).size:
        raise out_of_range(caller, outside[0], axis, size)
    return np.zeros(indices.shape, np.int32)


def raise_if_outside(indices: Any, caller: str, axis: int, size: int, wrap: bool) -> Any:
    """Check now if the indices are known, else when the computation runs."""
    check = functools.partial(_raise_on_host, caller, axis, size, wrap)
    if not isinstance(indices, jax.core.Tracer):
        check(indices)
        return indices
    if indices.size == 0:
        return indices
    if (mesh := jax.sharding.get_abstract_mesh()).manual_axes and not mesh.are_all_axes_manual:
        raise ValueError(
            f'{caller}: mode="raise" calls back to the host, which a partly manual shard_map cannot; '
            "use another mode, or make every mesh axis manual"
        )
    # Only the two extremes go to the host. Its answer is added so that the check cannot be dropped.
    extremes = jnp.stack([indices.max(), indices.min()])
    zeros = jax.pure_callback(
        check, jax.ShapeDtypeStruct((2,), jnp.int32), extremes, vmap_method="expand_dims"
    )
    return indices + zeros[0].astype(indices.dtype)


def apply_mode(indices: jax.Array, size: Any, mode: str, wrap: bool) -> jax.Array:
    """`indices` are signed and wide enough for `size`."""
    if wrap:
        indices = jnp.where(indices < 0, indices + size, indices)
    return jnp.clip(indices, 0, size - 1) if mode == "clip" else indices
