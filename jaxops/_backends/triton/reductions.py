"""Triton's table of reductions: how each joins two states, which are single values or pairs.

A scan's operator takes no constants, so each has one of its own, for runs that begin where a flag is set.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def _scans(join: Any) -> Callable[[Any], Any]:
    """Makes an operator `join.in_runs`. A scan refuses a function that a kernel has looked up by name."""

    def attach(operator: Any) -> Any:
        join.in_runs = operator
        return operator

    return attach


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@_scans(add)
@triton.jit
def add_in_runs(began: tl.tensor, a: tl.tensor, begins: tl.tensor, b: tl.tensor) -> tuple:
    return began | begins, tl.where(begins, b, add(a, b))


@triton.jit
def mul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@_scans(mul)
@triton.jit
def mul_in_runs(began: tl.tensor, a: tl.tensor, begins: tl.tensor, b: tl.tensor) -> tuple:
    return began | begins, tl.where(begins, b, mul(a, b))


@triton.jit
def min(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@_scans(min)
@triton.jit
def min_in_runs(began: tl.tensor, a: tl.tensor, begins: tl.tensor, b: tl.tensor) -> tuple:
    return began | begins, tl.where(begins, b, min(a, b))


@triton.jit
def max(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@_scans(max)
@triton.jit
def max_in_runs(began: tl.tensor, a: tl.tensor, begins: tl.tensor, b: tl.tensor) -> tuple:
    return began | begins, tl.where(begins, b, max(a, b))


@triton.jit
def exp(a: tl.tensor, a2: tl.tensor, b: tl.tensor, b2: tl.tensor) -> tuple:
    """A maximum, and a sum of exp(value - maximum)."""
    scale = tl.where(a == b, 1.0, tl.exp(-tl.abs(a - b)))
    return max(a, b), tl.where(a > b, a2 + b2 * scale, a2 * scale + b2)


@_scans(exp)
@triton.jit
def exp_in_runs(
    began: tl.tensor, a: tl.tensor, a2: tl.tensor, begins: tl.tensor, b: tl.tensor, b2: tl.tensor
) -> tuple:
    first, second = exp(a, a2, b, b2)
    return began | begins, tl.where(begins, b, first), tl.where(begins, b2, second)


@triton.jit
def _leader(a: tl.tensor, a2: tl.tensor, b: tl.tensor, b2: tl.tensor, is_better: tl.tensor) -> tuple:
    """A value and its position. Of equal ones the first leads, and a NaN leads any number."""
    keeps = tl.where((a == b) | ((a != a) & (b != b)), a2 < b2, is_better | (a != a))
    return tl.where(keeps, a, b), tl.where(keeps, a2, b2)


@triton.jit
def argmin(a: tl.tensor, a2: tl.tensor, b: tl.tensor, b2: tl.tensor) -> tuple:
    return _leader(a, a2, b, b2, a < b)


@_scans(argmin)
@triton.jit
def argmin_in_runs(
    began: tl.tensor, a: tl.tensor, a2: tl.tensor, begins: tl.tensor, b: tl.tensor, b2: tl.tensor
) -> tuple:
    first, second = argmin(a, a2, b, b2)
    return began | begins, tl.where(begins, b, first), tl.where(begins, b2, second)


@triton.jit
def argmax(a: tl.tensor, a2: tl.tensor, b: tl.tensor, b2: tl.tensor) -> tuple:
    return _leader(a, a2, b, b2, a > b)


@_scans(argmax)
@triton.jit
def argmax_in_runs(
    began: tl.tensor, a: tl.tensor, a2: tl.tensor, begins: tl.tensor, b: tl.tensor, b2: tl.tensor
) -> tuple:
    first, second = argmax(a, a2, b, b2)
    return began | begins, tl.where(begins, b, first), tl.where(begins, b2, second)
