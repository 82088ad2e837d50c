"""Strided axes: how a kernel walks through several arrays at once."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxops._ir.labels import Label, Term, row_major_strides

Strides = dict[Label, int]  # in elements; a label that an array lacks has none
# For each axis of one array, fastest first: the counts between two of its steps, its size and its stride.
Digits = tuple[tuple[int, int, int], ...]


class Axis(NamedTuple):
    size: int
    strides: Sequence[int]  # one for each array


def extent(axes: Iterable[Axis] | None) -> int:
    return math.prod(axis.size for axis in axes or ())


def strides_of(term: Term, sizes: Mapping[Label, int]) -> Strides:
    """Of a row-major array. A label that repeats walks its diagonal."""
    pairs = list(zip(term, row_major_strides([sizes[label] for label in term])))
    return {label: sum(stride for own, stride in pairs if own == label) for label in term}


def merged_axes(labels: Iterable[Any], sizes: Any, arrays: Sequence[Mapping[Any, int]]) -> dict[Term, Axis]:
    """Slowest first, by the labels that each covers. Neighbours that adjoin in every array become one."""
    axes: dict[Term, Axis] = {}
    for label in (label for label in labels if sizes[label] > 1):
        covered: Term = (label,)
        size, strides = sizes[label], tuple(array.get(label, 0) for array in arrays)
        if axes and next(reversed(axes.values())).strides == tuple(stride * size for stride in strides):
            before, outer = axes.popitem()
            covered, size = (*before, label), outer.size * size
        axes[covered] = Axis(size, strides)
    return axes


def axes_along(labels: Iterable[Any], sizes: Any, arrays: Sequence[Mapping[Any, int]]) -> list[Axis]:
    return list(merged_axes(labels, sizes, arrays).values())


def digits_along(labels: Iterable[Label], sizes: Mapping[Label, int], strides: Strides) -> Digits:
    """A flat count over some labels as a mixed-radix number, from which a kernel finds an offset."""
    axes = axes_along(labels, sizes, [strides])[::-1]
    return tuple((extent(axes[:at]), axis.size, axis.strides[0]) for at, axis in enumerate(axes))
