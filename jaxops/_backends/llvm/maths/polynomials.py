"""Evaluate polynomials, and carry more precision than a float has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxops._backends.llvm.maths.coefficients import Fits

if TYPE_CHECKING:
    from jaxops._backends.llvm.rows.numbers import Numbers

LONGEST_CHAIN = 7  # of coefficients. A longer one would leave the CPU waiting for each multiplication.


def polynomial(x: Numbers, coefficients: Sequence[Any]) -> Numbers:
    """Lowest power first, by Horner's rule. The small terms of a long one go in two chains, in x^2."""
    if len(coefficients) > LONGEST_CHAIN:
        even, odd = (polynomial(x * x, coefficients[start::2]) for start in (2, 3))
        coefficients = [*coefficients[:2], even, odd]
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.fused(x, coefficient)
    return total


def fitted(x: Numbers, fits: Fits, skipped: int = 0) -> Numbers:
    """A fit at x. The first `skipped` coefficients are left out, and the rest move down in their place."""
    above, below = fits[x.dtype.name]
    value = polynomial(x, above[skipped:])
    return value / polynomial(x, below) if len(below) > 1 else value


def leading(x: Numbers, bits: int) -> Numbers:
    """Only so many significant bits of x, so that its products are exact."""
    return (x.view("int") & -(1 << np.finfo(x.dtype).nmant + 1 - bits)).view("float")


def sum_and_error(large: Numbers, small: Numbers) -> tuple[Numbers, Numbers]:
    """The rounded sum, and what the rounding lost."""
    total = large + small
    return total, (large - total) + small
