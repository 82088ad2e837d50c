"""Logarithms, and the powers that are made of them.

Each writes its argument as 2^n (1 + f), with 1 + f between the roots of a half and of two.
Then log(1 + f) = 2 atanh(s), for s = f / (2 + f).
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from jaxops._backends.llvm.maths.coefficients import ATANH
from jaxops._backends.llvm.maths.elementary import is_finite, sign_bit, with_sign
from jaxops._backends.llvm.maths.exponential import LOG_2, LOG_2_PARTS, exp
from jaxops._backends.llvm.maths.polynomials import fitted, leading, polynomial, sum_and_error
from jaxops._backends.llvm.maths.rounding import round_to_even

if TYPE_CHECKING:
    from jaxops._backends.llvm.rows.numbers import Numbers


def _exponent_and_fraction(x: Numbers) -> tuple[Numbers, Numbers]:
    """n and f, of a positive normal number."""
    info, integer = np.finfo(x.dtype), f"int{8 * x.dtype.itemsize}"
    root = int(x.dtype.type(math.sqrt(0.5)).view(integer))
    bits = x.view("int") - root
    fraction = ((bits & (1 << info.nmant) - 1) + root).view("float") - 1
    if x.dtype == np.float32:
        return (bits >> info.nmant).converted(x.dtype), fraction
    # Only AVX-512 converts vectors of 64-bit integers. These bits become the lowest of a float instead.
    lowest = ((bits + (1 << 62)).view("uint") >> info.nmant) | x.like(2.0**52).view("uint")
    return lowest.view("float") - (2.0**52 + 2.0**10), fraction


def _ordinary_log(x: Numbers, correction: Numbers | None = None) -> Numbers:
    """Since 2 s = f - s f, the rounding of s reaches only a term that is small beside f."""
    exponent, f = _exponent_and_fraction(x)
    s, (high, low) = f / (f + 2), LOG_2_PARTS[x.dtype.name]
    square = s * s
    small = exponent * low if correction is None else exponent.fused(low, correction)
    return exponent.fused(high, s.fused(fitted(square, ATANH, skipped=1).fused(square, -f), small) + f)


def _with_limits(logarithm: Numbers, x: Numbers) -> Numbers:
    """Put right the logarithm of zero, of infinity and of NaN."""
    return (x < np.finfo(x.dtype).smallest_normal).select(-math.inf, (x < math.inf).select(logarithm, x))


def log(x: Numbers) -> Numbers:
    return _with_limits(_ordinary_log(x), x).nan_where(x < 0)


def log1p(x: Numbers) -> Numbers:
    """The logarithm of the rounded sum, and its slope times what the rounding lost."""
    total = x + 1
    logarithm = _ordinary_log(total, (x - (total - 1)) / total)
    return with_sign(_with_limits(logarithm, total), x).nan_where(total < 0)


def cbrt(x: Numbers) -> Numbers:
    """One step of Newton's method removes the error that the exponential magnified."""
    size = abs(x)
    root = exp(_ordinary_log(size) * (1 / 3))
    root = (size / (root * root) - root).fused(1 / 3, root)
    is_zero = size < np.finfo(x.dtype).smallest_normal
    return with_sign(is_zero.select(0, is_finite(x).select(root, size)), x)


def _long_log(x: Numbers) -> tuple[Numbers, Numbers]:
    """The logarithm of a float64 to 64 bits, as a sum whose first part has 26.

    With h the first 14 bits of s, atanh(s) = atanh(h) + atanh(t) for t = (s - h) / (1 - s h).
    The first two terms of the series in h are exact, and all else is small.
    """
    exponent, f = _exponent_and_fraction(x)
    h, f_high = leading(f / (f + 2), 14), leading(f, 26)
    t = (f - h * 2 - h * f_high - h * (f - f_high)) / (f + 2 - h * f)
    square, two_thirds, (high, low) = h * h, 1365 / 2048, LOG_2_PARTS["float64"]
    series = polynomial(square, [1 / 6144, *(2 / n for n in range(5, 27, 2))])  # 1 / 6144 completes 2 / 3
    total, first_error = sum_and_error(exponent * high, h * 2)
    total, error = sum_and_error(total, square * h * two_thirds)
    small = (square * h).fused(series, t * (t * t).fused(2 / 3, 2)) + exponent.fused(low, first_error + error)
    first = leading(total + small, 26)
    return first, total - first + small


def _float64_power(size: Numbers, y: Numbers) -> Numbers:
    """The exponential magnifies the error of y log(size) up to 709 times, so that is a sum of two floats."""
    first, second = _long_log(size)
    y_high = leading(y, 26)
    high, low = y_high * _with_limits(first, size), (y - y_high).fused(first, y * second)
    return y.compared("==", 1).select(size, exp(high, (abs(high) < 1000).select(low, 0)))


def _float32_power(size: Numbers, y: Numbers) -> Numbers:
    """Seven terms of the series in float64 give the logarithm to 39 bits."""
    exponent, f = _exponent_and_fraction(size)
    exponent, f = _with_limits(exponent, size).converted(np.float64), f.converted(np.float64)
    s = f / (f + 2)
    logarithm = exponent.fused(LOG_2, s * polynomial(s * s, [2 / n for n in range(1, 15, 2)]))
    return exp(logarithm * y.converted(np.float64)).converted(np.float32)


def power(x: Numbers, y: Numbers) -> Numbers:
    """exp(y log |x|), with the special cases of C's pow."""
    if y.number in (1, 2):
        return x if y.number == 1 else x * x
    # Beyond this every y is even, and every power is 0, 1 or infinite.
    bounded = y.converted(x.dtype).at_least(-(2.0**64)).at_most(2.0**64)
    result = (_float32_power if x.dtype == np.float32 else _float64_power)(abs(x), bounded)
    if y.dtype.kind == "f":
        is_whole, half = round_to_even(y).compared("==", y), y * 0.5
        is_odd = is_whole & round_to_even(half).compared("!=", half)
        result = result.nan_where((x < 0) & (x > -math.inf) & ~is_whole)
    else:
        is_odd = (y & 1).converted(bool)
    result = (result.view("int") | is_odd.select(sign_bit(x), 0)).view("float")
    return (y.compared("==", 0) | x.compared("==", 1)).select(1, result)
