"""Which of a test's cases run. Without a GPU each costs a compilation or an interpreted kernel."""

import collections
import random

from tests.backends import has_gpu

CHOICES = {
    "all": "every case; the default on a GPU",
    "sample": "as many as a test's sample mark says; the default elsewhere",
    "one": "one case of each test on each backend",
}


def _backend_of(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def _allowance(item, choice):
    mark = item.get_closest_marker("sample")
    if choice == "one":
        return 1
    if choice == "all" or mark is None:
        return None
    return mark.kwargs.get(_backend_of(item), mark.args[0] if mark.args else None)


def _spare(cases, count):
    """Those left after taking, `count` times, the case whose arguments have been taken least."""
    arguments = {case: [(name, repr(x)) for name, x in case.callspec.params.items()] for case in cases}
    # Each backend starts elsewhere, so that together they take more cases through the front end.
    order = random.Random(_backend_of(cases[0]) or 0)
    spare, taken = order.sample(cases, len(cases)), collections.Counter()
    for _ in range(count):
        spare.remove(case := min(spare, key=lambda case: sum(taken[pair] for pair in arguments[case])))
        taken.update(arguments[case])
    return spare


def left_out(items, choice):
    """The same on every run."""
    choice = choice or ("all" if has_gpu() else "sample")
    groups = collections.defaultdict(list)
    for item in items:
        groups[item.nodeid.partition("[")[0], _backend_of(item)].append(item)
    for cases in groups.values():
        if (count := _allowance(cases[0], choice)) is not None and count < len(cases):
            yield from _spare(cases, count)
