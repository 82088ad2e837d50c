"""Load, store and reduce vectors of floats or of integers."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from jaxops._backends.llvm.code import I32, Code, Int, Value
from jaxops._backends.llvm.rows.numbers import BOOL, Numbers
from jaxops._backends.llvm.rows.operations import OPERATIONS, REDUCTIONS
from jaxops._backends.llvm.vectors import Arithmetic
from jaxops._ir.body import CAST, CONSTANT, Op


class _Lanes:
    def __init__(self, code: Code, dtype: np.dtype, has_nans: bool = True) -> None:
        self.code, self.builder, self.dtype, self.has_nans = code, code.builder, dtype, has_nans

    def numbers(self, vector: Value) -> Numbers:
        return Numbers(self.code, vector, self.dtype)

    def filled(self, number: Any, width: int) -> Value:
        return Numbers.filled(self.code, number, self.dtype, width).value

    def combined(self, reduction: str, old: Value, new: Value) -> Value:
        return REDUCTIONS[reduction](self.numbers(old), self.numbers(new), self.has_nans).value

    def widened(self, vector: Value) -> Value:
        return vector


class Floats(_Lanes):
    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.code, self.dtype)

    def load(self, pieces: list[Int], dtype: str, width: int) -> Value:
        return self.arithmetic.load(pieces, jnp.dtype(dtype), width)

    def store(self, vector: Value, pieces: list[Int], dtype: str) -> None:
        self.arithmetic.store(vector, pieces, jnp.dtype(dtype))

    def widened(self, vector: Value) -> Value:
        kind = ir.VectorType(self.arithmetic.real, vector.type.count)
        return vector if vector.type == kind else self.builder.fpext(vector, kind)


class Integers(_Lanes):
    """Every array has the one dtype. Moves of any other dtype use the unsigned integers of its size."""

    def load(self, pieces: list[Int], dtype: str, width: int) -> Value:
        kind = ir.VectorType(ir.IntType(8 * self.dtype.itemsize), width)
        if len(pieces) == 1:
            return self.builder.load(self.code.pointer(pieces[0], kind), align=1)
        vector = kind(ir.Undefined)
        for lane, address in enumerate(pieces):
            number = self.builder.load(self.code.pointer(address, kind.element), align=1)
            vector = self.builder.insert_element(vector, number, I32(lane))
        return vector

    def store(self, vector: Value, pieces: list[Int], dtype: str) -> None:
        for lane, address in enumerate(pieces):
            piece = vector if len(pieces) == 1 else self.builder.extract_element(vector, I32(lane))
            self.builder.store(piece, self.code.pointer(address, piece.type), align=1)


def lanes_of(code: Code, dtype: np.dtype, has_nans: bool = True) -> Floats | Integers:
    return (Integers if dtype.kind in "iu" else Floats)(code, dtype, has_nans)


def read(code: Code, pieces: list[Int], stored: str, dtype: np.dtype, width: int) -> Numbers:
    """A bool is stored as a byte."""
    held = np.dtype("uint8") if dtype == BOOL else dtype
    return Numbers(code, lanes_of(code, held).load(pieces, stored, width), held).converted(dtype)


def computed(code: Code, op: Op, arguments: Sequence[Numbers], width: int) -> Numbers:
    """Any operation of a body but an operand."""
    if op.name == CONSTANT:
        return Numbers.filled(code, op.number, np.dtype(op.dtype), width)
    spread = [x.repeated(width) for x in arguments]
    return spread[0].converted(op.dtype) if op.name == CAST else OPERATIONS[op.name](*spread)
