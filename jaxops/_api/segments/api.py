"""Reductions over the rows of `data` that share a segment id, with the signature of `jax.ops.segment_sum`."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jaxops._api.segments.reduce import SOFTMAX, VARIANCE, reduce_segments
from jaxops._ir.reductions import ADD, ARGMAX, ARGMIN, EXP, MAX, MEAN, MIN, MUL

# Each signature is written out, for editors and tracebacks.
# fmt: off


def segment_sum(
    data: ArrayLike, segment_ids: Any, num_segments: int | None = None, indices_are_sorted: bool = False,
    unique_indices: bool = False, bucket_size: int | None = None, mode: Any = None, out_sharding: Any = None,
    *, deterministic: bool | None = None, fill_value: ArrayLike | None = None,
) -> jax.Array:
    """Each segment's sum, or 0. 16-bit floats accumulate in float32.

    Ids outside `[0, num_segments)` are padding, unless `mode` says otherwise as in `scatter`.
    `num_segments` is needed under jit, and is otherwise the largest id plus one. `indices_are_sorted`
    and `unique_indices` are unchecked promises. With a `bucket_size`, a sum, mean or variance of floats
    takes that many rows at a time and then adds the results, which rounds less. A product ignores it.
    The ids may be a `one_hot`, which brings `num_segments` and its order. A `fill_value` replaces the result
    of an empty segment. On a GPU, what adds or multiplies floats repeats its bits only if `deterministic`.

    >>> print(jaxops.segment_sum(jnp.array([2.0, 2.0, 5.0]), [0, 0, 2]))
    [4. 0. 5.]
    """
    return reduce_segments("segment_sum", ADD, **locals())


def segment_prod(
    data: ArrayLike, segment_ids: Any, num_segments: int | None = None, indices_are_sorted: bool = False,
    unique_indices: bool = False, bucket_size: int | None = None, mode: Any = None, out_sharding: Any = None,
    *, deterministic: bool | None = None, fill_value: ArrayLike | None = None,
) -> jax.Array:
    """Each segment's product, or 1. Its derivatives of any order are right at zeros.

    The arguments are those of `segment_sum`, but `bucket_size` has no effect.

    >>> print(jaxops.segment_prod(jnp.array([2.0, 2.0, 5.0]), [0, 0, 2]))
    [4. 1. 5.]
    """
    return reduce_segments("segment_prod", MUL, **locals())


def segment_min(
    data: ArrayLike, segment_ids: Any, num_segments: int | None = None, indices_are_sorted: bool = False,
    unique_indices: bool = False, bucket_size: int | None = None, mode: Any = None, out_sharding: Any = None,
    *, deterministic: bool | None = None, fill_value: ArrayLike | None = None,
) -> jax.Array:
    """Each segment's minimum, or the dtype's highest value. NaN propagates.

    The arguments are those of `segment_sum`.

    >>> print(jaxops.segment_min(jnp.array([2.0, 2.0, 5.0]), [0, 0, 2]))
    [ 2. inf  5.]
    """
    return reduce_segments("segment_min", MIN, **locals())


def segment_max(
    data: ArrayLike, segment_ids: Any, num_segments: int | None = None, indices_are_sorted: bool = False,
    unique_indices: bool = False, bucket_size: int | None = None, mode: Any = None, out_sharding: Any = None,
    *, deterministic: bool | None = None, fill_value: ArrayLike | None = None,
) -> jax.Array:
    """Each segment's maximum, or the dtype's lowest value. NaN propagates.

    The arguments are those of `segment_sum`.

    >>> print(jaxops.segment_max(jnp.array([2.0, 2.0, 5.0]), [0, 0, 2]))
    [  2. -inf   5.]
    """
    return reduce_segments("segment_max", MAX, **locals())


def segment_mean(
    data: ArrayLike, segment_ids: Any, num_segments: int | None = None, indices_are_sorted: bool = False,
    unique_indices: bool = False, bucket_size: int | None = None, mode: Any = None, out_sharding: Any = None,
    *, deterministic: bool | None = None, fill_value: ArrayLike | None = None,
) -> jax.Array:
    """Each segment's mean, or 0. Integers floor.

    The arguments are those of `segment_sum`.

    >>> print(jaxops.segment_mean(jnp.array([2.0, 2.0, 5.0]), [0, 0, 2]))
    [2. 0. 5.]
    """
    return reduce_segments("segment_mean", MEAN, **locals())


def segment_var(
    data: ArrayLike, segment_ids: Any, num_segments: int | None = None, indices_are_sorted: bool = False,
    unique_indices: bool = False, bucket_size: int | None = None, mode: Any = None, out_sharding: Any = None,
    *, deterministic: bool | None = None, fill_value: ArrayLike | None = None, ddof: float = 0,
) -> jax.Array:
    """Each segment's squared distances from its mean, summed and divided by its count less `ddof`.

    It is accurate far from zero. A segment with no more than `ddof` rows counts as empty, and gives 0.
    The arguments are those of `segment_sum`.

    >>> print(jaxops.segment_var(jnp.array([1.0, 3.0, 5.0]), [0, 0, 2]))
    [1. 0. 0.]
    """
    return reduce_segments("segment_var", VARIANCE, **locals())


def segment_logsumexp(
    data: ArrayLike, segment_ids: Any, num_segments: int | None = None, indices_are_sorted: bool = False,
    unique_indices: bool = False, bucket_size: int | None = None, mode: Any = None, out_sharding: Any = None,
    *, deterministic: bool | None = None, fill_value: ArrayLike | None = None,
) -> jax.Array:
    """Each segment's log(sum(exp(data))), or -inf.

    The arguments are those of `segment_sum`.

    >>> print(jaxops.segment_logsumexp(jnp.array([2.0, 2.0, 5.0]), [0, 0, 2]))
    [2.6931472      -inf 5.       ]
    """
    return reduce_segments("segment_logsumexp", EXP, **locals())


def segment_softmax(
    data: ArrayLike, segment_ids: Any, num_segments: int | None = None, indices_are_sorted: bool = False,
    unique_indices: bool = False, bucket_size: int | None = None, mode: Any = None, out_sharding: Any = None,
    *, deterministic: bool | None = None,
) -> jax.Array:
    """Softmax within each segment, shaped like `data`. It is 0 on padding, and in a segment of -inf alone.

    The arguments are those of `segment_sum`.

    >>> print(jaxops.segment_softmax(jnp.array([2.0, 2.0, 5.0]), [0, 0, 2]))
    [0.5 0.5 1. ]
    """
    return reduce_segments("segment_softmax", SOFTMAX, **locals())


def segment_argmin(
    data: ArrayLike, segment_ids: Any, num_segments: int | None = None, indices_are_sorted: bool = False,
    unique_indices: bool = False, bucket_size: int | None = None, mode: Any = None, out_sharding: Any = None,
    *, deterministic: bool | None = None, fill_value: ArrayLike | None = None,
) -> jax.Array:
    """The first row with each segment's minimum or a NaN, or `len(data)`.

    The arguments are those of `segment_sum`.

    >>> print(jaxops.segment_argmin(jnp.array([2.0, 2.0, 5.0]), [0, 0, 2]))
    [0 3 2]
    """
    return reduce_segments("segment_argmin", ARGMIN, **locals())


def segment_argmax(
    data: ArrayLike, segment_ids: Any, num_segments: int | None = None, indices_are_sorted: bool = False,
    unique_indices: bool = False, bucket_size: int | None = None, mode: Any = None, out_sharding: Any = None,
    *, deterministic: bool | None = None, fill_value: ArrayLike | None = None,
) -> jax.Array:
    """The first row with each segment's maximum or a NaN, or `len(data)`.

    The arguments are those of `segment_sum`.

    >>> print(jaxops.segment_argmax(jnp.array([2.0, 2.0, 5.0]), [0, 0, 2]))
    [0 3 2]
    """
    return reduce_segments("segment_argmax", ARGMAX, **locals())
