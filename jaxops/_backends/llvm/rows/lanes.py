"""Vectors of floats or of integers, and the instruction for each reduction."""

import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from jaxops._backends.llvm.code import Code, Int, Value
from jaxops._backends.llvm.vectors import Arithmetic

_DIRECTIONS = {"min": "<", "max": ">"}


class Floats:
    def __init__(self, code: Code, dtype: np.dtype, has_nans: bool = True) -> None:
        self.code, self.builder, self.arithmetic = code, code.builder, Arithmetic(code, dtype)
        self.has_nans = has_nans

    def filled(self, number: np.generic, width: int) -> Value:
        parts = [float(number.real), float(number.imag)][: self.arithmetic.parts]
        return ir.VectorType(self.arithmetic.real, width * len(parts))(parts * width)

    def load(self, pieces: list[Int], dtype: str, width: int) -> Value:
        return self.arithmetic.load(pieces, jnp.dtype(dtype), width)

    def store(self, vector: Value, pieces: list[Int], dtype: str) -> None:
        self.arithmetic.store(vector, pieces, jnp.dtype(dtype))

    def leads(self, direction: str, new: Value, old: Value) -> Value:
        """The first NaN leads everything."""
        is_open = self.builder.fcmp_ordered("ord", old, old)
        return self.builder.and_(self.builder.fcmp_unordered(direction, new, old), is_open)

    def combined(self, reduction: str, old: Value, new: Value) -> Value:
        builder = self.builder
        if reduction in _DIRECTIONS:
            # The first is one instruction, which keeps an old NaN. All bits set make a new one.
            best = builder.select(builder.fcmp_ordered(_DIRECTIONS[reduction], new, old), new, old)
            if not self.has_nans:
                return best
            bits = ir.VectorType(ir.IntType(8 * self.arithmetic.dtype.itemsize), new.type.count)
            nans = builder.sext(builder.fcmp_unordered("uno", new, new), bits)
            return builder.bitcast(builder.or_(builder.bitcast(best, bits), nans), new.type)
        if reduction == "mul" and self.arithmetic.parts == 2:
            return self.arithmetic.multiply(old, new)
        if reduction == "update":
            return new
        return {"add": builder.fadd, "mul": builder.fmul}[reduction](old, new, flags=["contract"])

    def widened(self, vector: Value) -> Value:
        kind = ir.VectorType(self.arithmetic.real, vector.type.count)
        return vector if vector.type == kind else self.builder.fpext(vector, kind)


class Integers:
    """Every array has the one dtype. Moves of any other dtype use the unsigned integers of its size."""

    def __init__(self, code: Code, dtype: np.dtype) -> None:
        self.code, self.builder, self.kind = code, code.builder, ir.IntType(8 * dtype.itemsize)
        self.leads = code.builder.icmp_signed if dtype.kind == "i" else code.builder.icmp_unsigned

    def filled(self, number: np.generic, width: int) -> Value:
        return ir.VectorType(self.kind, width)([int(number)] * width)

    def load(self, pieces: list[Int], dtype: str, width: int) -> Value:
        kind = ir.VectorType(self.kind, width)
        if len(pieces) == 1:
            return self.builder.load(self.code.pointer(pieces[0], kind), align=1)
        vector = kind(ir.Undefined)
        for lane, address in enumerate(pieces):
            number = self.builder.load(self.code.pointer(address, self.kind), align=1)
            vector = self.builder.insert_element(vector, number, ir.IntType(32)(lane))
        return vector

    def store(self, vector: Value, pieces: list[Int], dtype: str) -> None:
        for lane, address in enumerate(pieces):
            piece = vector if len(pieces) == 1 else self.builder.extract_element(vector, ir.IntType(32)(lane))
            self.builder.store(piece, self.code.pointer(address, piece.type), align=1)

    def combined(self, reduction: str, old: Value, new: Value) -> Value:
        if reduction in _DIRECTIONS:
            return self.builder.select(self.leads(_DIRECTIONS[reduction], new, old), new, old)
        return {"add": self.builder.add, "mul": self.builder.mul, "update": lambda _, new: new}[reduction](
            old, new
        )

    def widened(self, vector: Value) -> Value:
        return vector


def lanes_of(code: Code, dtype: np.dtype, has_nans: bool = True) -> Floats | Integers:
    return Integers(code, dtype) if dtype.kind in "iu" else Floats(code, dtype, has_nans)
