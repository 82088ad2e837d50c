"""Time implementations in turns, with no more calls than the figures need."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.case import total_bytes
from benchmarks.libraries import Library, load_library, on_gpu

MOST_CALLS = 500  # in a batch
MOST_COPIES = 24
LONG_CALL_SECONDS = 8


class Schedule(NamedTuple):
    rounds: int
    batch_seconds: float  # long enough that a batch's one wait is a small part of it
    seconds: float  # an implementation whose calls have taken this long sits out the remaining rounds


def device_schedule(rounds: int | None = None, seconds: float | None = None) -> Schedule:
    # A GPU's times are steady, and its wait is about 20 us. Its first call may load a library.
    usual = Schedule(5, 0.008, math.inf) if on_gpu() else Schedule(9, 0.03, 2)
    return Schedule(rounds or usual.rounds, usual.batch_seconds, seconds or usual.seconds)


def copies_of(arguments: Sequence[jax.Array], library: Library) -> list[Sequence[Any]]:
    """Calls rotate among copies of small inputs, so that they are read from memory and not from a cache."""
    rotated_bytes = (256 if on_gpu() else 128) << 20
    count = min(math.ceil(rotated_bytes / max(total_bytes(arguments), 1)), MOST_COPIES)
    own = [arguments] if library is load_library("jax") else []
    return [*own, *(list(map(library.copy_from_jax, arguments)) for _ in range(count - len(own)))]


class Calls:
    """Calls of one function, each on the next of several lists of arguments."""

    def __init__(self, run: Callable[..., Any], copies: Sequence[Sequence[Any]], library: Library) -> None:
        library.wait(copies)
        self._run, self._copies, self._wait = run, itertools.cycle(copies), library.wait

    def first(self) -> tuple[float, Any]:
        """The seconds that a call takes, and its result."""
        start = time.perf_counter()
        self._wait(result := self._run(*next(self._copies)))
        return time.perf_counter() - start, result

    def batch(self, count: int) -> float:
        """The seconds a call. Only the last is waited for, so dispatch overlaps the device's work."""
        start = time.perf_counter()
        for _ in range(count - 1):
            self._run(*next(self._copies))
        self._wait(self._run(*next(self._copies)))
        return (time.perf_counter() - start) / count


@dataclasses.dataclass
class Contender:
    batch: Callable[[int], float]  # as `Calls.batch`
    latest: float  # the seconds a call, at first those of the first call

    def __post_init__(self) -> None:
        # A first call also pays for pages that are new to the process, so it stands only if it is very long.
        self.spent = self.latest if self.latest >= LONG_CALL_SECONDS else 0

    def sample(self, batch_seconds: float) -> float:
        """A batch that ends far too soon counts as a warm-up, and sets the length of the next."""
        while True:
            count = min(math.ceil(batch_seconds / self.latest), MOST_CALLS)
            self.latest = self.batch(count)
            self.spent += count * self.latest
            if count == MOST_CALLS or count * self.latest >= batch_seconds / 2:
                return self.latest


def time_in_turn(contenders: Mapping[str, Contender], schedule: Schedule) -> dict[str, list[float]]:
    """The seconds a call in each round. The order rotates, so that drift in the clocks falls on all alike.

    A first call counts only where it was very long, and took all of the schedule's seconds.
    """
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for number, place in itertools.product(range(schedule.rounds), range(len(names))):
        name = names[(number + place) % len(names)]
        if contenders[name].spent < schedule.seconds:
            samples[name].append(contenders[name].sample(schedule.batch_seconds))
    return {name: samples[name] or [contenders[name].latest] for name in names}


def median_and_spread(samples: Sequence[float]) -> tuple[float, float]:
    """The spread is the interquartile range over the median."""
    low, median, high = np.percentile(samples, [25, 50, 75]).tolist()
    return median, (high - low) / median
