"""Move the addresses of several arrays together along strided axes."""

import contextlib
from collections.abc import Callable, Sequence

from jaxops._backends.llvm.code import Code, Int
from jaxops._ir.axes import Axis, extent

UNROLL = 4
# For each array, the addresses of one vector's pieces: one if it is contiguous, else one for each lane.
Addresses = list[list[Int]]


class Walk:
    def __init__(self, code: Code, itemsizes: Sequence[int], unroll: int = UNROLL) -> None:
        self.code, self.itemsizes, self.unroll = code, itemsizes, unroll

    def moved(self, addresses: Sequence[Int], axes: Sequence[Axis], count: Int | int) -> list[Int]:
        """The addresses at position `count` of `axes`."""
        addresses = list(addresses)
        for at, axis in reversed(list(enumerate(axes))):
            digit, count = (count % axis.size, count // axis.size) if at else (count, count)
            for array, stride in enumerate(axis.strides):
                addresses[array] += digit * (stride * self.itemsizes[array])
        return addresses

    def each(
        self,
        addresses: Sequence[Int],
        axes: Sequence[Axis],
        body: Callable[[Sequence[Int]], None],
        unrolled: bool = False,
    ) -> None:
        if unrolled:
            for count in range(extent(axes)):
                body(self.moved(addresses, axes, count))
            return
        with contextlib.ExitStack() as loops:
            for axis in axes:
                addresses = self.moved(addresses, [axis], loops.enter_context(self.code.loop(0, axis.size)))
            body(addresses)

    def along(
        self,
        addresses: Sequence[Int],
        axis: Axis,
        vector: int,
        body: Callable[[Addresses, int], None],
        unrolled: bool = False,
    ) -> None:
        """Whole vectors and then a shorter one, so that nothing past the axis is touched."""

        def visit(starts: Sequence[Int], first: int, width: int) -> None:
            places = [
                [start + (first + lane) * stride * size for lane in range(1 if stride == 1 else width)]
                for start, stride, size in zip(starts, axis.strides, self.itemsizes)
            ]
            body(places, width)

        span, done = self.unroll * vector, 0
        if axis.size >= 2 * span and not unrolled:
            with self.code.loop(0, axis.size // span) as step:
                inside = self.moved(addresses, [axis], step * span)
                for first in range(0, span, vector):
                    visit(inside, first, vector)
            done = axis.size // span * span
        for first in range(done, axis.size, vector):
            visit(addresses, first, min(vector, axis.size - first))
