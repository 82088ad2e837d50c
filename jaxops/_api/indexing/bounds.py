"""Bring index arrays of any integer dtype, under any mode, to the form that the primitives take."""

from typing import Any

import jax

from jaxops._api.indices import clipped
from jaxops._ops.check import Bounds, check_p, is_partly_manual
from jaxops._ops.index.keys import wrapped

MODES = ("fill", "drop", "clip", "raise", "promise_in_bounds")


def check_mode(mode: Any, caller: str) -> str:
    if isinstance(mode, jax.lax.GatherScatterMode):
        mode = mode.name.lower().removesuffix("_or_drop")
    if mode is not None and mode not in MODES:
        raise ValueError(f"{caller}: mode must be one of {', '.join(map(repr, MODES))}, not {mode!r}")
    return "fill" if mode in (None, "drop") else mode


def out_of_range(caller: str, index: Any, axis: int, size: int) -> IndexError:
    return IndexError(f"{caller}: index {index} is out of range for axis {axis} of size {size}")


def raise_if_outside(indices: Any, caller: str, axis: int, size: int, wrap: bool) -> Any:
    """Check now if the indices are known, else when the computation runs."""
    bounds = Bounds(-size * wrap, size, IndexError, str(out_of_range(caller, "{}", axis, size)))
    if not isinstance(indices, jax.core.Tracer):
        bounds.check(indices)
        return indices
    if is_partly_manual():
        raise ValueError(
            f'{caller}: mode="raise" calls back to the host, which a partly manual shard_map cannot; '
            "use another mode, or make every mesh axis manual"
        )
    return check_p.bind(indices, bounds=bounds)


def apply_mode(indices: jax.Array, size: Any, mode: str, wrap: bool) -> jax.Array:
    """`indices` are signed and wide enough for `size`."""
    indices = wrapped(indices, size) if wrap else indices
    return clipped(indices, 0, size - 1) if mode == "clip" else indices
