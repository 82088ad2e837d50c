"""Vectors of real or complex numbers: arithmetic, shuffles, and moves to and from strided memory.

A complex number takes two neighbouring lanes, as in memory. Counts and positions here are in numbers.
"""

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from llvmlite import ir

from jaxops._backends.llvm.code import I16, I32, Code, Int, Value
from jaxops._backends.llvm.cpus import transposable

_STORED = {
    "bfloat16": I16,
    "float16": ir.HalfType(),
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
    "complex64": ir.FloatType(),
    "complex128": ir.DoubleType(),
}
# The addresses of the equal pieces that make up one vector.
Pieces = Sequence[Int]


def _parts(dtype: np.dtype) -> int:
    return 2 if dtype.kind == "c" else 1


def _short_step(pieces: Pieces, itemsize: int) -> int | None:
    """2 or 3, if the numbers lie so far apart. A shuffle is then quicker than a load for each."""
    distances = [piece.distance_from(pieces[0]) for piece in pieces]
    return next((x for x in (2, 3) if distances == [at * x * itemsize for at in range(len(pieces))]), None)


def _filled(kind: ir.Type, lanes: int, number: float) -> Value:
    return ir.VectorType(kind, lanes)([kind(number)] * lanes)


@functools.cache
def _shuffle_mask(lanes: tuple[int, ...]) -> Value:
    return ir.VectorType(I32, len(lanes))(list(lanes))


