"""Triton's table of the operations of a body. A name that Python reserves has `_` after it.

The functions are libdevice's, as XLA's are. `tl.exp`, for one, loses a bit for each doubling of its argument.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def constant(BITS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """From its bits, since Triton would take -0 for 0."""
    unsigned: tl.constexpr = tl.core.get_int_dtype(DTYPE.primitive_bitwidth, False)
    return tl.full((1,), BITS, unsigned).to(DTYPE, bitcast=True)


@triton.jit
def convert_element_type(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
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
def add(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x + y


@triton.jit
def sub(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x - y


@triton.jit
def mul(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x * y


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
def abs(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return tl.where((x > 0) | (x < 0), (x > 0).to(x.dtype) - (x < 0).to(x.dtype), x)


@triton.jit
def max(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, tl.PropagateNan.ALL)


@triton.jit
def min(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y, tl.PropagateNan.ALL)


@triton.jit
def clamp(low: tl.tensor, x: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)


@triton.jit
def floor(x: tl.tensor) -> tl.tensor:
    return tl.floor(x)


@triton.jit
def ceil(x: tl.tensor) -> tl.tensor:
    return tl.ceil(x)


@triton.jit
def round_to_even(x: tl.tensor) -> tl.tensor:
    return libdevice.rint(x)


@triton.jit
def round_away(x: tl.tensor) -> tl.tensor:
    return libdevice.round(x)


@triton.jit
def round_to_bfloat16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.bfloat16).to(tl.float32)


@triton.jit
def round_to_float16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float16).to(tl.float32)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return libdevice.sqrt(x)


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    return libdevice.rsqrt(x)


@triton.jit
def cbrt(x: tl.tensor) -> tl.tensor:
    return libdevice.cbrt(x)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return libdevice.exp(x)


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    return libdevice.exp2(x)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    return libdevice.expm1(x)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    return libdevice.log(x)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    return libdevice.log1p(x)


@triton.jit
def pow(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if y.dtype.is_floating():
        result = libdevice.pow(x, y)
    else:  # a large odd integer would become an even float
        size = libdevice.pow(tl.abs(x), y.to(x.dtype))
        result = tl.where((y & 1) != 0, libdevice.copysign(size, x), size)
    return result


@triton.jit
def logistic(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + libdevice.exp(-x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return libdevice.tanh(x)


@triton.jit
def erf(x: tl.tensor) -> tl.tensor:
    return libdevice.erf(x)


@triton.jit
def erfc(x: tl.tensor) -> tl.tensor:
    return libdevice.erfc(x)


@triton.jit
def sin(x: tl.tensor) -> tl.tensor:
    return libdevice.sin(x)


@triton.jit
def cos(x: tl.tensor) -> tl.tensor:
    return libdevice.cos(x)


@triton.jit
def tan(x: tl.tensor) -> tl.tensor:
    return libdevice.tan(x)


@triton.jit
def atan2(y: tl.tensor, x: tl.tensor) -> tl.tensor:
    return libdevice.atan2(y, x)


@triton.jit
def closest_exp(x: tl.tensor) -> tl.tensor:
    return exp(x)


@triton.jit
def float_as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True)


@triton.jit
def bits_as_float(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float64 if x.dtype == tl.int64 else tl.float32, bitcast=True)


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


@triton.jit
def eq(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x == y


@triton.jit
def ne(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x != y


@triton.jit
def lt(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x < y


@triton.jit
def le(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x <= y


@triton.jit
def gt(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x > y


@triton.jit
def ge(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x >= y


@triton.jit
def and_(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x & y


@triton.jit
def or_(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x | y


@triton.jit
def xor(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x ^ y


@triton.jit
def not_(x: tl.tensor) -> tl.tensor:
    return ~x


@triton.jit
def select_n(holds: tl.tensor, otherwise: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.where(holds, chosen, otherwise)
