"""The places of one array that some indices address. Every spelling of indexing becomes one of these."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxops._ir.labels import Label, Term, distinct, label_sizes, show, with_label

# The label of the leading axis on which the reduction EXP leaves a maximum and a sum.
PAIR = "#pair"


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
    # If an index is not after all, a gather reads the nearest place and a scatter drops it.
    in_bounds: bool = False
    is_sorted: bool = False  # within each batch, so that equal indices are neighbours
    is_unique: bool = False
    spanned: Term = ()  # labels of `read` that count as entries, though no index may vary along them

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
        indexed = distinct(self.spanned, *self.indices)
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
        is_sorted, is_unique = (flag and x_axis is not None for flag in (self.is_sorted, self.is_unique))
        x = with_label(self.x, x_axis, label)
        return Addressing(x, picks, indices, (label, *self.read), self.in_bounds, is_sorted, is_unique)

    def __str__(self) -> str:
        def position(label: Label, pick: int | Slice | None) -> str:
            if isinstance(pick, Slice):
                return f"{pick.start}{pick.step:+}*{show([pick.label])}"
            return show([label]) if pick is None else f"index{pick}({show(self.indices[pick])})"

        promises = (", sorted" if self.is_sorted else "") + (", unique" if self.is_unique else "")
        return f"x({', '.join(map(position, self.x, self.picks))}){promises}"