class Arithmetic:
    """Operations on vectors of `dtype`, which is at least 32 bits wide."""

    def __init__(self, code: Code, dtype: np.dtype) -> None:
        self.code, self.builder, self.dtype = code, code.builder, dtype
        self.real, self.parts = _STORED[dtype.name], _parts(dtype)

    def filled(self, width: int, number: float) -> Value:
        return _filled(self.real, width * self.parts, number)

    def _lanes(self, first: Value, second: Value | None, lanes: Iterable[int]) -> Value:
        chosen = tuple(lanes)
        if chosen == tuple(range(first.type.count)):
            return first
        return self.builder.shuffle_vector(
            first, first.type(ir.Undefined) if second is None else second, _shuffle_mask(chosen)
        )

    def take(self, first: Value, second: Value | None, positions: Iterable[int]) -> Value:
        return self._lanes(
            first, second, (at * self.parts + part for at in positions for part in range(self.parts))
        )

    def _joined(self, vectors: Sequence[Value]) -> Value:
        if len(vectors) == 1:
            return vectors[0]
        half = 1 << (len(vectors) - 1).bit_length() - 1
        low, high = self._joined(vectors[:half]), self._joined(vectors[half:])
        padded = self._lanes(high, None, (lane % high.type.count for lane in range(low.type.count)))
        return self._lanes(low, padded, range(low.type.count + high.type.count))

    def repeated(self, number: Value, width: int) -> Value:
        return self.take(number, None, [0] * width)

    def multiply_add(self, x: Value, y: Value, total: Value) -> Value:
        """Lane by lane."""
        return self.code.call_named(
            f"llvm.fmuladd.v{x.type.count}{self.real.intrinsic_name}", x.type, x, y, total
        )

    def components(self, vector: Value) -> list[Value]:
        """The real parts in every lane and then, if there are any, the imaginary parts."""
        lanes = range(vector.type.count)
        return [
            self._lanes(vector, None, (at - at % self.parts + part for at in lanes))
            for part in range(self.parts)
        ]

    def combined(self, products: Sequence[Value]) -> Value:
        """x y, from the products of x with the `components` of y: x Re y + i x Im y."""
        if self.parts == 1:
            return products[0]
        lanes = products[0].type.count
        swapped = self._lanes(products[1], None, (lane ^ 1 for lane in range(lanes)))
        signs = ir.VectorType(self.real, lanes)([-1.0, 1.0] * (lanes // 2))
        return self.multiply_add(swapped, signs, products[0])

    def multiply(self, x: Value, y: Value) -> Value:
        return self.combined([self.builder.fmul(x, component) for component in self.components(y)])

    def summed(self, vector: Value, join: Callable[[Value, Value], Value] | None = None) -> Value:
        """The sum, or another reduction, across a vector whose width is a power of two."""
        while (half := vector.type.count // self.parts // 2) > 0:
            halves = (self.take(vector, None, range(start, start + half)) for start in (0, half))
            vector = (join or self.builder.fadd)(*halves)
        return vector

    def lanes_from(self, first: Int, width: int) -> Value:
        """A mask of the positions that are at least `first`."""
        kind = ir.VectorType(I32, width * self.parts)
        positions = kind([lane // self.parts for lane in range(kind.count)])
        return self.builder.icmp_signed(">=", positions, self.code.every_lane(first, kind))

    def _widened(self, stored: Value, dtype: np.dtype) -> Value:
        lanes = stored.type.count
        if dtype.name == "bfloat16":
            bits = self.builder.shl(
                self.builder.zext(stored, ir.VectorType(I32, lanes)), _filled(I32, lanes, 16)
            )
            stored = self.builder.bitcast(bits, ir.VectorType(ir.FloatType(), lanes))
        if stored.type.element != self.real:
            stored = self.builder.fpext(stored, ir.VectorType(self.real, lanes))
        if _parts(dtype) < self.parts:
            spread = (lane for at in range(lanes) for lane in (at, lanes + at))
            stored = self._lanes(stored, _filled(self.real, lanes, 0), spread)
        return stored

    def _narrowed(self, vector: Value, dtype: np.dtype) -> Value:
        builder, lanes = self.builder, vector.type.count
        if dtype.itemsize // _parts(dtype) < 8 and self.real == ir.DoubleType():
            vector = builder.fptrunc(vector, ir.VectorType(ir.FloatType(), lanes))
        if dtype.name == "float16":
            return builder.fptrunc(vector, ir.VectorType(ir.HalfType(), lanes))
        if dtype.name != "bfloat16":
            return vector
        # Round to the nearest, and ties to even. The carry would turn some NaNs into other things.
        bits, sixteen = builder.bitcast(vector, ir.VectorType(I32, lanes)), _filled(I32, lanes, 16)
        odd = builder.and_(builder.lshr(bits, sixteen), _filled(I32, lanes, 1))
        rounded = builder.lshr(builder.add(builder.add(bits, odd), _filled(I32, lanes, 0x7FFF)), sixteen)
        is_nan = builder.fcmp_unordered("uno", vector, vector)
        return builder.trunc(
            builder.select(is_nan, _filled(I32, lanes, 0x7FC0), rounded), ir.VectorType(I16, lanes)
        )

    def _load(self, address: Int, dtype: np.dtype, count: int) -> Value:
        kind = ir.VectorType(_STORED[dtype.name], count * _parts(dtype))
        return self.builder.load(self.code.pointer(address, kind), align=1)

    def _every_few(self, first: Int, step: int, width: int) -> Value:
        """From whole vectors, of which the last moves back to end at the last number."""
        starts = [min(at * width, (width - 1) * (step - 1)) for at in range(step)]
        vectors = [self._load(first + start * self.dtype.itemsize, self.dtype, width) for start in starts]
        holders = ((at, at // width) for at in range(0, step * width, step))
        return self.take(self._joined(vectors), None, (own * width + at - starts[own] for at, own in holders))

    def load(self, pieces: Pieces, dtype: np.dtype, width: int) -> Value:
        """One vector, from memory that holds `dtype`."""
        if len(pieces) == width and all(piece.distance_from(pieces[0]) == 0 for piece in pieces):
            return self.repeated(self._widened(self._load(pieces[0], dtype, 1), dtype), width)
        if (
            len(pieces) == width >= 4
            and dtype == self.dtype
            and (step := _short_step(pieces, dtype.itemsize))
        ):
            return self._every_few(pieces[0], step, width)
        return self._widened(
            self._joined([self._load(at, dtype, width // len(pieces)) for at in pieces]), dtype
        )

    def store(self, vector: Value, pieces: Pieces, dtype: np.dtype) -> None:
        stored = self._narrowed(vector, dtype)
        lanes = stored.type.count // len(pieces)
        for number, address in enumerate(pieces):
            piece = self._lanes(stored, None, range(number * lanes, (number + 1) * lanes))
            self.builder.store(piece, self.code.pointer(address, piece.type), align=1)

    def broadcast_components(self, address: Int, dtype: np.dtype, width: int) -> list[Value]:
        """The `components` of one number in memory. A load can broadcast, which saves the shuffles."""
        if dtype != self.dtype:
            return self.components(self.load([address] * width, dtype, width))
        single, size = ir.VectorType(self.real, 1), dtype.itemsize // self.parts
        loaded = (
            self.builder.load(self.code.pointer(address + at * size, single), align=1)
            for at in range(self.parts)
        )
        return [self._lanes(number, None, [0] * width * self.parts) for number in loaded]

    def _transposed(self, vectors: Sequence[Value], piece: int) -> list[Value]:
        """Transpose each square of `len(vectors)` pieces a side. Two vectors are zipped at a time."""
        count, width = len(vectors), vectors[0].type.count // self.parts

        def zipped(first: Value, second: Value, unit: int, half: int) -> Value:
            span = count * piece
            starts = (
                source + square + half * span // 2 + offset
                for square in range(0, width, span)
                for offset in range(0, span // 2, unit)
                for source in (0, width)
            )
            return self.take(first, second, (start + at for start in starts for at in range(unit)))

        if count == 1:
            return list(vectors)
        pairs = [
            [zipped(vectors[at], vectors[at + 1], piece, half) for half in (0, 1)]
            for at in range(0, count, 2)
        ]
        if count == 2:
            return pairs[0]
        return [zipped(low, high, 2 * piece, half) for low, high in zip(*pairs) for half in (0, 1)]

    def _groups(
        self, places: Sequence[Pieces], dtype: np.dtype, width: int
    ) -> Iterable[tuple[slice, list[Pieces]]]:
        """Runs of vectors whose pieces lie side by side, and the longer pieces of their transposes."""
        count, start = len(places[0]), 0
        piece = width // count
        while start < len(places):
            neighbours = 1
            while start + neighbours < len(places) and all(
                there.distance_from(here) == neighbours * piece * dtype.itemsize
                for here, there in zip(places[start], places[start + neighbours])
            ):
                neighbours += 1
            size = transposable(count, piece * self.dtype.itemsize, neighbours)
            yield slice(start, start + size), [places[start][row::size] for row in range(size)]
            start += size

    def load_all(self, places: Sequence[Pieces], dtype: np.dtype, width: int) -> list[Value]:
        """As `load` for each, with longer loads and a transposition where that can replace short ones."""
        return [
            vector
            for _, rows in self._groups(places, dtype, width)
            for vector in self._transposed(
                [self.load(row, dtype, width) for row in rows], width // len(places[0])
            )
        ]

    def store_all(self, vectors: Sequence[Value], places: Sequence[Pieces], dtype: np.dtype) -> None:
        width = vectors[0].type.count // self.parts
        for group, rows in self._groups(places, dtype, width):
            for vector, row in zip(self._transposed(vectors[group], width // len(places[0])), rows):
                self.store(vector, row, dtype)
