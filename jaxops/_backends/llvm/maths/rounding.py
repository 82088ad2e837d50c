"""Round to whole numbers and to narrower floats, and take remainders.

LLVM's own roundings call the C library on a CPU without SSE4.1 or F16C.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jaxops._backends.llvm.maths.elementary import integer_remainder, with_sign
from jaxops._backends.llvm.maths.polynomials import leading

if TYPE_CHECKING:
    from jaxops._backends.llvm.rows.numbers import Numbers


def round_to_even(x: Numbers) -> Numbers:
    """A sum with 2^23, or 2^52 in float64, has no bits left for a fraction."""
    whole, size = 2.0 ** np.finfo(x.dtype).nmant, abs(x)
    return (size < whole).select(with_sign(size + whole - whole, x), x)


def floor(x: Numbers) -> Numbers:
    nearest = round_to_even(x)
    return nearest - (nearest > x).select(x.like(1), 0)


def ceil(x: Numbers) -> Numbers:
    return -floor(-x)


def round_away(x: Numbers) -> Numbers:
    """Adding a whole half would round up the float just below a half."""
    return with_sign(floor(abs(x) + np.nextafter(x.dtype.type(0.5), x.dtype.type(0))), x)


def round_to_bfloat16(x: Numbers) -> Numbers:
    """Ties go to even. The carry would turn some NaNs into other things."""
    bits = x.view("int")
    rounded = (bits + (bits >> 16 & 1) + 0x7FFF) & -(1 << 16)
    return x.compared("==", x).select(rounded.view("float"), np.nan)


def round_to_float16(x: Numbers) -> Numbers:
    """A sum with a power of two that is 2^13 times as large drops the 13 bits that float16 lacks."""
    info, size = np.finfo(np.float16), abs(x).at_most(2.0**16)
    large = leading(size, 1).at_least(float(info.smallest_normal)) * 2.0**13
    rounded = size + large - large
    return with_sign((rounded > float(info.max)).select(np.inf, rounded), x)


def in_float64(function: Callable[..., Numbers], *arguments: Numbers) -> Numbers:
    return function(*(x.converted(np.float64) for x in arguments)).converted(arguments[0].dtype)


def _float64_remainder(x: Numbers, y: Numbers) -> Numbers:
    """A quotient of up to 24 bits has exact products with both halves of the divisor."""
    size, divisor = abs(x), abs(y)
    quotient, high = size / divisor + 2.0**52 - 2.0**52, leading(divisor, 26)
    rest = size - quotient * high - quotient * (divisor - high)
    rest = (size < divisor).select(size, (rest < 0).select(rest + divisor, rest))
    is_rare = (quotient > 2.0**24) | (size > 2.0**1000) | (divisor < 2.0**-900)
    return with_sign(rest, x).replaced_by_libm(is_rare, "fmod", x, y)


def remainder(x: Numbers, y: Numbers) -> Numbers:
    """It is exact, and has the sign of x."""
    return in_float64(_float64_remainder, x, y) if x.dtype.kind == "f" else integer_remainder(x, y)
