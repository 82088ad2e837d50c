"""Positions in an array as sums of loop labels, and how they pass through reshapes and concatenations.

Where one cannot pass as it is, a label must be refined: split into two digits, or cut into ranges. The caller
then starts again with that refinement.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxops._core.arrays import ceil_div
from jaxops._ir.labels import Label, Term, row_major_strides


class Position(NamedTuple):
    """`offset`, plus each label times its stride. The longest stride comes first."""

    offset: int = 0
    strides: tuple[tuple[Label, int], ...] = ()

    def plus(self, other: "Position") -> "Position":
        strides = sorted((*self.strides, *other.strides), key=lambda pair: -pair[1])
        return Position(self.offset + other.offset, tuple(strides))

    def times(self, factor: int) -> "Position":
        return Position(self.offset * factor, tuple((x, stride * factor) for x, stride in self.strides))

    def span(self, sizes: Mapping[Label, int]) -> int:
        return 1 + sum((sizes[label] - 1) * stride for label, stride in self.strides)


Subscript = tuple[Position, ...]  # one for each axis


def labels_of(index: Subscript) -> Term:
    return tuple(label for position in index for label, _ in position.strides)


class Digits(NamedTuple):
    low: int  # the size of the second


class Range(NamedTuple):
    start: int
    stop: int


class Refine(Exception):
    """`options` are one `Digits`, or `Range`s that cover the label."""

    def __init__(self, label: Label, options: Sequence[Digits | Range]) -> None:
        self.label, self.options = label, options


def refined(label: Label, choice: Digits | Range) -> Term:
    """The labels that take its place."""
    return (f"{label}/", f"{label}%") if isinstance(choice, Digits) else (f"{label}'",)


class Domain:
    """The loops of one einsum."""

    def __init__(self, choices: Mapping[Label, Digits | Range]) -> None:
        self.choices, self.sizes = choices, dict[Label, int]()
        self.unused = set(choices)

    def loop(self, label: Label, size: int) -> Position:
        """The position that runs through an axis of this size."""
        self.unused.discard(label)
        match choice := self.choices.get(label):
            case Digits(low):
                first, second = refined(label, choice)
                return self.loop(first, size // low).times(low).plus(self.loop(second, low))
            case Range(start, stop):
                return self.loop(refined(label, choice)[0], stop - start).plus(Position(start))
        self.sizes[label] = size
        return Position(0, ((label, 1),) * (size > 1))

    def labels(self, term: Term) -> Term:
        """Those that stand for some labels now."""
        parts = (self.labels(refined(x, self.choices[x])) if x in self.choices else (x,) for x in term)
        return tuple(itertools.chain(*parts))

    def _divided(self, flat: Position, size: int) -> tuple[Position, Position] | None:
        """The quotient and the remainder."""
        high = tuple((label, stride // size) for label, stride in flat.strides if stride % size == 0)
        low = Position(flat.offset % size, tuple(pair for pair in flat.strides if pair[1] % size))
        if low.offset + low.span(self.sizes) <= size:
            return Position(flat.offset // size, high), low
        label, stride = low.strides[0]
        digit, count = size // stride, self.sizes[label]
        if size % stride == 0 and count > digit and count % digit == 0:
            raise Refine(label, [Digits(digit)])
        return None

    def reshaped(self, index: Subscript, shape: Sequence[int], old: Sequence[int]) -> Subscript | None:
        """The index into an array of the shape `old`, before it was given `shape`."""
        flat, found = Position(), list[Position]()
        for position, stride in zip(index, row_major_strides(shape)):
            flat = flat.plus(position.times(stride))
        for size in reversed(old):
            if (parts := self._divided(flat, size)) is None:
                return None
            flat, found = parts[0], [parts[1], *found]
        return tuple(found)

    def within(self, position: Position, lengths: Sequence[int]) -> tuple[int, Position] | None:
        """Which of some concatenated parts a position lies in, and where in that."""
        starts, stop = [0, *itertools.accumulate(lengths)], position.offset + position.span(self.sizes)
        if not (crossed := [start - position.offset for start in starts if position.offset < start < stop]):
            part = max(at for at, start in enumerate(starts) if start <= position.offset)
            return part, position.plus(Position(-starts[part]))
        (label, stride), inner = position.strides[0], Position(0, position.strides[1:]).span(self.sizes)
        cuts = [ceil_div(edge, stride) for edge in crossed]
        if any((cut - 1) * stride + inner > edge for cut, edge in zip(cuts, crossed)):
            return None
        edges = sorted({0, *cuts, self.sizes[label]})
        raise Refine(label, list(itertools.starmap(Range, itertools.pairwise(edges))))
