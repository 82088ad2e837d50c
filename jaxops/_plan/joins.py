"""When a step joins its lists of entries, where it would else compare every pair, and what that costs."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxops._ir.join import best_meeting, joined_labels
from jaxops._ir.labels import Label, Term, distinct, volume
from jaxops._ir.nest import Index
from jaxops._ops.index.keys import MOST_ENTRIES
from jaxops._plan.loops import Hot, Loops

MOST_COMPARED = 4096  # pairs, which take less time than a sort
FEWEST_CLASSES = 32  # with fewer, so many of the pairs meet that it is quicker to compare them all
# In elements moved, as in `costs`.
ENTRY, TUPLE = 64, 24
# One popular class makes far more pairs than the estimate, which nothing does to a plan without a join. So a
# join is priced above an array along the label that it joins on, and above numbering two lists' coordinates.
CLASS, NUMBERED_ENTRY = 16, 2048


def needs_join(hots: Sequence[Hot], sizes: Mapping[Label, Any]) -> bool:
    if len({hot.label for hot in hots}) == len(hots):
        return False
    lengths = [volume(hot.entries, sizes) for hot in hots]
    if not all(isinstance(x, int) for x in sizes.values()) or max(lengths) > MOST_ENTRIES:
        return False
    loops, shared = Loops(hots), set[Label]()
    for hot in (hot for hot in hots if hot.label in loops.givers):
        own, other = loops.behind(hot.entries), loops.behind((hot.label,))
        if volume(distinct(own, other), sizes) > max(MOST_COMPARED, volume(own, sizes), volume(other, sizes)):
            shared.add(hot.label)
    return volume(shared, sizes) >= FEWEST_CLASSES


def join_indices(hots: Sequence[Hot]) -> tuple[Index, ...]:
    """They bring no prepared order, since a join sorts by keys of its own."""
    indices = (Index(hot.label, distinct(hot.entries), hot.classes) for hot in hots)
    return tuple(x._replace(sorted_along=x.term) if hot.is_sorted else x for x, hot in zip(indices, hots))


def join_time(
    factors: Sequence[Term], hots: Sequence[Hot], result: Term, sizes: Mapping[Label, int]
) -> float:
    indices = join_indices(hots)
    meeting, joined = best_meeting(indices, sizes), joined_labels(indices)
    window = volume(set(distinct(result, *factors)).difference(*(hot.term for hot in hots)), sizes)
    entries = sum(volume(each.term, sizes) for each in meeting.lists)
    could_be_numbered = len(meeting.lists) == 2 and len(joined) > 1
    walking = entries * (NUMBERED_ENTRY if could_be_numbered else ENTRY) + TUPLE * sum(meeting.tuples)
    terms = window * (len(factors) + 1) * max(meeting.tuples[-1], 1)
    return walking + terms + CLASS * window * max(sizes[label] for label in joined) + volume(result, sizes)
