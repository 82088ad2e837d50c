"""The exponential of a vector."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:  # it needs llvmlite, and the table of operations is read without it
    from jaxops._backends.llvm.rows.numbers import Numbers

# The terms of exp's series that reach the last bit, for an argument within log(2) / 2 of zero.
_TERMS = {"float32": 8, "float64": 14}
# The first has so few bits that its product with any exponent is exact.
_LOG_2 = (355 / 512, -2.1219444005469058e-4)


def polynomial(x: "Numbers", coefficients: Sequence[float]) -> "Numbers":
    """Lowest power first. Neighbours are joined in pairs, so that few multiplications wait for another."""
    terms: list[Any] = list(coefficients)
    while len(terms) > 1:
        pairs = [x.fused(high, low) for low, high in zip(terms[::2], terms[1::2])]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def exp_of_negative(x: "Numbers") -> "Numbers":
    """For x up to 88, or 709 in float64: within 1.5 units in the last place. What would be subnormal is 0."""
    info = np.finfo(x.dtype)
    # Adding this rounds to a whole number, and leaves the biased exponent in the lowest bits.
    shift = 1.5 * 2.0**info.nmant + (info.maxexp - 1)
    shifted = x.fused(1 / math.log(2), shift)
    exponent, rest = shifted - shift, x
    for part in _LOG_2:
        rest = exponent.fused(-part, rest)
    tail = polynomial(rest, [1 / math.factorial(n) for n in range(2, _TERMS[x.dtype.name])])
    power = (shifted.view("int") << info.nmant).view("float")
    return (x < math.log(info.smallest_normal)).select(0, (tail.fused(rest * rest, rest) + 1) * power)


def exp(x: "Numbers") -> "Numbers":
    """The highest power of two is out of the exponent's reach, so there it is e times exp(x - 1)."""
    highest = math.log(np.finfo(x.dtype).max)
    is_high = x > highest - 1
    lower = exp_of_negative(is_high.select((x > highest + 0.1).select(highest + 0.1, x) - 1, x))
    return is_high.select(lower * math.e, lower)
