"""All that a row kernel is generated from. It is plain data, so that a compiled program can carry it."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops._core.labels import Label, Term


class Axis(NamedTuple):
    size: int
    strides: Sequence[int]  # in elements, for each array: the factors, the indices, then the result


class Array(NamedTuple):
    """An element lies at `start`, plus its strides along the axes, plus each index times its step."""

    dtype: str
    start: int = 0
    steps: Sequence[int] = ()
    wrap: int = 0  # in an array of indices, what is added to a negative one
    masks_lanes: bool = False  # it holds indices that vary along a vector, and which no factor follows

    @property
    def itemsize(self) -> int:
        return jnp.dtype(self.dtype).itemsize


class Work(NamedTuple):
    """Each row is a reduction, over `depth`, of a formula of the factors. Axes are slowest first.

    A term at which some index is outside its classes is skipped. With no `targets` each row has a place
    of its own in the result. Otherwise a row goes to the target that its key numbers, with any others.
    """

    factors: Sequence[Array]
    indices: Sequence[Array]
    classes: Sequence[int]
    result: Array
    rows: Sequence[Axis]
    depth: Sequence[Axis]
    columns: Sequence[Axis]
    total: str  # the dtype of the arithmetic
    reduction: str
    identity: str  # the bytes of what a row starts as, in hex
    targets: Sequence[Axis] | None = None
    # A target that no row reaches keeps an old value: the result's own, or that of one more operand.
    in_place: bool = False
    reads_old: bool = False
    # For "exp", the result's stride between maxima and sums. For "argmin" and "argmax", the rows of a batch.
    pair: int = 0
    copies_old: bool = False
    formula: str = "product"
    # If not 0, rows are not sorted: so many stretches of them are each reduced into a copy of the targets.
    copies: int = 0
    key_wrap: int = 0
    sums_in_float64: bool = False
    # A row has its columns at each position of these axes. A term chooses one: by each index's step, and by
    # one more stride in each axis of `depth`, both counted in the row's elements.
    block: Sequence[Axis] = ()
    block_steps: Sequence[int] = ()
    # If not 0, a copy's row is moved into a second sum after so many additions, so that neither drifts.
    longest_sum: int = 0
    # For the formulas "score", "ties" and "exp": what joins a score's factors, and how many there are.
    combine: str = "mul"
    scores: int = 0
    # If given, rows are tiles, which lie so far apart along each of `rows`.
    tile: Sequence[int] = ()
    packed: Sequence[int] = ()  # the factors that are copied once for the tiles along the last of `rows`
    # An int32 follows the factors, and is 0 if no score is NaN. Looking for one doubles a tile's time.
    surveyed: bool = False
    has_nans: bool = True
    clamps: bool = False  # in a gather, an index outside its classes reads the nearest

    @property
    def arrays(self) -> list[Array]:
        return [*self.factors, *self.indices, self.result]

    @property
    def width(self) -> int:
        return extent(self.columns)

    @property
    def row_size(self) -> int:
        return extent(self.block) * self.width

    @property
    def keeps_old(self) -> bool:
        return self.in_place or self.copies_old

    @property
    def parts(self) -> list[np.dtype]:
        """The dtypes of what is held for each column of a row in the making."""
        total = np.dtype(self.total)
        sums = np.promote_types(total, "float64") if self.sums_in_float64 else total
        if self.reduction == "exp":
            return [total, sums]
        return [total, np.dtype(f"int{8 * total.itemsize}")] if self.pair else [sums]

    @property
    def row_bytes(self) -> int:
        return self.row_size * sum(part.itemsize for part in self.parts)

    def __str__(self) -> str:
        if self.tile:
            return f"tiles of {' x '.join(map(str, self.tile[-2:]))}, {len(self.packed)} operands packed"
        rows = f"{extent(self.rows):,} rows of {self.row_size:,}"
        if self.targets is None:
            return f"{rows}, stored"
        if self.copies:
            return f"{rows}, reduced into {self.copies} x {extent(self.targets):,}"
        return f"{rows}, sorted and reduced into {extent(self.targets):,}"

    def text(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def parse(cls, text: str) -> "Work":
        def each(kind: Any, items: Any) -> Any:
            return items and [kind(*item) for item in items]

        work = cls(*json.loads(text))
        return work._replace(
            result=Array(*work.result),
            **{name: each(Array, getattr(work, name)) for name in ("factors", "indices")},
            **{
                name: each(Axis, getattr(work, name))
                for name in ("rows", "depth", "columns", "targets", "block")
            },
        )


def extent(axes: Sequence[Axis] | None) -> int:
    return math.prod(axis.size for axis in axes or ())


def axes_along(
    labels: Term, sizes: Mapping[Label, int], strides: Sequence[Mapping[Label, int]]
) -> list[Axis]:
    """Neighbours that follow each other in every array become one."""
    axes: list[Axis] = []
    for label in (label for label in labels if sizes[label] > 1):
        axis = Axis(sizes[label], [array.get(label, 0) for array in strides])
        if axes and axes[-1].strides == [stride * axis.size for stride in axis.strides]:
            axis = axis._replace(size=axes.pop().size * axis.size)
        axes.append(axis)
    return axes
