"""XLA's scatter adds one update after another, so a long float32 sum drifts, and stalls at 2^24.

Such a sum is cut into buckets of neighbouring entries, which are summed apart and then together.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

SHORT_SUM = 1 << 16  # left whole: it cannot drift by more than 1e-3, and launches would count
SHORTEST_BUCKET = 1 << 12
LONGEST_BUCKET = 1 << 24
# Each bucket costs a copy of the result. In all they may take this share of the updates' elements.
MOST_OVERHEAD = 1 / 64


def bucket_length(dtype: Any, entries: Any, elements: Any, result_size: Any) -> int | None:
    """For a scatter of `elements` in all, of which `entries` may land on one place. None leaves it whole."""
    is_fixed = all(isinstance(size, int) for size in (entries, elements, result_size))
    if dtype not in (jnp.float32, jnp.complex64) or not is_fixed or entries <= SHORT_SUM:
        return None
    affordable = math.ceil(entries * result_size / (MOST_OVERHEAD * elements))
    length = min(max(affordable, SHORTEST_BUCKET, math.isqrt(entries)), LONGEST_BUCKET)
    return length if 2 * length <= entries or length == LONGEST_BUCKET < entries else None


def plus_bucket(total: jax.Array, bucket: jax.Array) -> jax.Array:
    """Without the barrier, XLA would scatter the bucket straight into the total."""
    return total + jax.lax.optimization_barrier(bucket)
