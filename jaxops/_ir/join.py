"""A join: a nest in which several indices give the same label. It has a term only where they all agree.

Indices that vary along the same labels are the coordinates of one list of entries. A term takes an entry from
each list, so the work follows the entries that meet, and not the product of the lists' lengths.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops._ir.labels import Label, Term, distinct, show, volume
from jaxops._ir.nest import Index
from jaxops._ir.types import ArrayType

MOST_PLACES = 2**31 - 1
# The last list is the pattern of a sparse result, if there is one. Its rows are long just where the others
# meet most, which no estimate from sizes can see. So it is met earlier only for this much of a gain.
EARLY_PATTERN = 8


class EntryList(NamedTuple):
    """Its entries are the positions along `term`. `indices` are the positions of its own among the nest's."""

    term: Term
    given: Term
    indices: tuple[int, ...]

    @property
    def labels(self) -> Term:
        """Those along which an entry has a position."""
        return distinct(self.given, self.term)


class Meeting(NamedTuple):
    """An order of the lists. `tuples` estimates how many there are after each, for uniform coordinates."""

    lists: tuple[EntryList, ...]
    tuples: tuple[float, ...]
    cost: float

    def shared(self, level: int) -> Term:
        """The labels on which a list meets those before it."""
        earlier = distinct(*(each.labels for each in self.lists[:level]))
        return tuple(label for label in self.lists[level].labels if label in earlier)


def joined_labels(indices: Sequence[Index]) -> Term:
    labels = [index.label for index in indices]
    return distinct(label for label in labels if labels.count(label) > 1)


def is_join(indices: Sequence[Index]) -> bool:
    return len({index.label for index in indices}) < len(indices)


def lists_of(indices: Sequence[Index]) -> list[EntryList]:
    """An index that lacks some labels of another's, as when vmap maps only one, is in that one's list."""
    terms = {frozenset(index.term): index.term for index in indices}
    widest = [labels for labels in terms if not any(labels < other for other in terms)]
    members: dict[Term, list[int]] = {}
    for at, index in enumerate(indices):
        members.setdefault(terms[next(x for x in widest if x.issuperset(index.term))], []).append(at)
    return [
        EntryList(term, distinct(indices[at].label for at in own), tuple(own))
        for term, own in members.items()
    ]


def meetings(indices: Sequence[Index], sizes: Mapping[Label, int]) -> Iterator[Meeting]:
    """Some orders that start from each list, and go on to whichever adds the fewest tuples."""
    lists, joined = lists_of(indices), set(joined_labels(indices))
    pattern = [each for each in lists if joined.intersection(each.given)][-1:] * (len(lists) > 2)
    entries = sum(volume(each.term, sizes) for each in lists)

    def matches(new: EntryList, met: Sequence[EntryList]) -> float:
        shared = set(new.labels).intersection(distinct(*(each.labels for each in met)))
        return volume(new.term, sizes) / max(volume(shared, sizes), 1)

    def meeting(first: EntryList, last: list[EntryList]) -> Meeting:
        met, tuples = [first], [matches(first, [])]
        while waiting := [each for each in lists if each not in met]:
            following = min([x for x in waiting if x not in last] or waiting, key=lambda x: matches(x, met))
            tuples.append(tuples[-1] * matches(following, met))
            met.append(following)
        doubt = EARLY_PATTERN if pattern not in ([], met[-1:]) else 1
        return Meeting(tuple(met), tuple(tuples), doubt * (entries + sum(tuples)))

    return iter(dict.fromkeys(meeting(first, last) for first in lists for last in (pattern, [])))


def best_meeting(indices: Sequence[Index], sizes: Mapping[Label, int], leading: Term = ()) -> Meeting:
    """Among those whose first list has the `leading` labels."""
    fitting = (x for x in meetings(indices, sizes) if set(leading) <= set(x.lists[0].labels))
    return min(fitting, key=lambda meeting: meeting.cost)


@dataclasses.dataclass(frozen=True)
class Pattern:
    """The places along `axes` at which a join has a term: the first `nse`, sorted and distinct.

    The result is flat: `nse` coordinates for each axis, padded with its size, and then the count of all the
    places. A negative count says that there are at least so many, which are more than `nse`.
    """

    indices: tuple[Index, ...]
    axes: Term
    nse: int

    @property
    def inputs(self) -> tuple[Term, ...]:
        return tuple(index.term for index in self.indices)

    @property
    def output(self) -> Term:
        return ("the coordinates",)

    @property
    def unsplittable(self) -> frozenset[Label]:
        return frozenset(distinct(self.output, *self.inputs))

    @property
    def own_sizes(self) -> dict[Label, int]:
        return {index.label: index.classes for index in self.indices}

    def result(self, operands: Sequence[Any]) -> ArrayType:
        dtype = np.result_type(np.int32, *(array.dtype for array in operands))
        return ArrayType((len(self.axes) * self.nse + 1,), dtype)

    def __str__(self) -> str:
        return f"{self.nse} places of {show(self.axes)} with {', '.join(map(str, self.indices))}"
