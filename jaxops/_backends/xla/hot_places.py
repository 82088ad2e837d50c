"""A large result affords no short buckets, so a place that gets very many entries could still drift.

A sample of the indices shows whether there is such a place. If so, each bucket is summed in the result
itself, from zero, while the old values of its places are held aside. That needs no copy of the result.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._backends.xla.long_sums import (
    LONGEST_BUCKET,
    SHORT_SUM,
    SHORTEST_BUCKET,
    can_drift,
    empty_bucket,
    plus_where_filled,
)
from jaxops._backends.xla.windows import Windows
from jaxops._core.arrays import align, are_fixed, cast, ceil_div
from jaxops._core.operation import Problem
from jaxops._ir.addressing import Addressing
from jaxops._ir.labels import Label, Term, volume
from jaxops._ir.reductions import ADD, UPDATE
from jaxops._ops.index.keys import MOST_ENTRIES

STRIDE = 1 << 10  # one entry of so many is sampled
HOT_SAMPLES = 48  # a place with SHORT_SUM entries can expect 64
# Being ready takes 0.4 s to compile, and a shorter sum drifts by under 1%.
FEWEST_ENTRIES = 1 << 18


def watches_for_hot_places(
    problem: Problem[Any], addressing: Addressing, sizes: dict[Label, Any], dtype: Any, bucket: int | None
) -> bool:
    """On a GPU a branch would wait for the host, and part the scatter from what makes its updates."""
    if problem.platform != "cpu" or problem.partitioned or addressing.is_unique:
        return False
    if not are_fixed(sizes.values()) or (bucket and bucket <= SHORT_SUM):
        return False
    return (
        can_drift(dtype, volume(addressing.meeting, sizes))
        and FEWEST_ENTRIES <= volume(addressing.entries, sizes) <= MOST_ENTRIES
    )


def has_hot_place(places: Windows, shape: tuple[int, ...]) -> jax.Array:
    """Each sample lies elsewhere in its stride, by a hash, so that periodic indices do not escape."""
    sizes = [places.sizes[label] for label in places.addressing.entries]
    number = lax.iota(np.uint32, math.prod(sizes) // STRIDE)
    chosen = number * np.uint32(STRIDE) + (number * np.uint32(0x9E3779B9)) // np.uint32(2**32 // STRIDE)
    at = dict(zip(places.addressing.entries, jnp.unravel_index(chosen.astype(np.int32), sizes)))
    starts = jnp.unstack(places.starts[tuple(at.get(label, 0) for label in places.entries)], axis=-1)
    columns = lax.sort(
        (*starts, *(at[label] for label in places.batch)), num_keys=len(starts) + len(places.batch)
    )
    conditions = [column[HOT_SAMPLES:] == column[:-HOT_SAMPLES] for column in columns]
    for column, axis in zip(columns, places.started):
        conditions += [column[HOT_SAMPLES:] >= 0, column[HOT_SAMPLES:] <= shape[axis] - 1]
    return jnp.stack(conditions).all(0).any()


def _add_bucket(x: jax.Array, updates: Any, own: Term, places: Windows) -> jax.Array:
    """Entries that share a place write the same value to it, so their order does not matter."""
    old = places.read(x, 0)
    # Plain zeros would not depend on the read, and XLA would copy x to keep the two in order.
    x = places.write(x, jnp.where(old != old, old, 0), places.term, UPDATE)
    x = places.write(x, updates, own, ADD)
    return places.write(x, old + places.read(x, 0), places.term, UPDATE)


def _add_short_buckets(x: jax.Array, updates: Any, own: Term, places: Windows) -> jax.Array:
    sizes = places.sizes
    if volume(places.addressing.meeting, sizes) <= SHORTEST_BUCKET:
        return _add_bucket(x, updates, own, places)
    label, length = places.slicing(SHORTEST_BUCKET)

    def add_slice(step: Any, x: jax.Array) -> jax.Array:
        """The last slice overlaps the one before, since a shorter one would be compiled apart."""
        start = jnp.minimum(step * length, sizes[label] - length)
        some, part = places.sliced(updates, own, label, start, length)
        is_new = align(start + lax.iota(start.dtype, length) >= step * length, (label,), some.term)
        part = jnp.where(is_new, align(cast(part, x.dtype), own, some.term), 0)
        return _add_bucket(x, part, some.term, some)

    return lax.fori_loop(0, ceil_div(sizes[label], length), add_slice, x)


def add_apart(x: jax.Array, updates: Any, own: Term, places: Windows) -> jax.Array:
    if volume(places.addressing.meeting, places.sizes) <= LONGEST_BUCKET:
        return _add_short_buckets(x, updates, own, places)
    # Within a long bucket a sum of ones is exact.
    for some, part in places.in_slices(updates, own, LONGEST_BUCKET):
        x = plus_where_filled(x, _add_short_buckets(empty_bucket(x.shape, x.dtype), part, own, some))
    return x
