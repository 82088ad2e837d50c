"""Which of a test's cases run. Without a GPU each costs a compilation or an interpreted kernel."""

import collections
import random
import subprocess

from tests.support import ROOT
from tests.support.backends import has_gpu

CHOICES = {
    "all": "every case; the default on a GPU",
    "sample": "as many as a test's sample mark says; the default elsewhere",
    "one": "one case of each test on each backend",
}
CASES_A_BACKEND = 1  # of a test that runs on several backends, and has no sample mark


def default_seed(root=ROOT):
    """The commit, so that in time every case runs, and a failure still repeats."""
    if not (root / ".git").exists():  # git would find a checkout that merely holds this folder
        return "0"
    try:
        commit = subprocess.run(["git", "rev-parse", "HEAD"], cwd=root, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return "0"
    return commit.stdout.decode()[:8]


def _backend_of(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def _allowance(item, choice):
    mark = item.get_closest_marker("sample")
    if choice == "one":
        return 1
    if choice == "all":
        return None
    if mark is None:
        return CASES_A_BACKEND if _backend_of(item) else None
    return mark.kwargs.get(_backend_of(item), mark.args[0] if mark.args else None)


def _spare(cases, count, order):
    """Those left after taking, `count` times, the case whose arguments have been taken least."""
    arguments = {case: [(name, repr(x)) for name, x in case.callspec.params.items()] for case in cases}
    spare, taken = order.sample(cases, len(cases)), collections.Counter()
    for _ in range(count):
        spare.remove(case := min(spare, key=lambda case: sum(taken[pair] for pair in arguments[case])))
        taken.update(arguments[case])
    return spare


def default_choice():
    return "all" if has_gpu() else "sample"


def left_out(items, choice, seed):
    """The same on every run with this seed."""
    groups = collections.defaultdict(list)
    for item in items:
        groups[item.nodeid.partition("[")[0], _backend_of(item)].append(item)
    for (test, backend), cases in groups.items():
        if (count := _allowance(cases[0], choice)) is not None and count < len(cases):
            # Each backend starts elsewhere, so that together they take more cases through the front end.
            yield from _spare(cases, count, random.Random(f"{seed} {test} {backend}"))
