"""Time the caller's whole function under each of the planner's best few plans for one einsum."""

from collections.abc import Callable
from typing import Any

import jax

from jaxops._core.dispatch import first_line
from jaxops._core.tuned_plans import Offered
from jaxops._core.tuning_cache import Tuned, tuning_cache
from jaxops._tools.autotune import timing
from jaxops._tools.autotune.report import TunedPlan


def cache_entry(plan: TunedPlan) -> Tuned:
    return Tuned(plan.winner, {}, {name: round(time, 2) for name, time in plan.microseconds.items()})


def race_plans(key: str, offered: Offered, compile_whole: Callable[[], Any]) -> TunedPlan:
    """A plan is a tree of steps that are right in themselves, so no result is checked."""
    calls, faults, default = {}, {}, offered.plans[0]
    with tuning_cache().on_trial(key) as choose:
        for plan in offered.plans:
            choose(Tuned(plan, {}, {}))
            jax.clear_caches()  # or a traced einsum would keep its plan
            try:
                jax.block_until_ready((call := compile_whole())())
                calls[plan] = call
            except Exception as error:  # most often for lack of memory
                faults[plan] = first_line(error)
    times = timing.microseconds(calls)
    winner = min(
        times, key=lambda plan: times[plan] * (1 if plan == default else timing.MARGIN), default=default
    )
    return TunedPlan(offered.equation, winner, times, faults)
