"""Rows whose state is a pair: a maximum and a sum of exponentials, or an extreme and its position."""

import math

import numpy as np
from llvmlite import ir

from jaxops._backends.llvm.code import I32, Code, Int, Value
from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.rows.lanes import Floats, Integers
from jaxops._backends.llvm.rows.source import Places, Source
from jaxops._backends.llvm.rows.work import Work

# The terms of exp's series that reach the last bit, for an argument within log(2) / 2 of zero.
_TERMS = {"float32": 8, "float64": 14}
# The first has so few bits that its product with any exponent is exact.
_LOG_2 = (355 / 512, -2.1219444005469058e-4)


def exp_of_negative(lanes: Floats, x: Value, dtype: np.dtype) -> Value:
    """Within about a unit in the last place. What would be subnormal is 0."""
    builder, fused, width, info = lanes.builder, lanes.arithmetic.multiply_add, x.type.count, np.finfo(dtype)
    bits = ir.VectorType(ir.IntType(info.bits), width)

    def number(value: float) -> Value:
        return lanes.filled(dtype.type(value), width)

    # Adding this rounds to a whole number, and leaves the biased exponent in the lowest bits.
    shift = 1.5 * 2.0**info.nmant + (info.maxexp - 1)
    shifted = fused(x, number(1 / math.log(2)), number(shift))
    exponent, rest = builder.fsub(shifted, number(shift)), x
    for part in _LOG_2:
        rest = fused(exponent, number(-part), rest)
    series = number(0)
    for term in reversed(range(_TERMS[dtype.name])):
        series = fused(series, rest, number(1 / math.factorial(term)))
    power = builder.bitcast(builder.shl(builder.bitcast(shifted, bits), bits([info.nmant] * width)), x.type)
    vanishes = builder.fcmp_ordered("<", x, number(math.log(info.smallest_normal)))
    return builder.select(vanishes, number(0), builder.fmul(series, power))


class PairSource(Source):
    """The second parts lie after the first ones, and are as wide."""

    def __init__(self, code: Code, work: Work, processor: Processor) -> None:
        super().__init__(code, work, processor)
        self.is_exp, self.gap = work.reduction == "exp", work.row_bytes // 2
        self.seconds = (
            self.lanes if self.is_exp else Integers(code, np.dtype(f"int{8 * self.dtype.itemsize}"))
        )

    def _state(self, pieces: list[Int], width: int) -> list[Value]:
        seconds = self.seconds.load([piece + self.gap for piece in pieces], self.work.total, width)
        return [self.lanes.load(pieces, self.work.total, width), seconds]

    def _keep(self, pieces: list[Int], state: list[Value]) -> None:
        self.lanes.store(state[0], pieces, self.work.total)
        self.seconds.store(state[1], [piece + self.gap for piece in pieces], self.work.total)

    def _start(self, width: int) -> list[Value]:
        second = self.dtype.type(0) if self.is_exp else np.int64(self.work.pair)
        return [self.lanes.filled(self.identity, width), self.seconds.filled(second, width)]

    def _term(self, value: Value, number: Int) -> list[Value]:
        width, builder = value.type.count, self.code.builder
        if isinstance(self.seconds, Floats):
            return [value, self.seconds.filled(self.dtype.type(1), width)]
        position = builder.trunc((number % self.work.pair).value, self.seconds.kind)
        single = builder.bitcast(position, ir.VectorType(self.seconds.kind, 1))
        return [value, builder.shuffle_vector(single, single, ir.VectorType(I32, width)([0] * width))]

    def _joined(self, old: list[Value], new: list[Value]) -> list[Value]:
        builder, (a, a2), (b, b2) = self.code.builder, old, new
        if not self.is_exp:
            direction = "<" if self.work.reduction == "argmin" else ">"
            is_empty = builder.icmp_signed("==", a2, self._start(a.type.count)[1])
            replaces = builder.or_(is_empty, self.lanes.leads(direction, b, a))
            return [builder.select(replaces, *pair) for pair in zip(new, old)]
        assert isinstance(self.lanes, Floats)
        stays, fused = builder.fcmp_ordered(">", a, b), self.lanes.arithmetic.multiply_add
        gap = builder.select(stays, builder.fsub(b, a), builder.fsub(a, b))
        # Equal infinities have no difference.
        gap = builder.select(builder.fcmp_ordered("==", a, b), self._start(a.type.count)[1], gap)
        scale = exp_of_negative(self.lanes, gap, self.dtype)
        total = fused(builder.select(stays, b2, a2), scale, builder.select(stays, a2, b2))
        return [self.lanes.combined("max", a, b), total]

    def _put(self, state: list[Value], places: Places) -> None:
        result, pieces = self.work.result, places[-2]
        if self.is_exp:
            for part, value in enumerate(state):
                self.lanes.store(
                    value, [x + part * self.work.pair * result.itemsize for x in pieces], result.dtype
                )
            return
        positions = Integers(self.code, np.dtype(result.dtype))
        narrow = self.code.builder.trunc(state[1], ir.VectorType(positions.kind, state[1].type.count))
        positions.store(narrow, pieces, result.dtype)
