"""Time a compiled function, and compare results."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

ROUND_SECONDS = 0.02
MOST_CALLS = 200


def _seconds_per_call(call: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls - 1):
        call()
    jax.block_until_ready(call())
    return (time.perf_counter() - start) / calls


def median_seconds(calls: Sequence[Callable[[], Any]], rounds: int = 5) -> list[float]:
    """Wall time of each call. They take turns, so that a drifting clock or load favours none."""
    jax.block_until_ready([call() for call in calls])
    # Many calls in flight hide the cost of dispatch and of waiting.
    counts = [min(int(ROUND_SECONDS / _seconds_per_call(call, 1)) + 1, MOST_CALLS) for call in calls]
    times = [[_seconds_per_call(call, count) for call, count in zip(calls, counts)] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times)]


def relative_error(found: Any, expected: Any) -> float:
    """|found - expected| / |expected|, in the Euclidean norm. Equal infinities and NaNs count as agreeing."""
    found, expected = (np.asarray(array).astype(np.float64) for array in (found, expected))
    differs = (found != expected) & ~(np.isnan(found) & np.isnan(expected))
    scale = np.linalg.norm(expected[np.isfinite(expected)]) or 1.0
    return float(np.linalg.norm(found[differs] - expected[differs]) / scale)
