"""Read the terms of a row: follow its indices, and apply its formula to the factors."""

import functools
import itertools
import operator
from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from jaxops._backends.llvm.code import Code, Int, Value
from jaxops._backends.llvm.cpus import LINE_BYTES
from jaxops._backends.llvm.rows.exponential import exp_of_gap
from jaxops._backends.llvm.rows.lanes import Floats, Integers, lanes_of
from jaxops._backends.llvm.rows.scores import scored_term
from jaxops._backends.llvm.rows.walk import Places, Walk
from jaxops._backends.llvm.rows.work import Axis, Work, extent

# Past this much of a row, the CPU's own prefetcher has seen where the reads go.
PREFETCHED_BYTES = 512
# Only -0 changes no sum, so that the first addition can be left out.
_NEUTRAL = {"add": -0.0, "max": -np.inf, "min": np.inf}


def load_index(code: Code, address: Int, itemsize: int, wrap: int) -> Int:
    index = code.load(address, ir.IntType(8 * itemsize))
    return code.select(index.compared("<", 0), index + wrap, index) if wrap else index


class Terms:
    def __init__(self, code: Code, work: Work, walk: Walk, across: Sequence[Axis]) -> None:
        """`across` holds the axes that one term covers."""
        self.code, self.work, self.walk, self._across = code, work, walk, across
        self.lanes = lanes_of(code, np.dtype(work.total))
        scales = work.formula == "product" and isinstance(self.lanes, Floats) and extent(across) > 1
        self._uniform = [
            at for at in range(len(work.factors)) if scales and not any(x.strides[at] for x in across)
        ]

    def followed(self, addresses: Sequence[Int]) -> tuple[list[Int], list[Value]]:
        """The addresses with the indices' steps taken, and what must hold for them to be safe to read."""
        work, addresses, checks = self.work, list(addresses), []
        for at, (array, classes) in enumerate(zip(work.indices, work.classes)):
            if array.masks_lanes:
                continue
            index = load_index(self.code, addresses[len(work.factors) + at], array.itemsize, array.wrap)
            checks.append(index.is_within(classes))
            for number, factor in enumerate(work.factors):
                addresses[number] += index * (factor.steps[at] * factor.itemsize)
            addresses[-1] += index * (work.block_steps[at] if work.block else 0)
        return addresses, checks

    def scale(self, addresses: Sequence[Int]) -> Value | None:
        """The product of the factors that are the same in every lane of a term, as a vector of one."""
        factors = [self.lanes.load([addresses[at]], self.work.factors[at].dtype, 1) for at in self._uniform]
        return functools.reduce(functools.partial(self.lanes.combined, "mul"), factors) if factors else None

    def value(self, places: Places, width: int, scale: Value | None) -> Value:
        arrays = enumerate(self.work.factors)
        factors = [self.lanes.load(places[at], x.dtype, width) for at, x in arrays if at not in self._uniform]
        if self.work.formula == "softmax":
            return self._softmax(*factors)
        if self.work.formula != "product":
            return scored_term(self.lanes, self.work, factors, width)
        if scale is not None:
            assert isinstance(self.lanes, Floats)
            factors.append(self.lanes.arithmetic.repeated(scale, width))
        ones = self.lanes.filled(np.int32(1), width)
        product = functools.reduce(functools.partial(self.lanes.combined, "mul"), factors or [ones])
        for array, classes, pieces in zip(
            self.work.indices, self.work.classes, places[len(self.work.factors) :]
        ):
            if array.masks_lanes:
                indices = Integers(self.code, np.dtype(array.dtype)).load(pieces, array.dtype, width)
                is_live = self.code.builder.icmp_unsigned("<", indices, indices.type([classes] * width))
                product = self.code.builder.select(is_live, product, self.lanes.filled(np.int32(0), width))
        return product

    def _softmax(self, value: Value, highest: Value, total: Value) -> Value:
        assert isinstance(self.lanes, Floats)
        builder, filled, width = self.code.builder, self.lanes.arithmetic.filled, value.type.count
        weight = builder.fdiv(exp_of_gap(self.lanes, value, highest), total)
        is_void = builder.fcmp_ordered("==", highest, filled(width, -np.inf))
        return builder.select(is_void, filled(width, 0), weight)

    def dot(self, addresses: Sequence[Int], axis: Axis, vector: int, scale: Value | None) -> Value:
        """The reduction of the values along `axis`, as a vector of one."""
        assert isinstance(self.lanes, Floats)
        arithmetic, join = self.lanes.arithmetic, functools.partial(self.lanes.combined, self.work.reduction)
        nothing = _NEUTRAL[self.work.reduction]
        vector = min(vector, 1 << axis.size.bit_length() - 1)
        with self.code.variables([arithmetic.filled(vector, nothing)]) as total:

            def add_values(places: Places, width: int) -> None:
                value, padding = self.value(places, width, scale), arithmetic.filled(width, nothing)
                padded = arithmetic.take(value, padding, (min(at, width) for at in range(vector)))
                total[0] = join(total[0], padded)

            self.walk.along(addresses, axis, vector, add_values)
        return arithmetic.summed(total[0], join)

    def _run_bytes(self, array: int) -> int:
        """How much of an array one term reads in one piece."""
        spans = sorted((axis.strides[array], axis.size) for axis in self._across if axis.strides[array] > 0)
        reaches = list(itertools.accumulate((size for _, size in spans), operator.mul, initial=1))
        whole = len(list(itertools.takewhile(lambda pair: pair[0][0] == pair[1], zip(spans, reaches))))
        return reaches[whole] * self.walk.itemsizes[array]

    def prefetch(self, addresses: Sequence[Int], everything: bool) -> None:
        """What a term reads first: through indices, or in every factor."""
        addresses, _ = self.followed(addresses)
        for at, factor in enumerate(self.work.factors):
            if everything or any(factor.steps):
                for offset in range(0, min(self._run_bytes(at), PREFETCHED_BYTES), LINE_BYTES):
                    self.code.prefetch(addresses[at] + offset)
