"""Fit any number of arrays to a kernel's fixed number of pointers: jax-triton takes no tuples of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxops._backends.common.nest_layout import Access
from jaxops._backends.triton.rows.launches import loadable

# The kernels' parameters for factors and for indices, and those of the grouped kernels for scales.
POINTERS, SCALE_POINTERS = 4, 2
ALIGNMENT = 16  # in elements, so that loads stay as wide as from a buffer of its own


class Packed(NamedTuple):
    buffers: list[Any]  # None for a pointer that is not used
    accesses: tuple[Access, ...]


def packed(arrays: Sequence[Any], accesses: Sequence[Access], pointers: int = POINTERS) -> Packed:
    """If there are too many, the smallest are copied into the last buffer, in a dtype that holds them all."""
    arrays = list(map(loadable, arrays))
    if len(arrays) <= pointers:
        own = tuple(access._replace(buffer=at) for at, access in enumerate(accesses))
        return Packed([*arrays, *[None] * (pointers - len(arrays))], own)
    by_size = sorted(range(len(arrays)), key=lambda at: -arrays[at].size)
    alone, together = by_size[: pointers - 1], by_size[pointers - 1 :]
    places, pieces, start = {at: (buffer, 0) for buffer, at in enumerate(alone)}, [], 0
    for at in together:
        pieces.append(jnp.pad(arrays[at].ravel(), (0, -arrays[at].size % ALIGNMENT)))
        places[at], start = (pointers - 1, start), start + pieces[-1].size
    moved = (access._replace(buffer=places[at][0], start=places[at][1]) for at, access in enumerate(accesses))
    return Packed([*(arrays[at] for at in alone), jnp.concatenate(pieces)], tuple(moved))
