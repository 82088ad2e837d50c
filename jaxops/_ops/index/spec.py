"""The one description that every spelling of indexing becomes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops._core.arrays import ArrayType
from jaxops._core.labels import Label, Term, distinct, label_sizes, row_major_strides, show, with_label
from jaxops._core.reductions import ADD, EXP, MAX, MIN, UPDATE, Reduction

# The label of the leading axis on which the reduction EXP leaves a maximum and a sum.
PAIR = "pair"


class Slice(NamedTuple):
    """Positions start, start + step, ... of an axis, which take `label` in what is read."""

    label: Label
    start: int
    step: int
    size: int

    @property
    def key(self) -> slice:
        stop = self.start + self.step * self.size
        return slice(self.start, stop if stop >= 0 else None, self.step)


@dataclasses.dataclass(frozen=True)
class Addressing:
    """A map from the positions of an array labelled `read` to positions of x.

    Each axis of x has a pick: the number of the index array that addresses it, a `Slice`, or None where
    it is taken whole under its own label. An index outside its axis is padding and addresses nothing.
    """

    x: Term
    picks: tuple[int | Slice | None, ...]
    indices: tuple[Term, ...]
    read: Term
    in_bounds: bool = (
        False  # if one is not after all, a gather reads the nearest place and a scatter drops it
    )
    is_sorted: bool = False  # within each batch, so that equal indices are neighbours
    is_unique: bool = False

    @property
    def has_order(self) -> bool:
        return False

    @property
    def picking(self) -> int:
        """How many index arrays address an axis. Any after them only span entries."""
        return sum(isinstance(pick, int) for pick in self.picks)

    def unordered(self) -> "Addressing":
        return Addressing(**vars(self))

    @property
    def walked(self) -> tuple[Label | None, ...]:
        """The label of `read` that steps along each axis of x, or None where an index array does."""
        return tuple(
            label if pick is None else pick.label if isinstance(pick, Slice) else None
            for label, pick in zip(self.x, self.picks)
        )

    @property
    def entries(self) -> Term:
        """The labels along which indices vary. An entry is one position of them."""
        indexed = distinct(*self.indices)
        return tuple(label for label in self.read if label in indexed)

    @property
    def batch(self) -> Term:
        """The entry labels that also step along x."""
        return tuple(label for label in self.entries if label in self.walked)

    @property
    def meeting(self) -> Term:
        """The entry labels along which entries may address one place."""
        return tuple(label for label in self.entries if label not in self.batch)

    @property
    def window(self) -> Term:
        """The labels of what each entry reads or writes, in the order of x."""
        return tuple(label for label in self.walked if label is not None and label not in self.entries)

    @property
    def picked(self) -> frozenset[Label]:
        sliced = (pick.label for pick in self.picks if isinstance(pick, Slice))
        return frozenset(label for label, pick in zip(self.x, self.picks) if pick is not None).union(sliced)

    def sizes(self, x: Any, indices: Sequence[Any]) -> dict[Label, Any]:
        sliced = {pick.label: pick.size for pick in self.picks if isinstance(pick, Slice)}
        return label_sizes((self.x, *self.indices), (x, *indices)) | sliced

    def in_memory(self, shape: Sequence[int]) -> tuple[int, list[int]]:
        """In a row-major x, the offset at which the slices start, and the step along each axis."""
        parts = [pick if isinstance(pick, Slice) else Slice("", 0, 1, 0) for pick in self.picks]
        axes = list(zip(row_major_strides(shape), parts))
        return sum(stride * part.start for stride, part in axes), [
            stride * part.step for stride, part in axes
        ]

    def without(self, labels: Sequence[Label]) -> "Addressing":
        """The same map with some window labels, and their axes of x, left out."""
        axes = [axis for axis, label in enumerate(self.walked) if label not in labels]
        return dataclasses.replace(
            self,
            x=tuple(self.x[axis] for axis in axes),
            picks=tuple(self.picks[axis] for axis in axes),
            read=tuple(label for label in self.read if label not in labels),
        )

    def mapped(self, label: Label, x_axis: int | None, index_axes: Sequence[int | None]) -> "Addressing":
        """The map under vmap, with `label` leading what is read."""
        picks = self.picks if x_axis is None else (*self.picks[:x_axis], None, *self.picks[x_axis:])
        indices = tuple(with_label(term, axis, label) for term, axis in zip(self.indices, index_axes))
        # Promises about each member of a batch say nothing of all members together.
        promises = [flag and x_axis is not None for flag in (self.is_sorted, self.is_unique)]
        x = with_label(self.x, x_axis, label)
        kind = type(self) if all(axis is None for axis in index_axes) else Addressing
        return kind(x, picks, indices, (label, *self.read), self.in_bounds, *promises)

    def __str__(self) -> str:
        def position(label: Label, pick: int | Slice | None) -> str:
            if isinstance(pick, Slice):
                return f"{pick.start}{pick.step:+}*{show([pick.label])}"
            return show([label]) if pick is None else f"index{pick}({show(self.indices[pick])})"

        promises = (", sorted" if self.is_sorted else "") + (", unique" if self.is_unique else "")
        promises += ", prepared" * self.has_order
        return f"x({', '.join(map(position, self.x, self.picks))}){promises}"


class OrderedAddressing(Addressing):
    """One index array addresses x. A second holds the entry at each rank of its stable sort."""

    @property
    def has_order(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True)
class Gather:
    """Read x. The operands are x and the indices. Padding reads `fill`: the bytes of a scalar, or zero."""

    addressing: Addressing
    fill: bytes | None = None

    @property
    def inputs(self) -> tuple[Term, ...]:
        return (self.addressing.x, *self.addressing.indices)

    @property
    def output(self) -> Term:
        return self.addressing.read

    @property
    def unsplittable(self) -> frozenset[Label]:
        return self.addressing.picked

    @property
    def own_sizes(self) -> dict[Label, int]:
        return {}

    def result(self, operands: Sequence[Any]) -> ArrayType:
        sizes = self.addressing.sizes(operands[0], operands[1:])
        return ArrayType(tuple(sizes[label] for label in self.output), operands[0].dtype)

    def fill_value(self, dtype: np.dtype) -> np.number:
        return np.frombuffer(self.fill or bytes(dtype.itemsize), dtype)[0]

    def __str__(self) -> str:
        return f"{show(self.output) or 'scalar'} = {self.addressing}"


@dataclasses.dataclass(frozen=True)
class Scatter:
    """Combine updates into x. The operands are x, the updates and the indices.

    The updates broadcast along the labels of `addressing.read` that they lack. A `blank` x holds the
    reduction's identity throughout and takes no part. Reductions whose state is a pair are for a blank x
    alone: ARGMIN and ARGMAX give the entry's position in its batch, and EXP both parts, along the axis PAIR.
    """

    addressing: Addressing
    updates: Term
    reduction: Reduction
    include_self: bool = True
    blank: bool = False

    @property
    def inputs(self) -> tuple[Term, ...]:
        return (self.addressing.x, self.updates, *self.addressing.indices)

    @property
    def output(self) -> Term:
        return self.addressing.x

    @property
    def unsplittable(self) -> frozenset[Label]:
        combines = self.reduction in (ADD, MIN, MAX, EXP) and (self.include_self or self.blank)
        reduced = () if combines else set(self.addressing.read) - set(self.output)
        return self.addressing.picked.union(
            [PAIR], reduced, self.addressing.entries * self.addressing.has_order
        )

    @property
    def own_sizes(self) -> dict[Label, int]:
        """Those of the slices, which updates that broadcast along them do not show."""
        return {pick.label: pick.size for pick in self.addressing.picks if isinstance(pick, Slice)}

    @property
    def reads_x(self) -> bool:
        """Whether the old value counts where an update lands."""
        return self.include_self and not self.blank and self.reduction is not UPDATE

    def result(self, operands: Sequence[Any]) -> ArrayType:
        return ArrayType(operands[0].shape, operands[0].dtype)

    def __str__(self) -> str:
        own = "" if self.include_self else ", without the old value"
        return f"{self.reduction} {show(self.updates) or 'a scalar'} into {self.addressing}{own}"
