"""Time jaxops from two checkouts in turns, and sum up the ratios."""

import functools
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmarks.case import Case
from benchmarks.tables import table
from benchmarks.timing import Contender, Schedule, time_in_turn
from benchmarks.worker import Worker, WorkerFailed

WORST_SHOWN = 10


class Pair(NamedTuple):
    this: float
    other: float

    @property
    def ratio(self) -> float:
        return self.this / self.other

    def __str__(self) -> str:
        return f"{self.ratio:.2f} ({1e3 * self.this:.4g} / {1e3 * self.other:.4g} ms)"


class Change(NamedTuple):
    """The seconds that a case takes in each checkout."""

    case: Case
    call: Pair
    compiling: Pair


def time_both(case: Case, workers: Mapping[str, Worker], schedule: Schedule) -> Change:
    """`workers` has the keys "this" and "other". Each waits while the other one runs."""
    compiling, contenders = {}, {}
    for side, worker in workers.items():
        try:
            compiling[side], first = worker.ask("load", str(case))
        except WorkerFailed as error:
            raise WorkerFailed(f"in {side} checkout: {error}") from None
        contenders[side] = Contender(functools.partial(worker.ask, "batch"), first)
    # Other work on the machine only ever adds to a time.
    least = {side: min(samples) for side, samples in time_in_turn(contenders, schedule).items()}
    return Change(case, Pair(**least), Pair(**compiling))


def summary(changes: Sequence[Change]) -> str:
    def line(suite: str) -> list[object]:
        own = [change for change in changes if suite in (change.case.suite, "all")]
        calls, compiles = [x.call.ratio for x in own], [x.compiling.ratio for x in own]
        means = (f"{statistics.geometric_mean(each):.3f} ({max(each):.2f})" for each in (calls, compiles))
        return [suite, len(own), *means]

    def worst(field: str) -> str:
        ranked = sorted(changes, key=lambda change: -getattr(change, field).ratio)
        return table(["case", "call", "compiling"], ranked[:WORST_SHOWN])

    suites = [*dict.fromkeys(change.case.suite for change in changes), "all"]
    parts = (
        "This checkout's time over the other's, so under 1 is faster. Geometric means, and worst cases:",
        table(["suite", "cases", "call", "compiling"], list(map(line, suites))),
        f"The worst calls:\n\n{worst('call')}",
        f"The worst times to trace and compile:\n\n{worst('compiling')}",
    )
    return "\n\n".join(parts)
