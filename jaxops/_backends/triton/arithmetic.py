"""The Triton functions for those operations and reductions that are too long for a row of their table."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def constant(BITS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """From its bits, since Triton would take -0 for 0."""
    unsigned: tl.constexpr = tl.core.get_int_dtype(DTYPE.primitive_bitwidth, False)
    return tl.full((1,), BITS, unsigned).to(DTYPE, bitcast=True)


@triton.jit
def cast(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """As in XLA, a float saturates as an integer, and NaN gives 0."""
    if x.dtype.is_floating() and DTYPE.is_int() and not DTYPE.is_bool():
        end: tl.constexpr = 1 << DTYPE.primitive_bitwidth - DTYPE.is_int_signed()
        lowest: tl.constexpr = -1.0 * end * DTYPE.is_int_signed()
        inside = tl.where(x < 1.0 * end, tl.maximum(x, lowest), 0.0).to(DTYPE)
        result = tl.where(x >= 1.0 * end, tl.full((1,), end - 1, DTYPE), inside)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def multiply_add(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    return libdevice.fma(x, y, z) if x.dtype.is_floating() else x * y + z


@triton.jit
def _divisor(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """1 wherever a division of integers is undefined."""
    undefined = y == 0
    if x.dtype.is_int_signed():
        undefined |= (x == -(1 << x.dtype.primitive_bitwidth - 1)) & (y == -1)
    return tl.where(undefined, 1, y)


@triton.jit
def div(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Integers round towards zero. As in XLA, a division by zero sets every bit."""
    return x / y if x.dtype.is_floating() else tl.where(y == 0, ~tl.zeros_like(y), x // _divisor(x, y))


@triton.jit
def rem(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return libdevice.fmod(x, y) if x.dtype.is_floating() else tl.where(y == 0, x, x % _divisor(x, y))


@triton.jit
def neg(x: tl.tensor) -> tl.tensor:
    """Triton 3.6's own is 0 - x, which is not -0 at 0."""
    return x * -1.0 if x.dtype.is_floating() else -x


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return tl.where((x > 0) | (x < 0), (x > 0).to(x.dtype) - (x < 0).to(x.dtype), x)


@triton.jit
def pow(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if y.dtype.is_floating():
        result = libdevice.pow(x, y)
    else:  # a large odd integer would become an even float
        size = libdevice.pow(tl.abs(x), y.to(x.dtype))
        result = tl.where((y & 1) != 0, libdevice.copysign(size, x), size)
    return result


@triton.jit
def maximum_and_sum(a: tl.tensor, a_sum: tl.tensor, b: tl.tensor, b_sum: tl.tensor) -> tuple:
    """A maximum, and a sum of exp(value - maximum)."""
    scale = tl.where(a == b, 1.0, tl.exp(-tl.abs(a - b)))
    total = tl.where(a > b, a_sum + b_sum * scale, a_sum * scale + b_sum)
    return tl.maximum(a, b, tl.PropagateNan.ALL), total


@triton.jit
def leader(a: tl.tensor, a_at: tl.tensor, b: tl.tensor, b_at: tl.tensor, a_is_better: tl.tensor) -> tuple:
    """A value and its position. Of equal ones the first leads, and a NaN leads any number."""
    keeps = tl.where((a == b) | ((a != a) & (b != b)), a_at < b_at, a_is_better | (a != a))
    return tl.where(keeps, a, b), tl.where(keeps, a_at, b_at)
