"""Reductions over the rows of `data` that share a segment id."""

from typing import Any, Protocol

import jax
from jax.typing import ArrayLike

from jaxops._api.segments.reduce import SOFTMAX, reduce_segments
from jaxops._core.reductions import ADD, ARGMAX, ARGMIN, EXP, MAX, MEAN, MIN, MUL, Reduction


class SegmentReduction(Protocol):
    """The signature of `jax.ops.segment_sum`, with `deterministic`."""

    def __call__(
        self,
        data: ArrayLike,
        segment_ids: Any,
        num_segments: int | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        bucket_size: int | None = None,
        mode: Any = None,
        out_sharding: Any = None,
        *,
        deterministic: bool | None = None,
    ) -> jax.Array: ...


_SHARED_DOC = """
    Ids outside `[0, num_segments)` are padding, unless `mode` says otherwise as in `scatter`.
    `num_segments` is needed under jit, and is otherwise the largest id plus one. `indices_are_sorted`
    and `unique_indices` are unchecked promises. With a `bucket_size`, a sum, product or mean of floats
    takes that many rows at a time and then combines the results, which rounds less.
    The ids may be a `one_hot`, which brings `num_segments` and its order.
"""


def _segment_function(name: str, reduction: Reduction, summary: str, example: str) -> SegmentReduction:
    def function(
        data: ArrayLike,
        segment_ids: Any,
        num_segments: int | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        bucket_size: int | None = None,
        mode: Any = None,
        out_sharding: Any = None,
        *,
        deterministic: bool | None = None,
    ) -> jax.Array:
        return reduce_segments(
            name,
            reduction,
            data,
            segment_ids,
            num_segments,
            bucket_size,
            mode=mode,
            indices_are_sorted=indices_are_sorted,
            unique_indices=unique_indices,
            deterministic=deterministic,
            out_sharding=out_sharding,
        )

    bits = "for floats on a GPU only if `deterministic`" if reduction.rounds else "always"
    call = f"print(jaxops.{name}(jnp.array([2.0, 2.0, 5.0]), [0, 0, 2]))"
    function.__name__ = function.__qualname__ = name
    closing = f"Every run gives the same bits: {bits}.\n\n    >>> {call}\n    {example}"
    function.__doc__ = f"{summary}\n{_SHARED_DOC}    {closing}\n    "
    return function


segment_sum = _segment_function(
    "segment_sum", ADD, "Each segment's sum, or 0. 16-bit floats accumulate in float32.", "[4. 0. 5.]"
)
segment_prod = _segment_function(
    "segment_prod", MUL, "Each segment's product, or 1. Its derivatives are right at zeros.", "[4. 1. 5.]"
)
segment_min = _segment_function(
    "segment_min",
    MIN,
    "Each segment's minimum, or the dtype's highest value. NaN propagates.",
    "[ 2. inf  5.]",
)
segment_max = _segment_function(
    "segment_max",
    MAX,
    "Each segment's maximum, or the dtype's lowest value. NaN propagates.",
    "[  2. -inf   5.]",
)
segment_mean = _segment_function(
    "segment_mean", MEAN, "Each segment's mean, or 0. Integers floor.", "[2. 0. 5.]"
)
segment_logsumexp = _segment_function(
    "segment_logsumexp",
    EXP,
    "Each segment's log(sum(exp(data))), or -inf.",
    "[2.6931472      -inf 5.       ]",
)
segment_softmax = _segment_function(
    "segment_softmax",
    SOFTMAX,
    "Softmax within each segment, shaped like `data`. It is 0 on padding and in a segment that is all -inf.",
    "[0.5 0.5 1. ]",
)
segment_argmin = _segment_function(
    "segment_argmin",
    ARGMIN,
    "The first row with each segment's minimum or a NaN, or `len(data)`.",
    "[0 3 2]",
)
segment_argmax = _segment_function(
    "segment_argmax",
    ARGMAX,
    "The first row with each segment's maximum or a NaN, or `len(data)`.",
    "[0 3 2]",
)
