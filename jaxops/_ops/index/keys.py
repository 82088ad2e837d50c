"""Number the places that entries address, and order entries by that number."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._core.arrays import align
from jaxops._ir.addressing import Addressing, Slice
from jaxops._ir.labels import Label, Term

PADDING = -1
MOST_ENTRIES = 2**31 - 2**16  # counted in int32, with room for the last tile


def wrapped(index: Any, size: Any) -> jax.Array:
    """With a negative index counted from the end. Its dtype is signed, and wide enough for `size`."""
    return lax.select(index < 0, index + size, index)


def is_inside(addressing: Addressing, shape: Sequence[Any], indices: Sequence[Any], term: Term) -> jax.Array:
    """Which entries are not padding, laid out along `term` with axes of size 1 where that does not vary."""
    inside = (
        align((indices[pick] >= 0) & (indices[pick] <= size - 1), addressing.indices[pick], term)
        for size, pick in zip(shape, addressing.picks)
        if isinstance(pick, int) and not addressing.in_bounds
    )
    return functools.reduce(jnp.logical_and, inside, jnp.ones((1,) * len(term), bool))


def clamped(
    addressing: Addressing, shape: Sequence[Any], indices: Sequence[Any]
) -> tuple[Addressing, list[Any]]:
    """For reads whose padding is discarded later. On the CPU, filling it would cost more than the read."""
    sizes = (shape[addressing.picks.index(number)] for number in range(len(addressing.indices)))
    inside = [jnp.clip(array, 0, size - 1) for array, size in zip(indices, sizes)]
    plain = dataclasses.replace(addressing, in_bounds=True, is_sorted=False, is_unique=False)
    return plain, inside


@dataclasses.dataclass(frozen=True)
class KeySpace:
    """The axes of x that entries choose among. A key is a row-major position in them."""

    addressing: Addressing
    sizes: dict[Label, int]

    @property
    def entries(self) -> Term:
        """With the batch outermost, each batch's sorted indices make sorted keys."""
        return tuple(dict.fromkeys((*self.addressing.batch, *self.addressing.entries)))

    @property
    def axes(self) -> list[tuple[int, int]]:
        """Each axis of x, with the number of its positions that can be chosen."""
        walked, labels = self.addressing.walked, self.addressing.x
        batch = [(walked.index(label), self.sizes[label]) for label in self.addressing.batch]
        return batch + [
            (axis, self.sizes[labels[axis]]) for axis, label in enumerate(walked) if label is None
        ]

    @property
    def labels(self) -> Term:
        """The label of each of those."""
        return tuple(self.addressing.walked[axis] or self.addressing.x[axis] for axis, _ in self.axes)

    @property
    def count(self) -> int:
        return math.prod(size for _, size in self.axes)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("int64" if isinstance(self.count, int) and self.count >= 2**31 else "int32")

    @property
    def is_representable(self) -> bool:
        return jax.dtypes.canonicalize_dtype(self.dtype) == self.dtype

    def keys(self, indices: Sequence[Any], order: Term) -> jax.Array:
        """A key for each entry, flat in the order given. Padding lies outside [0, count)."""
        addressing, shape = self.addressing, [self.sizes[label] for label in order]
        keys = jnp.zeros(shape, self.dtype)
        for axis, size in self.axes:
            pick = addressing.picks[axis]
            if isinstance(pick, Slice | None):
                digit = lax.broadcasted_iota(self.dtype, shape, order.index(addressing.walked[axis]))
            else:
                digit = align(indices[pick], addressing.indices[pick], order).astype(self.dtype)
            keys = keys * size + digit
        if len(self.axes) > 1:
            x_shape = [self.sizes[label] for label in addressing.x]
            checked = dataclasses.replace(addressing, in_bounds=False)
            keys = jnp.where(is_inside(checked, x_shape, indices, order), keys, PADDING)
        return keys.ravel()


def sort_keys(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The keys in order along the last axis, and where each came from. Equal keys keep their order."""
    positions = lax.iota(jnp.int32, keys.size).reshape(keys.shape)
    return lax.sort_key_val(keys, positions, is_stable=True)


def ends_a_run(keys: jax.Array) -> jax.Array:
    return jnp.append(keys[:-1] != keys[1:], True)


def last_entries(keys: jax.Array, count: int) -> jax.Array:
    """The position of each key's last entry, or -1."""
    positions = lax.iota(jnp.int32, keys.size)
    return jnp.full(count, -1, jnp.int32).at[keys].max(positions, mode="drop", wrap_negative_indices=False)


def is_last(keys: jax.Array, count: int, is_sorted: bool) -> jax.Array:
    """Which entries have no later entry with the same key."""
    if is_sorted:
        return ends_a_run(keys)
    is_fixed = isinstance(count * keys.size, int)
    if is_fixed and count > 8 * keys.size:  # a table of all keys would cost more than a sort
        ordered, origin = sort_keys(keys)
        return jnp.zeros(keys.shape, bool).at[origin].set(ends_a_run(ordered), unique_indices=True)
    return last_entries(keys, count).at[keys].get(mode="clip") == lax.iota(jnp.int32, keys.size)


def ascending(indices: jax.Array, classes: Any) -> jax.Array:
    """Sorted indices whose padding, of any value and at either end, is in order too."""
    is_live, positions = (
        (indices >= 0) & (indices < classes),
        lax.iota(jnp.int32, indices.size).reshape(indices.shape),
    )
    is_early = positions < jnp.min(jnp.where(is_live, positions, indices.size), initial=2**31 - 1)
    return jnp.where(is_live, indices, jnp.where(is_early, PADDING, jnp.array(classes, indices.dtype)))
