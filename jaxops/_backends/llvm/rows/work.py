"""All that a row kernel is generated from. It is plain data, so that a compiled program can carry it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops._ir.axes import Axis, extent
from jaxops._ir.body import Body

FEWEST_LANES = 4  # a shorter vector does not repay a change of loops


class Array(NamedTuple):
    """An element lies at `start`, plus its strides along the axes, plus each index times its step."""

    dtype: str
    start: int = 0
    steps: Sequence[int] = ()
    # The rest is for an array of indices.
    classes: int = 0
    wraps: bool = False  # a negative one counts from the end
    masks_lanes: bool = False  # they vary along a vector, and no factor follows them

    @property
    def itemsize(self) -> int:
        return jnp.dtype(self.dtype).itemsize


class Schedule(NamedTuple):
    """How the work is done. It changes no result, but for rounding."""

    # If not 0, rows are not sorted: so many stretches of them are each reduced into a copy of the targets.
    copies: int = 0
    follows_pointers: bool = False  # rows are in order, and row pointers say where each target's start
    # If not 0, a copy's row is moved into a second sum after so many additions, so that neither drifts.
    longest_sum: int = 0
    sums_in_float64: bool = False
    copies_old: bool = False  # old values come in one more operand, and not in the result's own memory
    # If given, rows are tiles, which lie so far apart along each of `rows`.
    tile: Sequence[int] = ()
    packed: Sequence[int] = ()  # the factors that are copied once for the tiles along the last of `rows`
    # An int32 follows the factors, and is 0 if no score is NaN. Looking for one doubles a tile's time.
    has_nan_flag: bool = False
    across_rows: bool = False  # a vector's lanes are rows, which are too narrow to fill one


class RowWork(NamedTuple):
    """A nest in strides. Each row is the reduction of the body over `depth`. Axes are slowest first.

    A term at which some index is outside its classes is skipped. With no `targets` each row has a place
    of its own in the result. Otherwise a row goes to the target that its key numbers, with any others.
    An axis has a stride for each factor, each index and the result.
    """

    factors: Sequence[Array]
    indices: Sequence[Array]
    result: Array
    rows: Sequence[Axis]
    depth: Sequence[Axis]
    columns: Sequence[Axis]
    targets: Sequence[Axis] | None
    body: Body
    total: str  # the dtype of the reduction
    reduction: str
    identity: str  # the bytes of what a row starts as, in hex
    keeps_old: bool = False  # a target that no row reaches keeps an old value
    reads_old: bool = False  # which is also the first term of any other target
    # For "exp", the result's stride between maxima and sums. For "argmin" and "argmax", the rows of a batch.
    pair: int = 0
    key_wrap: int = 0  # what is added to a negative key
    clamps: bool = False  # an index outside its classes reads the nearest
    # A row has its columns at each position of these axes. A term chooses one: by each index's step, and by
    # one more stride in each axis of `depth`, both counted in the row's elements.
    block: Sequence[Axis] = ()
    block_steps: Sequence[int] = ()
    # If given, what each operand of the body is: a factor, and how many elements past its place.
    reads: Sequence[Sequence[int]] = ()
    places: Sequence[int] = ()  # if given, the position in `block` of each result of the body
    schedule: Schedule = Schedule()

    def scheduled(self, **changes: Any) -> "RowWork":
        return self._replace(schedule=self.schedule._replace(**changes))

    @property
    def is_product(self) -> bool:
        is_plain = self.reduction == "add" and not self.reads
        return is_plain and self.body == Body.product(len(self.factors), self.body.dtype)

    def read(self, operand: int) -> Sequence[int]:
        return self.reads[operand] if self.reads else (operand, 0)

    def scattered_along(self, axis: Axis) -> int:
        """How many factors a vector along an axis would read one number at a time."""
        return sum(stride not in (0, 1) for stride in axis.strides[: len(self.factors)])

    @property
    def terms_a_place(self) -> int:
        """About how many of one row's terms meet in one of its elements."""
        return extent(self.depth) if self.places else max(extent(self.depth) // extent(self.block), 1)

    @property
    def empty(self) -> np.generic:
        return np.frombuffer(bytes.fromhex(self.identity), self.total)[0]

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
    def in_place(self) -> bool:
        return self.keeps_old and not self.schedule.copies_old

    @property
    def parts(self) -> list[np.dtype]:
        """The dtypes of what is held for each column of a row in the making."""
        total = np.dtype(self.total)
        sums = np.promote_types(total, "float64") if self.schedule.sums_in_float64 else total
        if self.reduction == "exp":
            return [total, sums]
        return [total, np.dtype(f"int{8 * total.itemsize}")] if self.pair else [sums]

    @property
    def row_bytes(self) -> int:
        return self.row_size * sum(part.itemsize for part in self.parts)

    def __str__(self) -> str:
        if self.schedule.tile:
            sides = " x ".join(map(str, self.schedule.tile[-2:]))
            return f"tiles of {sides}, {len(self.schedule.packed)} operands packed"
        rows = (
            f"{extent(self.rows):,} rows of {self.row_size:,}"
            + ", a row to a lane" * self.schedule.across_rows
        )
        if self.targets is None:
            return f"{rows}, stored"
        if self.schedule.copies:
            return f"{rows}, reduced into {self.schedule.copies} x {extent(self.targets):,}"
        how = "taken by their pointers" if self.schedule.follows_pointers else "sorted"
        return f"{rows}, {how} and reduced into {extent(self.targets):,}"
