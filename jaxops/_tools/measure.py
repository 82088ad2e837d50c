"""Time callables against each other, and compare results."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

# A batch of calls lasts about this long, so that its one wait is a small part of it.
BATCH_SECONDS = 0.03
MOST_CALLS = 500


class Timing(NamedTuple):
    median_ms: float
    least_ms: float
    spread: float  # the interquartile range over the median


def _seconds_per_call(call: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls - 1):
        call()
    jax.block_until_ready(call())
    return (time.perf_counter() - start) / calls


def _warm_up(call: Callable[[], Any], batch_seconds: float) -> int:
    """Returns the calls in a batch. A lone call's time is mostly its wait, so the estimate is refined."""
    _seconds_per_call(call, 1)
    calls = 1
    for _ in range(2):
        calls = min(math.ceil(batch_seconds / _seconds_per_call(call, calls)), MOST_CALLS)
        if calls == 1:
            break
    return calls


def time_in_turn(
    contenders: Mapping[Any, Callable[[], Any]], rounds: int, batch_seconds: float = BATCH_SECONDS
) -> dict[Any, Timing]:
    """Wall time a call. Each round times a batch of each, so that drift in the clocks falls on all alike."""
    names = list(contenders)
    calls = {name: _warm_up(contenders[name], batch_seconds) for name in names}
    samples: dict[Any, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        for place in range(len(names)):
            name = names[(number + place) % len(names)]
            samples[name].append(1e3 * _seconds_per_call(contenders[name], calls[name]))
    timings = {}
    for name, times in samples.items():
        least, low, median, high = np.percentile(times, [0, 25, 50, 75]).tolist()
        timings[name] = Timing(median, least, (high - low) / median)
    return timings


def relative_error(found: Any, expected: Any) -> float:
    """|found - expected| / |expected|, in the Euclidean norm. Equal infinities and NaNs count as agreeing."""
    found, expected = (np.asarray(array).astype(np.float64) for array in (found, expected))
    differs = (found != expected) & ~(np.isnan(found) & np.isnan(expected))
    scale = np.linalg.norm(expected[np.isfinite(expected)]) or 1.0
    return float(np.linalg.norm(found[differs] - expected[differs]) / scale)
