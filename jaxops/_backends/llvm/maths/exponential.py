"""The exponential, and the functions that are made of one.

Each writes its argument as n log(2) + rest, with a whole n and a rest within log(2) / 2 of zero.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from jaxops._backends.llvm.maths.coefficients import COTH, EXP, EXPM1
from jaxops._backends.llvm.maths.elementary import with_sign
from jaxops._backends.llvm.maths.polynomials import fitted, polynomial

if TYPE_CHECKING:
    from jaxops._backends.llvm.rows.numbers import Numbers

LOG_2 = math.log(2)
# The first part has so few bits that its product with any exponent is exact.
LOG_2_PARTS = {
    "float32": (45426 / 2**16, 1.4286068203094173e-06),
    "float64": (2977044472 / 2**32, -4.2009150726810846e-11),
}


def _whole_and_power(
    x: Numbers, factor: float, offset: int = 0, highest: int | None = None
) -> tuple[Numbers, Numbers]:
    """The whole n that is nearest to x factor, and 2^(n + offset).

    The power is 0 one step below the normal floats, infinite one step above, and meaningless beyond.
    """
    info = np.finfo(x.dtype)
    # Adding this rounds to a whole number, and leaves the biased exponent in the lowest bits.
    shift = 1.5 * 2.0**info.nmant + (info.maxexp - 1 + offset)
    shifted = x + shift if factor == 1 else x.fused(factor, shift)
    if highest is not None:
        shifted = shifted.at_most(shift + highest)
    return shifted - shift, (shifted.view("int") << info.nmant).view("float")


def _less_logs(x: Numbers, whole: Numbers, sign: int = 1) -> Numbers:
    """x - sign whole log(2)."""
    for part in LOG_2_PARTS[x.dtype.name]:
        x = whole.fused(-sign * part, x)
    return x


def _rest_and_power(x: Numbers) -> tuple[Numbers, Numbers]:
    """The power stops at the highest finite one. The fits hold for the larger rest, until they overflow."""
    highest = np.finfo(x.dtype).maxexp - 1
    x = x.at_least(-highest * LOG_2)
    whole, power = _whole_and_power(x, 1 / LOG_2, highest=highest)
    return _less_logs(x, whole), power


def exp(x: Numbers, correction: Numbers | None = None) -> Numbers:
    """Of x, plus any small `correction` that their sum would have no bits for."""
    rest, power = _rest_and_power(x)
    return fitted(rest if correction is None else rest + correction, EXP) * power


def exp2(x: Numbers) -> Numbers:
    highest = np.finfo(x.dtype).maxexp - 1
    x = x.at_least(-highest).at_most(highest + 2)
    whole, power = _whole_and_power(x, 1, highest=highest)
    return (x >= highest + 1).select(math.inf, fitted((x - whole) * LOG_2, EXP) * power)


def expm1(x: Numbers) -> Numbers:
    rest, power = _rest_and_power(x)
    return with_sign(fitted(rest, EXPM1, skipped=1).fused(rest * rest, rest).fused(power, power - 1), x)


def logistic(x: Numbers) -> Numbers:
    """1 / (1 + exp(-x)) and exp(-r) = (c - r) / (c + r), for c = r / tanh(r / 2), share one division."""
    top = np.finfo(x.dtype).maxexp
    x = x.at_least(-top * LOG_2).at_most(top * LOG_2 / 2)
    whole, power = _whole_and_power(x, -1 / LOG_2)
    rest = _less_logs(x, whole, -1)
    even = polynomial(rest * rest, [2 * c / 4**n for n, c in enumerate(COTH[x.dtype.name][0])])
    above = even + rest
    return above / power.fused(even - rest, above)


def tanh(x: Numbers) -> Numbers:
    """For x = n log(2) / 2 + r and p = r / tanh(r) + r, it is ((2^n - 1) p + 2 r) / ((2^n + 1) p - 2 r).

    One part of log(2) is enough, since tanh flattens faster than the error of the rest grows.
    """
    x = x.at_least(-20).at_most(20)
    whole, half_power = _whole_and_power(x, 2 / LOG_2, offset=-1)
    rest = whole.fused(-LOG_2 / 2, x)
    p = fitted(rest * rest, COTH) + rest
    # The two negations cost nothing, and keep the sign of a zero.
    return (-(x.like(0.5) - half_power)).fused(p, rest) / (half_power + 0.5).fused(p, -rest)
