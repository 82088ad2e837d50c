"""Signs, extremes and integer division: what takes a few instructions, and no approximation."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxops._backends.llvm.rows.numbers import Numbers


def sign_bit(x: Numbers) -> Numbers:
    return x.view("int") & x.like(-0.0).view("int")


def with_sign(magnitude: Numbers, x: Numbers) -> Numbers:
    """`magnitude` is not negative, unless x is."""
    return (magnitude.view("int") | sign_bit(x)).view("float")


def sign(x: Numbers) -> Numbers:
    if x.dtype.kind == "f":
        return (abs(x) > 0).select(with_sign(x.like(1), x), x)
    return (x > 0).converted(x.dtype) - (x < 0).converted(x.dtype)


def is_finite(x: Numbers) -> Numbers:
    return abs(x) < math.inf


def _extreme(relation: str, x: Numbers, y: Numbers) -> Numbers:
    """NaN if either is, and -0 is less than 0."""
    if x.number is not None:
        x, y = y, x
    if x.dtype.kind != "f":
        return y.compared(relation, x).select(y, x)
    if y.number is not None and not math.isnan(y.number):
        wins_ties = y.number == 0 and np.signbit(y.number) == (relation == "<")
        return y.compared(relation + "=" * int(wins_ties), x).select(y, x)
    # Each of these is one instruction. They differ only for a NaN, or for zeros of both signs.
    first, second = (a.compared(relation, b).select(a, b).view("int") for a, b in ((x, y), (y, x)))
    either = (first | second).view("float")
    return either if relation == "<" else either - (first ^ second).view("float")


def maximum(x: Numbers, y: Numbers) -> Numbers:
    return _extreme(">", x, y)


def minimum(x: Numbers, y: Numbers) -> Numbers:
    return _extreme("<", x, y)


def clamp(low: Numbers, x: Numbers, high: Numbers) -> Numbers:
    return minimum(maximum(x, low), high)


def _divisor(x: Numbers, y: Numbers) -> Numbers:
    """1 wherever the CPU would trap."""
    traps = y.compared("==", 0)
    if x.dtype.kind == "i":
        traps |= x.compared("==", np.iinfo(x.dtype).min) & y.compared("==", -1)
    return traps.select(1, y)


def divide(x: Numbers, y: Numbers) -> Numbers:
    """Integers round towards zero. As in XLA, a division by zero sets every bit."""
    if x.dtype.kind == "f":
        return x / y
    return y.compared("==", 0).select(~x.like(0), x / _divisor(x, y))


def integer_remainder(x: Numbers, y: Numbers) -> Numbers:
    return y.compared("==", 0).select(x, x - x / _divisor(x, y) * y)
