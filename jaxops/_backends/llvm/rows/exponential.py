"""The exponential of a vector of numbers that are at most 0."""

import math

import numpy as np
from llvmlite import ir

from jaxops._backends.llvm.code import Value
from jaxops._backends.llvm.rows.lanes import Floats

# The terms of exp's series that reach the last bit, for an argument within log(2) / 2 of zero.
_TERMS = {"float32": 8, "float64": 14}
# The first has so few bits that its product with any exponent is exact.
_LOG_2 = (355 / 512, -2.1219444005469058e-4)


def exp_of_negative(lanes: Floats, x: Value) -> Value:
    """Within 1.5 units in the last place. What would be subnormal is 0."""
    builder, fused, dtype = lanes.builder, lanes.arithmetic.multiply_add, lanes.arithmetic.dtype
    width, info = x.type.count, np.finfo(dtype)
    bits = ir.VectorType(ir.IntType(info.bits), width)

    def number(value: float) -> Value:
        return lanes.filled(dtype.type(value), width)

    # Adding this rounds to a whole number, and leaves the biased exponent in the lowest bits.
    shift = 1.5 * 2.0**info.nmant + (info.maxexp - 1)
    shifted = fused(x, number(1 / math.log(2)), number(shift))
    exponent, rest = builder.fsub(shifted, number(shift)), x
    for part in _LOG_2:
        rest = fused(exponent, number(-part), rest)
    # Neighbouring terms are joined in pairs, so that the multiplications do not wait for each other.
    terms, square = (
        [number(1 / math.factorial(n)) for n in range(2, _TERMS[dtype.name])],
        builder.fmul(rest, rest),
    )
    step = rest
    while len(terms) > 1:
        pairs = [fused(high, step, low) for low, high in zip(terms[::2], terms[1::2])]
        terms, step = pairs + terms[2 * len(pairs) :], square if step is rest else builder.fmul(step, step)
    series = builder.fadd(fused(terms[0], square, rest), number(1))
    power = builder.bitcast(builder.shl(builder.bitcast(shifted, bits), bits([info.nmant] * width)), x.type)
    vanishes = builder.fcmp_ordered("<", x, number(math.log(info.smallest_normal)))
    return builder.select(vanishes, number(0), builder.fmul(series, power))


def exp_of_gap(lanes: Floats, low: Value, high: Value) -> Value:
    """exp(low - high). Equal infinities have no gap."""
    builder = lanes.builder
    zeros = lanes.arithmetic.filled(low.type.count, 0)
    return exp_of_negative(
        lanes, builder.select(builder.fcmp_ordered("==", low, high), zeros, builder.fsub(low, high))
    )
