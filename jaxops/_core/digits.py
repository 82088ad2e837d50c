"""Addresses as mixed-radix numbers: how a kernel turns a flat count into an offset."""

import math
from collections.abc import Iterable

# For each axis, fastest first: the counts between two of its steps, its size and its stride.
Digits = tuple[tuple[int, int, int], ...]


def digits_of(axes: Iterable[tuple[int, int]]) -> Digits:
    """`axes` are sizes and strides, slowest first. Those that follow each other in memory are merged."""
    digits: list[tuple[int, int, int]] = []
    count = 1
    for size, stride in reversed([axis for axis in axes if axis[0] > 1]):
        if digits and stride == math.prod(digits[-1][1:]):
            period, inner, stride = digits.pop()
            digits.append((period, inner * size, stride))
        else:
            digits.append((count, size, stride))
        count *= size
    return tuple(digits)
