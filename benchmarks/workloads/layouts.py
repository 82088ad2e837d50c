"""Seeded random contractions, with labels in any order."""

import math
import string
from collections.abc import Iterator

import numpy as np

from benchmarks.case import Case, Setting
from benchmarks.einsum_case import einsum_case

COUNT = 24
EXTENTS = (2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 31, 32, 36, 48, 64, 72, 96, 100, 128, 200, 256, 384)
LEAST_ELEMENTS, MOST_ELEMENTS = 1 << 24, 1 << 27  # of the three tensors together
MOST_PRODUCTS = 200  # for each element; more would be compute-bound on any GPU


def random_layout(seed: int) -> tuple[str, dict[str, int], str]:
    """An equation, the sizes of its labels, and a dtype."""
    rng = np.random.default_rng(seed)
    while True:
        letters = iter(string.ascii_lowercase)
        counts = int(rng.random() < 0.25), rng.integers(1, 4), rng.integers(1, 4), rng.integers(1, 3)
        batch, rows, columns, summed = ([next(letters) for _ in range(count)] for count in counts)
        sizes = {label: int(rng.choice(EXTENTS)) for label in (*batch, *rows, *columns, *summed)}
        terms = batch + rows + summed, batch + summed + columns, batch + rows + columns
        elements = sum(math.prod(sizes[label] for label in term) for term in terms)
        if (
            LEAST_ELEMENTS <= elements <= MOST_ELEMENTS
            and math.prod(sizes.values()) <= MOST_PRODUCTS * elements
        ):
            lhs, rhs, out = ("".join(rng.permutation(term)) for term in terms)
            return f"{lhs},{rhs}->{out}", sizes, "bfloat16" if seed % 3 == 2 else "float32"


def layout_case(seed: int, scale: float = 1) -> Case:
    equation, sizes, dtype = random_layout(seed)
    return einsum_case("layouts", f"seed{seed:02}_{dtype}", equation, sizes, dtype, scale)


def cases(setting: Setting) -> Iterator[Case]:
    return (layout_case(seed, setting.scale) for seed in range(COUNT))
