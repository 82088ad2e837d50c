"""Vectors with operators, so that a formula that emits instructions reads as mathematics."""

import dataclasses
from typing import Any

import numpy as np
from llvmlite import ir

from jaxops._backends.llvm.code import Code, Value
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

    @classmethod
    def filled(cls, code: Code, number: Any, dtype: np.dtype, width: int) -> "Numbers":
        if dtype.kind in "fc":
            parts: list[Any] = [float(dtype.type(number).real), float(number.imag)][: 1 + (dtype.kind == "c")]
        else:
            parts = [int(number)]
        return cls(code, ir.VectorType(_element(dtype), width * len(parts))(parts * width), dtype)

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
        return self._binary("fdiv", "", other)

    def __and__(self, other: Any) -> "Numbers":
        return self._binary("", "and_", other)

    def __or__(self, other: Any) -> "Numbers":
        return self._binary("", "or_", other)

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

    def select(self, chosen: Any, otherwise: Any) -> "Numbers":
        """Of these bools. At least one of the two is a vector."""
        model = chosen if isinstance(chosen, Numbers) else otherwise
        values = (model.like(x).value for x in (chosen, otherwise))
        return model._with(self.code.builder.select(self.value, *values))

    def plus(self, term: "Numbers") -> "Numbers":
        """An addition that may be rounded as one with the multiplication that makes `term`."""
        return self._binary("fadd", "add", term, "contract")

    def extreme(self, relation: str, new: "Numbers", has_nans: bool = True) -> "Numbers":
        """`new` where it is in that relation to this, or is NaN."""
        best = new.compared(relation, self).select(new, self)  # one instruction, which keeps an old NaN
        if self.dtype.kind != "f" or not has_nans:
            return best
        bits = best.view("int")
        nans = self.code.builder.sext(
            new.compared("!=", new).value, bits.value.type
        )  # all bits set make a NaN
        return (bits | bits._with(nans)).view("float")

    def any(self) -> Value:
        bits = self.code.builder.bitcast(self.value, ir.IntType(self.width))
        return self.code.builder.icmp_unsigned("!=", bits, bits.type(0))

    def fused(self, factor: Any, addend: Any) -> "Numbers":
        """self * factor + addend, rounded once where the CPU can."""
        arguments = (self.like(x).value for x in (self, factor, addend))
        return self._with(Arithmetic(self.code, self.dtype).multiply_add(*arguments))

    def view(self, kind: str) -> "Numbers":
        """The same bits as "int", "uint" or "float"."""
        dtype = np.dtype(f"{kind}{8 * self.dtype.itemsize}")
        return self._with(
            self.code.builder.bitcast(self.value, ir.VectorType(_element(dtype), self.width)), dtype
        )
