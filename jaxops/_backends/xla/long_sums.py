"""XLA's scatter adds one update after another, so a long float32 sum drifts, and stalls at 2^24.

Such a sum is cut into buckets of neighbouring entries, which are summed apart and then together.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._ir.addressing import Addressing
from jaxops._ir.labels import Label, volume
from jaxops._ir.nest import Nest
from jaxops._ir.reductions import ADD
from jaxops._ir.types import accumulator_dtype
from jaxops._ops.index.bits import same_bits, select_bits

SHORT_SUM = 1 << 16  # left whole: it cannot drift by more than 1e-3, and launches would count
SHORTEST_BUCKET = 1 << 12
LONGEST_BUCKET = 1 << 24
# Each bucket costs a copy of the result. In all they may take this share of the updates' elements.
MOST_OVERHEAD = 1 / 64


def can_drift(dtype: Any, entries: Any) -> bool:
    is_single = accumulator_dtype(dtype) in (jnp.float32, jnp.complex64)
    return is_single and isinstance(entries, int) and entries > SHORT_SUM


def _bucket_length(dtype: Any, entries: Any, elements: Any, result_size: Any) -> int | None:
    """For a scatter of `elements` in all, of which `entries` may land on one place. None leaves it whole."""
    if not (can_drift(dtype, entries) and isinstance(elements, int) and isinstance(result_size, int)):
        return None
    affordable = math.ceil(entries * result_size / (MOST_OVERHEAD * elements))
    length = min(max(affordable, SHORTEST_BUCKET, math.isqrt(entries)), LONGEST_BUCKET)
    return length if 2 * length <= entries or length == LONGEST_BUCKET < entries else None


def scatter_bucket_length(addressing: Addressing, sizes: dict[Label, Any], x: Any) -> int | None:
    """In entries of one batch."""
    if addressing.is_unique:
        return None
    return _bucket_length(x.dtype, volume(addressing.meeting, sizes), volume(addressing.read, sizes), x.size)


def sparse_bucket_length(spec: Nest, sizes: dict[Label, int]) -> int | None:
    """In entries, for a contraction that scatters into one total."""
    if not spec.scatters or spec.reduction is not ADD:
        return None
    entries, elements = volume(spec.entries, sizes), volume(spec.reach(spec.output), sizes)
    return _bucket_length(spec.dtype, entries, elements, volume(spec.output, sizes))


def empty_bucket(shape: Any, dtype: Any) -> jax.Array:
    """It holds -0, which a sum keeps only while it has taken nothing that could change an old value."""
    return jnp.full(shape, -np.zeros((), dtype))


def is_empty(bucket: jax.Array) -> jax.Array:
    return same_bits(bucket, empty_bucket((), bucket.dtype))


def plus_where_filled(x: jax.Array, bucket: jax.Array) -> jax.Array:
    return select_bits(is_empty(bucket), x, plus_bucket(x, bucket))


def plus_bucket(total: jax.Array, bucket: jax.Array) -> jax.Array:
    """Without the barrier, XLA would scatter the bucket straight into the total."""
    return total + jax.lax.optimization_barrier(bucket)
