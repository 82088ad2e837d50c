"""Refuse a dense result of sparse operands that no device could hold."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxops._api.einsum.parse import Equation
from jaxops._core.devices import default_device, tracing_hypothetically
from jaxops._core.sharding import mesh_of
from jaxops._ir.labels import Label, Term, volume
from jaxops._plan.loops import Hot

ALWAYS_FITS = 1 << 28  # bytes, for which no device is asked
PLACES_PER_ENTRY = 16  # with fewer, a sparse result would save little


def available_bytes(mesh: jax.sharding.AbstractMesh) -> float:
    """Of all the devices that might share an array. It is infinite where that is not known."""
    device = default_device()
    is_another = mesh.abstract_device and mesh.abstract_device.device_kind != device.device_kind
    if is_another or tracing_hypothetically.value:
        return math.inf
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit", math.inf) * max(mesh.size, jax.device_count())
    if "SC_PHYS_PAGES" not in getattr(os, "sysconf_names", ()):
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * jax.process_count()


def could_be_sparse(output: Term, hots: Sequence[Hot], sizes: Mapping[Label, Any]) -> bool:
    """A lookup's result cannot, so it may be traced here for a larger machine, as in plain JAX."""
    places = volume({label for hot in hots for label in hot.term}.intersection(output), sizes)
    entries = [volume(hot.entries, sizes) for hot in hots]
    return all(isinstance(x, int) for x in (places, *entries)) and places > PLACES_PER_ENTRY * max(entries)


def check_fits(equation: Equation, shape: tuple[Any, ...], dtype: np.dtype, operands: Sequence[Any]) -> None:
    nbytes, arrays = math.prod(shape) * dtype.itemsize, jax.tree.leaves(operands)
    if not isinstance(nbytes, int) or nbytes <= ALWAYS_FITS:
        return
    available = available_bytes(mesh_of(map(jax.typeof, arrays)))
    # An operand that is itself too large shows that this is being traced for another machine.
    sizes = [array.size * array.dtype.itemsize for array in arrays]
    if max((size for size in sizes if isinstance(size, int)), default=0) <= available < nbytes:
        raise equation.error(
            f"the dense result, {dtype}{list(shape)}, would take {nbytes / 1e9:,.1f} GB, and there are "
            f"{available / 1e9:,.1f} GB of memory. For a sparse result pass nse, its number of "
            "entries, or sparse_like, an array that has its coordinates"
        )
