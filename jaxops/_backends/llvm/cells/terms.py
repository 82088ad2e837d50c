"""Write out the terms of a cell as straight-line code, with each load and each partial product made once."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from jaxops._backends.llvm.cells.recipe import Node, recipe
from jaxops._backends.llvm.cells.work import CellWork
from jaxops._backends.llvm.code import Code, Int, Value
from jaxops._backends.llvm.vectors import Arithmetic
from jaxops._core.arrays import ceil_power_of_two

Position = Mapping[int, int]  # along some inner axes
LONGEST_CHAIN = 8  # of additions that wait for each other


class Terms:
    """Those along the axes that are `free`, from the arrays' `addresses`."""

    def __init__(
        self, code: Code, work: CellWork, addresses: Sequence[Int], free: frozenset[int], vector: int
    ) -> None:
        self.code, self.work, self.addresses, self.free = code, work, addresses, free
        self.root, self.lane, _ = recipe(work, free, vector)
        self._arithmetic = Arithmetic(code, np.dtype(work.total))
        self._indices: dict[tuple[int, int], Int] = {}
        self._values: dict[tuple[int, ...], Value] = {}

    def _positions(self, axes: frozenset[int]) -> Iterator[Position]:
        counts = (range(self.work.inner[axis].size) for axis in sorted(axes))
        return (dict(zip(sorted(axes), at)) for at in itertools.product(*counts))

    def _offset(self, array: int, at: Position) -> int:
        return sum(count * self.work.inner[axis].strides[array] for axis, count in at.items())

    def _index(self, number: int, at: Position) -> Int:
        """It is read once, so that another thread cannot change it after its check."""
        array, size = len(self.work.tensors) + number, np.dtype(self.work.indices[number].dtype).itemsize
        if (key := (number, self._offset(array, at))) not in self._indices:
            self._indices[key] = self.code.load(self.addresses[array] + key[1] * size, ir.IntType(8 * size))
        return self._indices[key]

    def are_present(self, numbers: Sequence[int]) -> Value:
        """Whether these indices are all in range. Nothing that they address may be touched otherwise."""
        checks = [
            self._index(number, at).is_within(self.work.indices[number].classes)
            for number in numbers
            for at in self._positions(self.work.reach(len(self.work.tensors) + number) & self.free)
        ]
        return functools.reduce(self.code.builder.and_, checks) if checks else ir.IntType(1)(1)

    def _width(self, axes: frozenset[int]) -> int:
        return self.work.inner[self.lane].size if self.lane is not None and self.lane in axes else 1

    def _address(self, tensor: int, at: Position, dtype: np.dtype) -> Int:
        place = self.addresses[tensor] + self._offset(tensor, at) * dtype.itemsize
        for number, step in enumerate(self.work.tensors[tensor].steps):
            place += self._index(number, at) * (step * dtype.itemsize) if step else 0
        return place

    def _pieces(self, tensor: int, at: Position, dtype: np.dtype) -> list[Int]:
        lane, width = self.lane, self._width(self.work.reach(tensor))
        if lane is None or width == 1 or self.work.is_contiguous(tensor, lane):
            return [self._address(tensor, at, dtype)]
        return [self._address(tensor, {**at, lane: count}, dtype) for count in range(width)]

    def _spread(self, value: Value, width: int) -> Value:
        return value if value.type.count == width else self._arithmetic.repeated(value, width)

    def _sum(self, values: Sequence[Value]) -> Value:
        if len(values) > LONGEST_CHAIN:
            values = [self._sum(values[at::4]) for at in range(4)]
        return functools.reduce(functools.partial(self.code.builder.fadd, flags=["contract"]), values)

    def _across(self, value: Value) -> Value:
        arithmetic, width = self._arithmetic, value.type.count
        lanes = [min(lane, width) for lane in range(ceil_power_of_two(width))]
        return arithmetic.summed(arithmetic.take(value, arithmetic.filled(width, -0.0), lanes))

    def _made(self, node: Node, at: Position) -> Value:
        width = self._width(node.axes)
        if node.factor is not None:
            dtype = jnp.dtype(self.work.tensors[node.factor].dtype)
            return self._arithmetic.load(self._pieces(node.factor, at, dtype), dtype, width)
        if node.summed is None:
            pair = (self._spread(self._value(part, at), width) for part in node.parts)
            return self.code.builder.fmul(*pair, flags=["contract"])
        if node.summed == self.lane:
            return self._across(self._value(node.parts[0], at))
        counts = range(self.work.inner[node.summed].size)
        return self._sum([self._value(node.parts[0], {**at, node.summed: count}) for count in counts])

    def _value(self, node: Node, at: Position) -> Value:
        at = {axis: at[axis] for axis in sorted(node.axes) if axis != self.lane}
        if (key := (id(node), *at.values())) not in self._values:
            self._values[key] = self._made(node, at)
        return self._values[key]

    @property
    def _places(self) -> Iterator[Position]:
        return self._positions(self.work.reach(self.work.result) & self.free - {self.lane})

    def zeros(self) -> list[Value]:
        width = self._width(self.work.reach(self.work.result))
        return [self._arithmetic.filled(width, 0) for _ in self._places]

    def sums(self) -> Iterator[Value]:
        """One for each place. The next is emitted once this one is used, which frees a register."""
        width = self._width(self.work.reach(self.work.result))
        return (self._spread(self._value(self.root, at), width) for at in self._places)

    def put(self, sums: Iterator[Value]) -> None:
        work, builder = self.work, self.code.builder
        dtype = jnp.dtype(work.copy_dtype or work.tensors[-1].dtype)
        for at, total in zip(self._places, sums):
            pieces = self._pieces(work.result, at, dtype)
            if not work.copies:
                self._arithmetic.store(total, pieces, dtype)
                continue
            wide, width = Arithmetic(self.code, dtype), total.type.count // len(pieces)
            if dtype != self._arithmetic.dtype:
                total = builder.fpext(total, ir.VectorType(wide.real, total.type.count))
            for number, piece in enumerate(pieces):  # one after another, since two may be the same
                part = wide.take(total, None, range(number * width, (number + 1) * width))
                wide.store(builder.fadd(wide.load([piece], dtype, width), part), [piece], dtype)

    def prefetch(self, tensor: int, dtype: np.dtype) -> None:
        """The places that indices choose in a tensor. No index need be in range."""
        for at in self._positions(self.work.reach(tensor) & self.work.entries):
            self.code.prefetch(self._address(tensor, at, dtype))
