"""Contractions of 3 to 25 labels in any order, which share 1e6 to 1e9 multiplications at random."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
import opt_einsum

from benchmarks.case import Case, Setting
from benchmarks.einsum_case import einsum_case

MOST_ELEMENTS = 2**26  # of one tensor


def _pair(random: np.random.Generator, count: int) -> tuple[str, dict[str, int]]:
    labels = [opt_einsum.get_symbol(number) for number in range(count)]
    while True:
        spare = max(math.log(10) * random.uniform(6, 9) - count * math.log(2), 0)
        shares = random.dirichlet([1] * count)
        sizes = {x: round(2 * math.exp(spare * share)) for x, share in zip(labels, shares)}
        # A label is a row, a column, summed or, less often, a batch.
        lacking = random.choice(4, count, p=[0.3, 0.3, 0.3, 0.1])
        terms = [[x for x, absent in zip(labels, lacking) if absent != tensor] for tensor in range(3)]
        lhs, rhs, output = ("".join(random.permutation(term)) for term in terms)
        largest = max(math.prod(sizes[x] for x in term) for term in terms)
        if lhs and rhs and 1e6 <= math.prod(sizes.values()) <= 1e9 and largest <= MOST_ELEMENTS:
            return f"{lhs},{rhs}->{output}", sizes


def cases(setting: Setting) -> Iterator[Case]:
    """A smaller count gives the first cases of a larger one."""
    if setting.seed is None:
        return
    random = np.random.default_rng(setting.seed)
    for number in range(setting.count):
        equation, sizes = _pair(random, int(random.integers(3, 26)))
        case = einsum_case("random", f"{number:03}_{equation}", equation, sizes, scale=setting.scale)
        yield dataclasses.replace(case, seed=setting.seed)
