"""Circular functions. They take whole quarter turns off the angle, in float64, and fit what is left."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jaxops._backends.llvm.maths.coefficients import ATAN, COS, SIN
from jaxops._backends.llvm.maths.elementary import with_sign
from jaxops._backends.llvm.maths.polynomials import fitted, polynomial, sum_and_error

if TYPE_CHECKING:
    from jaxops._backends.llvm.rows.numbers import Numbers

LARGEST_ANGLE = 2.0**20  # the C library takes larger ones
# Parts of pi / 2. All but the last have 33 bits, so that their products with a count of turns are exact.
_QUARTER_TURN = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32)
_SHIFT = 1.5 * 2.0**52  # adding it rounds to a whole number, which is left in the lowest bits


def _negated_if_odd(x: Numbers, count: Numbers) -> Numbers:
    return (x.view("uint") ^ count << 63).view("float")


def _short_sine(x: Numbers, quarters: int) -> Numbers:
    """sin(x + quarters pi / 2) to the precision of float32, from one fit over half a turn."""
    shifted = x.fused(1 / math.pi, 0.5) + _SHIFT if quarters else x.fused(1 / math.pi, _SHIFT)
    halves = shifted - _SHIFT - 0.5 if quarters else shifted - _SHIFT
    rest = halves.fused(-2 * sum(_QUARTER_TURN[1:]), halves.fused(-2 * _QUARTER_TURN[0], x))
    return _negated_if_odd(rest * polynomial(rest * rest, SIN["float32"][0]), shifted.view("uint"))


def _long_sines(x: Numbers) -> Callable[[int], Numbers]:
    """sin(x + quarters pi / 2) as a function of the quarters, from the sine and the cosine of the rest."""
    shifted = x.fused(2 / math.pi, _SHIFT)
    turns = shifted - _SHIFT
    rest, lost = turns.fused(-_QUARTER_TURN[0], x), turns * -_QUARTER_TURN[-1]
    for part in _QUARTER_TURN[1:-1]:
        rest, error = sum_and_error(rest, turns * -part)
        lost += error
    square = rest * rest
    sine = x.compared("==", 0).select(x, (square * rest).fused(fitted(square, SIN, skipped=1), lost) + rest)
    cosine, error = sum_and_error(x.like(1), square * -0.5)
    cosine += (square * square).fused(fitted(square, COS, skipped=2), (-rest).fused(lost, error))

    def turned(quarters: int) -> Numbers:
        count = shifted.view("uint") + quarters
        return _negated_if_odd((count & 1).converted(bool).select(cosine, sine), count >> 1)

    return turned


def _circular(name: str, x: Numbers, formula: Callable[[Callable[[int], Numbers]], Numbers]) -> Numbers:
    wide = x.converted(np.float64)
    sines = _long_sines(x) if x.dtype == np.float64 else lambda quarters: _short_sine(wide, quarters)
    return formula(sines).converted(x.dtype).replaced_by_libm(abs(x) > LARGEST_ANGLE, name, x)


def sin(x: Numbers) -> Numbers:
    return _circular("sin", x, lambda sines: sines(0))


def cos(x: Numbers) -> Numbers:
    return _circular("cos", x, lambda sines: sines(1))


def tan(x: Numbers) -> Numbers:
    return _circular("tan", x, lambda sines: sines(0) / sines(1))


def atan2(y: Numbers, x: Numbers) -> Numbers:
    """The angle within the first eighth of a turn, reflected into its own."""
    is_steep = abs(y) > abs(x)
    low, high = is_steep.select(abs(x), abs(y)), is_steep.select(abs(y), abs(x))
    slope = low.compared("==", high).select((low > 0).converted(x.dtype), low / high)  # also 0 / 0, inf / inf
    square = slope * slope
    angle = (square * slope).fused(fitted(square, ATAN, skipped=1), slope)
    is_left = x.view("int") < 0
    quarters = is_steep.select(1, is_left.select(x.like(2), 0))
    high_part = float(x.dtype.type(math.pi / 2))
    low_part = _QUARTER_TURN[0] - high_part + _QUARTER_TURN[1]
    angle = quarters.fused(high_part, quarters.fused(low_part, (is_steep ^ is_left).select(-angle, angle)))
    return with_sign(angle, y)
