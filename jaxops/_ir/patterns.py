"""Recognise what deserves a kernel of its own: rows that share a matrix, and small sparse blocks."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping

from jaxops._ir.labels import Label, Term, volume
from jaxops._ir.nest import Nest

# Below 8, most of a tensor core's smallest tile would be padding.
NARROWEST = 8
# With fewer rows to a matrix, reading it again for each costs less than sorting and padding.
FEWEST_ROWS = 4
FEWEST_OWN_ROWS = 16  # if entries have matrices of their own, which then stay in the cache unsorted
# A block is cleared and stored whole, so it must stay in the cache, and enough of it must be used.
LARGEST_BLOCK, SPARSEST_BLOCK, FEWEST_BLOCKS = 1 << 15, 4, 64
# A kernel is written out for up to so many constant entries, where each serves at least so many terms.
MOST_KNOWN, FEWEST_USES = 1024, 4096


@dataclasses.dataclass(frozen=True)
class Grouping:
    """left[row, batch, depth] * matrix[group, batch, depth, column] * right[row, batch, column].

    The three are positions in the spec's tensors, and any other tensor holds a scale for each row and batch.
    The output may be any of them but `left`.
    """

    left: int
    matrix: int
    right: int
    rows: Term
    batch: Term
    depth: Term
    column: Term
    groups: int


def _groupings(spec: Nest, sizes: Mapping[Label, int]) -> Iterator[Grouping]:
    tensors = spec.tensors
    for matrix, term in enumerate(tensors):
        window = [label for label in term if label in spec.window and sizes[label] > 1]
        others = {at: set(window) & set(other) for at, other in enumerate(tensors) if at != matrix}
        # A label that the matrix lacks, such as one that vmap adds to the data, makes more rows.
        rows = (*spec.entries, *(label for label in spec.window if label not in window))
        groups = volume((label for label in term if label not in window), sizes)
        is_own = not set(term).isdisjoint(spec.entries)
        for left, right in itertools.combinations(others, 2):
            batch = others[left] & others[right]
            depth, column = (
                tuple(label for label in tensors[at] if label in others[at] - batch) for at in (left, right)
            )
            if (
                all(labels <= batch for at, labels in others.items() if at not in (left, right))
                and min(volume(depth, sizes), volume(column, sizes)) >= NARROWEST
                and volume(rows, sizes) >= (FEWEST_OWN_ROWS if is_own else FEWEST_ROWS) * groups
            ):
                shared = tuple(label for label in window if label in batch)
                yield Grouping(left, matrix, right, rows, shared, depth, column, groups)


def grouping_of(spec: Nest, sizes: Mapping[Label, int]) -> Grouping | None:
    if not spec.is_product:
        return None
    return min(_groupings(spec, sizes), key=lambda grouping: grouping.groups, default=None)


def inner_entries(spec: Nest, sizes: Mapping[Label, int]) -> Term:
    """Entry labels that only fill a small block of the output, as a tensor product's coefficients do.

    A kernel can sum over them within each row, and need not sort them.
    """
    families: list[set[Label]] = []
    for term in (set(index.term) for index in spec.indices if index.term):
        families = [*(x for x in families if not x & term), term.union(*(x for x in families if x & term))]
    inner: set[Label] = set()
    for family in sorted(families, key=lambda family: volume(family, sizes)):
        held, block = inner | family, block_labels(spec, inner | family)
        if not set(block) - set(block_labels(spec, inner)) or volume(family, sizes) == 1:
            continue
        row = [x for x in spec.output[spec.output.index(block[0]) :] if x in block or x in spec.window]
        outer = {*spec.entries, *(x for x in spec.output if x in spec.window)} - {*held, *row}
        is_dense = volume(block, sizes) <= SPARSEST_BLOCK * volume(held, sizes)
        if is_dense and volume(row, sizes) <= LARGEST_BLOCK and volume(outer, sizes) >= FEWEST_BLOCKS:
            inner = held
    inner_and_more = len(families) > 1 or any(x in spec.given for x in block_labels(spec, inner))
    return tuple(label for label in spec.entries if label in inner and inner_and_more)


def block_labels(spec: Nest, inner: Collection[Label]) -> Term:
    """Those of the output whose position these entry labels decide."""
    return tuple(x for x in spec.output if (reach := spec.reach((x,))) and set(reach) <= set(inner))


def written_out(spec: Nest, sizes: Mapping[Label, int]) -> Term:
    """Entry labels whose indices are all constants, so that a kernel needs no loop and no lookup for them."""
    labels = (*spec.entries, *spec.window)
    if not (any(index.known for index in spec.indices) and all(isinstance(sizes[x], int) for x in labels)):
        return ()
    found: Term = ()
    for label in sorted(spec.entries, key=sizes.__getitem__):
        count = volume((*found, label), sizes)
        # A shard of the entries has fewer than are known.
        is_known = all(len(x.known or ()) == sizes[label] for x in spec.indices if label in x.term)
        if is_known and count <= MOST_KNOWN and count * max(count, FEWEST_USES) <= volume(labels, sizes):
            found = (*found, label)
    return found
