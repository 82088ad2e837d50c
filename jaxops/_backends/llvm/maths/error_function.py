"""The error function and its complement."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from jaxops._backends.llvm.maths.coefficients import ERF, ERFC
from jaxops._backends.llvm.maths.elementary import with_sign
from jaxops._backends.llvm.maths.exponential import exp
from jaxops._backends.llvm.maths.polynomials import fitted, leading

if TYPE_CHECKING:
    from jaxops._backends.llvm.rows.numbers import Numbers

_UNDERFLOW = {"float32": 9.5, "float64": 27.0}  # of erfc


def _tail(size: Numbers) -> Numbers:
    """erfc of what is not negative. The square is in two parts, or exp would magnify its rounding."""
    size = size.at_most(_UNDERFLOW[size.dtype.name])
    high = leading(size, (np.finfo(size.dtype).nmant + 1) // 2)
    return exp(-high * high, (high - size) * (high + size)) * fitted(size, ERFC)


def erfc(x: Numbers) -> Numbers:
    tail = _tail(abs(x))
    return (x < 0).select(x.like(2) - tail, tail)


def erf(x: Numbers) -> Numbers:
    if x.dtype == np.float32:
        # One quotient reaches to where erf rounds to 1. Beyond that it is constant, and x takes it past 1.
        return (x * fitted((x * x).at_most(16), ERF)).at_least(-1).at_most(1)
    return (abs(x) < 1).select(x * fitted(x * x, ERF), with_sign(x.like(1) - _tail(abs(x)), x))
