"""What a reduction holds for a vector of columns: one value, or a pair, as a list of vectors."""

import numpy as np
from llvmlite import ir

from jaxops._backends.llvm.code import Code, Int, Value
from jaxops._backends.llvm.maths.exponential import exp
from jaxops._backends.llvm.rows.lanes import Floats, Integers, lanes_of
from jaxops._backends.llvm.rows.work import RowWork


class Single:
    """A sum, a product, an extreme or the latest value."""

    def __init__(self, code: Code, work: RowWork, has_nans: bool) -> None:
        self.code, self.builder, self.work = code, code.builder, work
        self.lanes = [lanes_of(code, part, has_nans) for part in work.parts]

    def start(self, width: int) -> list[Value]:
        return [self.lanes[0].filled(self.work.empty, width)]

    def term(self, value: Value, number: Int) -> list[Value]:
        """The state of one value, from the row of this number."""
        return [self.lanes[0].widened(value)]

    def joined(self, old: list[Value], new: list[Value]) -> list[Value]:
        return [self.lanes[0].combined(self.work.reduction, old[0], new[0])]

    def put(self, state: list[Value], pieces: list[Int]) -> None:
        """Store a finished state in the result."""
        self.lanes[0].store(state[0], pieces, self.work.result.dtype)


class MaximumAndSum(Single):
    """A maximum m, and the sum of exp(value - m)."""

    def start(self, width: int) -> list[Value]:
        return [*super().start(width), self.lanes[1].filled(np.float32(0), width)]

    def term(self, value: Value, number: Int) -> list[Value]:
        return [value, self.lanes[1].filled(np.float32(1), value.type.count)]

    def joined(self, old: list[Value], new: list[Value]) -> list[Value]:
        (a, a_sum), (b, b_sum), (maxima, sums), select = old, new, self.lanes, self.builder.select
        assert isinstance(sums, Floats)
        stays = self.builder.fcmp_ordered(">", a, b)
        low, high = (maxima.numbers(select(stays, *pair)) for pair in ((b, a), (a, b)))
        scale = sums.widened(exp(low.compared("==", high).select(0, low - high)).value)
        total = sums.arithmetic.multiply_add(select(stays, b_sum, a_sum), scale, select(stays, a_sum, b_sum))
        return [maxima.combined("max", a, b), total]

    def put(self, state: list[Value], pieces: list[Int]) -> None:
        result = self.work.result
        for part, (lanes, value) in enumerate(zip(self.lanes, state)):
            lanes.store(value, [at + part * self.work.pair * result.itemsize for at in pieces], result.dtype)


class ExtremeAndPosition(Single):
    """The position is that of the first row that leads, or one past the last while there is none."""

    def start(self, width: int) -> list[Value]:
        return [*super().start(width), self.lanes[1].filled(np.int64(self.work.pair), width)]

    def term(self, value: Value, number: Int) -> list[Value]:
        kind = ir.VectorType(ir.IntType(8 * self.work.parts[1].itemsize), value.type.count)
        return [value, self.code.every_lane(number % self.work.pair, kind)]

    def joined(self, old: list[Value], new: list[Value]) -> list[Value]:
        builder, none = self.builder, self.start(old[0].type.count)[1]
        value, best = map(self.lanes[0].numbers, (new[0], old[0]))
        # The first NaN leads everything.
        leads = (
            ~value.compared(">=" if self.work.reduction == "argmin" else "<=", best)
            & best.compared("==", best)
        ).value
        replaces = builder.or_(builder.icmp_signed("==", old[1], none), leads)
        return [builder.select(replaces, *pair) for pair in zip(new, old)]

    def put(self, state: list[Value], pieces: list[Int]) -> None:
        positions = Integers(self.code, np.dtype(self.work.result.dtype))
        narrow = self.builder.trunc(
            state[1], ir.VectorType(ir.IntType(8 * positions.dtype.itemsize), state[1].type.count)
        )
        positions.store(narrow, pieces, self.work.result.dtype)


_PAIRS = {"exp": MaximumAndSum, "argmin": ExtremeAndPosition, "argmax": ExtremeAndPosition}


def state_of(code: Code, work: RowWork, has_nans: bool) -> Single:
    return _PAIRS.get(work.reduction, Single)(code, work, has_nans)
