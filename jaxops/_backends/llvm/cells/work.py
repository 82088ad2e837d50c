"""All that a cell kernel is generated from. It is plain data, so that a compiled program can carry it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxops._ir.axes import Axis, extent


class Tensor(NamedTuple):
    """An element lies at its strides along the axes, plus each index times its step."""

    dtype: str
    steps: Sequence[int]


class Lookup(NamedTuple):
    """An array of indices."""

    dtype: str
    classes: int


class CellWork(NamedTuple):
    """There is a cell at each position of `outer`, and it has a term at each position of `inner`.

    An axis has a stride for each factor, the result, and each index.
    """

    tensors: Sequence[Tensor]  # the factors and the result
    indices: Sequence[Lookup]
    outer: Sequence[Axis]
    inner: Sequence[Axis]
    total: str  # the dtype of the arithmetic
    size: int  # of the result
    # If not 0, cells share places: so many stretches of them are each added into a copy of the result.
    copies: int = 0
    copy_dtype: str = ""
    # A task takes turns among so many parts of its stretch, since additions at one place wait for each other.
    ways: int = 1

    @property
    def result(self) -> int:
        return len(self.tensors) - 1

    def reach(self, array: int) -> frozenset[int]:
        """The inner axes along which a place in an array moves."""
        steps = self.tensors[array].steps if array < len(self.tensors) else ()
        movers = [array, *(len(self.tensors) + at for at, step in enumerate(steps) if step)]
        return frozenset(at for at, axis in enumerate(self.inner) if any(axis.strides[x] for x in movers))

    @property
    def entries(self) -> frozenset[int]:
        """The inner axes along which indices vary."""
        return frozenset().union(*(self.reach(len(self.tensors) + at) for at in range(len(self.indices))))

    def span(self, tensor: int) -> int:
        """The elements among which indices choose."""
        return max((step * x.classes for step, x in zip(self.tensors[tensor].steps, self.indices)), default=0)

    def is_contiguous(self, tensor: int, axis: int) -> bool:
        indices = (len(self.tensors) + at for at, step in enumerate(self.tensors[tensor].steps) if step)
        return self.inner[axis].strides[tensor] == 1 and not any(axis in self.reach(x) for x in indices)

    def volume(self, axes: frozenset[int]) -> int:
        return math.prod(self.inner[axis].size for axis in axes)

    def __str__(self) -> str:
        cells = f"{extent(self.outer):,} cells of {extent(self.inner):,} terms"
        return f"{cells}, added into {self.copies} x {self.size:,}" if self.copies else f"{cells}, stored"
