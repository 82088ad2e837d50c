"""How a kernel walks a join: in which order it visits the lists, and by which keys it finds their entries.

Each list is sorted by a key into rows. A task takes some rows of the first list, whose key is the root. For
each entry there it walks the matching row of the next list, and so on. A list that closes a cycle through
the root, as the third side of a triangle does, is probed instead: its row for this root is spread over a
table in the cache, where each tuple then looks up its match.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxops._core.arrays import ceil_power_of_two
from jaxops._ir.join import EntryList, Meeting, meetings
from jaxops._ir.labels import Label, Term, distinct, row_major_strides, show, volume
from jaxops._ir.nest import Index
from jaxops._ops.index.keys import MOST_ENTRIES

# A table has a slot for every value of its labels if they are this few, or this few for each entry.
EXACT_SLOTS, EXACT_SLOTS_PER_ENTRY = 1 << 20, 8
CACHED_WORDS = 1 << 16
GOLDEN = 0x9E3779B1  # 2^32 over the golden ratio, which spreads neighbouring numbers evenly
HASHED_ROW = 4  # how many times as long it takes to reach a row through a hash, which misses the cache
SORTING = 0.25  # for each entry, in tuples
MOST_TASKS = 1024
THREAD_TUPLES = 1 << 14


class Key(NamedTuple):
    """A number below `slots`: the row-major position along the labels, or else the top bits of a hash."""

    labels: Term
    weights: tuple[int, ...]
    slots: int
    is_exact: bool

    @property
    def dropped_bits(self) -> int:
        """Of a 32-bit hash."""
        return 33 - self.slots.bit_length()

    @property
    def settles(self) -> Term:
        """The labels on which equal keys prove that entries agree."""
        return self.labels if self.is_exact else ()


class Visit(NamedTuple):
    """One list. Its operands are a table from `rows.sort`, any flag, and an array for each of `given`."""

    term: Term
    given: Term
    table: Key
    probe: Key | None = None
    is_far: bool = False  # its rows are read in no order, and outgrow the cache
    is_sorted: bool = False  # by its key, as a promise; its table then has only the starts of the rows

    @property
    def has_flag(self) -> bool:
        """Which says whether the sort moved any entry. Not to read the order saves a third of the misses."""
        return self.is_far and not self.is_sorted


class Route(NamedTuple):
    sizes: Mapping[Label, int]
    visits: tuple[Visit, ...]
    threads: int

    @property
    def root(self) -> Key:
        return self.visits[0].table

    @property
    def tasks(self) -> int:
        return min(self.root.slots, MOST_TASKS)

    def listing_length(self, nse: int) -> int:
        """Of the first result of `places`."""
        return self.root.slots + 1 + self.tasks + nse

    def __str__(self) -> str:
        def described(visit: Visit) -> str:
            key = visit.probe or visit.table
            how = f"{'probe' if visit.probe else 'walk'} {show(visit.term)}"
            return how + f" by {'a hash of ' * (not key.is_exact)}{show(key.labels)}" * bool(key.labels)

        return ", ".join(map(described, self.visits))


class Offer(NamedTuple):
    cost: float
    meeting: Meeting
    route: Route


def _key(labels: Term, sizes: Mapping[Label, int], most_exact: int, hashed_slots: int) -> Key:
    if volume(labels, sizes) <= min(most_exact, MOST_ENTRIES):
        return Key(labels, row_major_strides([sizes[x] for x in labels]), volume(labels, sizes), True)
    weights = tuple(pow(GOLDEN, power, 2**32) for power in range(1, len(labels) + 1))
    return Key(labels, weights, min(ceil_power_of_two(hashed_slots), 2**30), False)


def key_of(labels: Term, meeting: Meeting, sizes: Mapping[Label, int], entries: int) -> Key:
    """For a table of so many `entries`."""
    everything = sum(volume(each.term, sizes) for each in meeting.lists)
    return _key(labels, sizes, max(EXACT_SLOTS, EXACT_SLOTS_PER_ENTRY * everything), 2 * entries)


def _probe_key(labels: Term, sizes: Mapping[Label, int], entries: int) -> Key:
    """A hash lets a short row use only the start of its table, which stays in the cache."""
    return _key(labels, sizes, CACHED_WORDS, 2 * min(entries, volume(labels, sizes)))


def _is_sorted(entries: EntryList, key: Key, indices: Sequence[Index]) -> bool:
    own = [indices[at] for at in entries.indices if key.settles == (indices[at].label,)]
    return [(x.term, x.sorted_along) for x in own if x.label not in entries.term] == [(entries.term,) * 2]


def offer(indices: Sequence[Index], meeting: Meeting, root_labels: Term, sizes: Mapping[Label, int]) -> Offer:
    root = key_of(root_labels, meeting, sizes, volume(meeting.lists[0].term, sizes))
    visits, cost = [Visit(meeting.lists[0].term, meeting.lists[0].given, root)], meeting.cost
    for level, each in enumerate(meeting.lists[1:], 1):
        shared, entries = meeting.shared(level), volume(each.term, sizes)
        if set(root_labels) < set(shared) and root_labels:
            rest = tuple(label for label in shared if label not in root_labels)
            visits.append(Visit(each.term, each.given, root, _probe_key(rest, sizes, entries)))
        else:
            key = key_of(shared, meeting, sizes, entries)
            visits.append(Visit(each.term, each.given, key, is_far=entries > CACHED_WORDS))
            cost += 0 if key.is_exact else HASHED_ROW * meeting.tuples[level - 1]
    visits = [
        x._replace(is_sorted=_is_sorted(own, x.table, indices)) for x, own in zip(visits, meeting.lists)
    ]
    cost += SORTING * sum(volume(visit.term, sizes) for visit in visits if not visit.is_sorted)
    threads = max(int(sum(meeting.tuples)) // THREAD_TUPLES, 1)
    return Offer(cost, meeting, Route(sizes, tuple(visits), threads))


def offers(indices: Sequence[Index], sizes: Mapping[Label, int]) -> Iterator[Offer]:
    """A root is a label of the first list, with any batch labels that it shares with another."""
    for meeting in meetings(indices, sizes):
        first, *others = meeting.lists
        batch = [label for label in first.term if any(label in each.term for each in others)]
        yield from (
            offer(indices, meeting, root, sizes) for root in {distinct(batch, [x]): 0 for x in first.labels}
        )
