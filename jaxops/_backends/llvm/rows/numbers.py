"""Vectors with operators, so that a formula that emits instructions reads as mathematics."""

import dataclasses
from typing import Any

import numpy as np
from llvmlite import ir

from jaxops._backends.llvm.code import I32, Code, Value
from jaxops._backends.llvm.vectors import Arithmetic

BOOL = np.dtype(bool)


def _element(dtype: np.dtype) -> ir.Type:
    if dtype.kind in "fc":
        return ir.FloatType() if np.finfo(dtype).bits == 32 else ir.DoubleType()
    return ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)


@dataclasses.dataclass(frozen=True, eq=False)
class Numbers:
    """Bools, integers, or floats of 32 bits or more. A Python number beside them takes their dtype."""

    code: Code
    value: Value
    dtype: np.dtype
    number: Any = None  # what every lane holds, if that is a constant

    @classmethod
    def filled(cls, code: Code, number: Any, dtype: np.dtype, width: int) -> "Numbers":
        if dtype.kind in "fc":
            parts: list[Any] = [float(dtype.type(number).real), float(number.imag)][: 1 + (dtype.kind == "c")]
        else:
            parts = [int(number)]
        return cls(code, ir.VectorType(_element(dtype), width * len(parts))(parts * width), dtype, number)

    @property
    def width(self) -> int:
        return self.value.type.count // (1 + (self.dtype.kind == "c"))

    def like(self, other: Any) -> "Numbers":
        return other if isinstance(other, Numbers) else self.filled(self.code, other, self.dtype, self.width)

    def _with(self, value: Value, dtype: Any = None) -> "Numbers":
        return Numbers(self.code, value, self.dtype if dtype is None else np.dtype(dtype))

    def repeated(self, width: int) -> "Numbers":
        """A vector of one in every lane, or any other as it is."""
        if self.width == width:
            return self
        if self.number is not None:
            return self.filled(self.code, self.number, self.dtype, width)
        lanes = list(range(self.value.type.count)) * width
        mask = ir.VectorType(ir.IntType(32), len(lanes))(lanes)
        return self._with(self.code.builder.shuffle_vector(self.value, self.value, mask))

    def _binary(self, of_floats: str, of_integers: str, other: Any, *flags: str) -> "Numbers":
        if self.dtype.kind in "fc":
            return self._with(
                getattr(self.code.builder, of_floats)(self.value, self.like(other).value, flags=flags)
            )
        return self._with(getattr(self.code.builder, of_integers)(self.value, self.like(other).value))

    def __add__(self, other: Any) -> "Numbers":
        return self._binary("fadd", "add", other)

    def __sub__(self, other: Any) -> "Numbers":
        return self._binary("fsub", "sub", other)

    def __mul__(self, other: Any) -> "Numbers":
        """It may be rounded as one with the sum of the terms, but with no addition within a term."""
        if self.dtype.kind == "c":
            return self._with(Arithmetic(self.code, self.dtype).multiply(self.value, self.like(other).value))
        return self._binary("fmul", "mul", other, "contract")

    def __truediv__(self, other: Any) -> "Numbers":
        """Integers round towards zero, and trap as the CPU does."""
        return self._binary("fdiv", "sdiv" if self.dtype.kind == "i" else "udiv", other)

    def __neg__(self) -> "Numbers":
        return (
            self._with(self.code.builder.fneg(self.value)) if self.dtype.kind in "fc" else self.like(0) - self
        )

    def __abs__(self) -> "Numbers":
        return self._intrinsic("fabs") if self.dtype.kind == "f" else (self < 0).select(-self, self)

    def sqrt(self) -> "Numbers":
        return self._intrinsic("sqrt")

    def _intrinsic(self, name: str) -> "Numbers":
        kind = self.value.type
        full_name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
        return self._with(self.code.call_named(full_name, kind, self.value))

    def __and__(self, other: Any) -> "Numbers":
        return self._binary("", "and_", other)

    def __or__(self, other: Any) -> "Numbers":
        return self._binary("", "or_", other)

    def __xor__(self, other: Any) -> "Numbers":
        return self._binary("", "xor", other)

    def __invert__(self) -> "Numbers":
        return self._with(self.code.builder.not_(self.value))

    def __lshift__(self, bits: Any) -> "Numbers":
        return self._binary("", "shl", bits)

    def __rshift__(self, bits: Any) -> "Numbers":
        return self._binary("", "ashr" if self.dtype.kind == "i" else "lshr", bits)

    def compared(self, relation: str, other: Any) -> "Numbers":
        """As in IEEE 754, a NaN is unequal to everything, and in no other relation."""
        builder = self.code.builder
        floats = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        compare = {"f": floats, "i": builder.icmp_signed}.get(self.dtype.kind, builder.icmp_unsigned)
        return self._with(compare(relation, self.value, self.like(other).value), BOOL)

    def __lt__(self, other: Any) -> "Numbers":
        return self.compared("<", other)

    def __gt__(self, other: Any) -> "Numbers":
        return self.compared(">", other)

    def __le__(self, other: Any) -> "Numbers":
        return self.compared("<=", other)

    def __ge__(self, other: Any) -> "Numbers":
        return self.compared(">=", other)

    def at_most(self, limit: Any) -> "Numbers":
        """One instruction, which keeps a NaN."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Any) -> "Numbers":
        return (self < limit).select(limit, self)

    def select(self, chosen: Any, otherwise: Any) -> "Numbers":
        """Of these bools. At least one of the two is a vector."""
        model = chosen if isinstance(chosen, Numbers) else otherwise
        values = (model.like(x).value for x in (chosen, otherwise))
        holds = self.value
        if model.dtype.kind == "c":
            twice = ir.VectorType(I32, 2 * self.width)([lane // 2 for lane in range(2 * self.width)])
            holds = self.code.builder.shuffle_vector(holds, holds, twice)
        return model._with(self.code.builder.select(holds, *values))

    def nan_where(self, holds: "Numbers") -> "Numbers":
        """A float with all its bits set is a NaN. That takes one instruction, and a selection up to three."""
        bits = self.view("int")
        return (bits | bits._with(self.code.builder.sext(holds.value, bits.value.type))).view("float")

    def plus(self, term: "Numbers") -> "Numbers":
        """An addition that may be rounded as one with the multiplication that makes `term`."""
        return self._binary("fadd", "add", term, "contract")

    def extreme(self, relation: str, new: "Numbers", has_nans: bool = True) -> "Numbers":
        """`new` where it is in that relation to this, or is NaN."""
        best = new.compared(relation, self).select(new, self)  # one instruction, which keeps an old NaN
        return best.nan_where(new.compared("!=", new)) if self.dtype.kind == "f" and has_nans else best

    def any(self) -> Value:
        bits = self.code.builder.bitcast(self.value, ir.IntType(self.width))
        return self.code.builder.icmp_unsigned("!=", bits, bits.type(0))

    def fused(self, factor: Any, addend: Any) -> "Numbers":
        """self * factor + addend, rounded once where the CPU can."""
        if self.dtype.kind != "f":
            return (self * factor).plus(self.like(addend))
        arguments = (self.like(x).value for x in (self, factor, addend))
        return self._with(Arithmetic(self.code, self.dtype).multiply_add(*arguments))

    def view(self, kind: str) -> "Numbers":
        """The same bits as "int", "uint" or "float"."""
        dtype = np.dtype(f"{kind}{8 * self.dtype.itemsize}")
        return self._with(
            self.code.builder.bitcast(self.value, ir.VectorType(_element(dtype), self.width)), dtype
        )

    def converted(self, dtype: Any) -> "Numbers":
        """As in XLA, a float rounds towards zero and saturates as an integer, and NaN gives 0."""
        dtype, builder = np.dtype(dtype), self.code.builder
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.compared("!=", 0)
        if self.dtype == BOOL:
            return self.select(self.filled(self.code, 1, dtype, self.width), 0)
        is_signed, narrows = self.dtype.kind == "i", dtype.itemsize < self.dtype.itemsize
        if self.dtype.kind == dtype.kind == "f":
            convert = builder.fptrunc if narrows else builder.fpext
        elif dtype.kind == "f":
            convert = builder.sitofp if is_signed else builder.uitofp
        elif self.dtype.kind == "f":
            convert = builder.fptosi if dtype.kind == "i" else builder.fptoui
        else:
            convert = builder.trunc if narrows else builder.sext if is_signed else builder.zext
        kind = ir.VectorType(_element(dtype), self.width)
        if self.dtype.kind != "f" or dtype.kind == "f":
            return self._with(convert(self.value, kind), dtype)
        limits = np.iinfo(dtype)
        is_high = self >= float(limits.max + 1)
        inside = (self < float(limits.max + 1)).select(self.at_least(float(limits.min)), 0)
        return is_high.select(limits.max, self._with(convert(inside.value, kind), dtype))

    def replaced_by_libm(self, is_rare: "Numbers", function: str, *arguments: "Numbers") -> "Numbers":
        """In the lanes that are rare, the C library's float64 `function` of the arguments instead."""
        code, builder = self.code, self.code.builder
        with code.variables([self.value]) as result, code.when(is_rare.any(), likely=False):
            wide = [x.converted(np.float64) for x in arguments]
            exact = [wide[0].value]
            with code.loop(0, self.width, exact) as lane:
                numbers = (builder.extract_element(x.value, lane.value) for x in wide)
                found = code.call_named(function, ir.DoubleType(), *numbers)
                exact[0] = builder.insert_element(exact[0], found, lane.value)
            result[0] = is_rare.select(wide[0]._with(exact[0]).converted(self.dtype), self).value
        return self._with(result[0])
