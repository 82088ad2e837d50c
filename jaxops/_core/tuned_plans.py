"""Where the planner meets the tuner: it offers its best few plans, and obeys the tuning cache.

A plan is made while tracing, when no device is known. So its measurement is the default device's.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxops._core.devices import default_device, device_target
from jaxops._core.tuning_cache import plan_key, tuning_cache


class Offered(NamedTuple):
    equation: str
    plans: list[str]  # the planner's own choice first


_offered: contextvars.ContextVar[dict[str, Offered] | None] = contextvars.ContextVar("offered", default=None)


@contextlib.contextmanager
def collecting_plans() -> Iterator[dict[str, Offered]]:
    """Collect, by cache key, the plans of the einsums traced in the block."""
    offered: dict[str, Offered] = {}
    token = _offered.set(offered)
    try:
        yield offered
    finally:
        _offered.reset(token)


def chosen_plan(question: Callable[[], tuple[str, Any]], plans: Callable[[], list[str]]) -> str | None:
    """The one of `plans` that was measured to be the best, if any. Stored text never becomes a plan.

    `question` gives the equation, and whatever else the plans depend on.
    """
    offered, entries = _offered.get(), tuning_cache().entries
    if (offered is None and not entries) or not (device := device_target(default_device()).device):
        return None
    equation, details = question()
    key = plan_key(equation, details, device)
    if offered is not None and key not in offered:
        offered[key] = Offered(equation, plans())
    return entries[key].winner if key in entries and entries[key].winner in plans() else None
