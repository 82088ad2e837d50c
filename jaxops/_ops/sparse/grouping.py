"""Recognise matrix work: rows that are multiplied by a matrix which many entries share."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping

from jaxops._core.labels import Label, Term, volume
from jaxops._ops.sparse.scored import Scored
from jaxops._ops.sparse.spec import Sparse

# Below 8, most of a tensor core's smallest tile would be padding.
NARROWEST = 8
# With fewer rows to a matrix, reading it again for each costs less than sorting and padding.
FEWEST_ROWS = 4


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


def _groupings(spec: Sparse, sizes: Mapping[Label, int]) -> Iterator[Grouping]:
    tensors = spec.tensors
    for matrix, term in enumerate(tensors):
        window = [label for label in term if label in spec.window and sizes[label] > 1]
        others = {at: set(window) & set(other) for at, other in enumerate(tensors) if at != matrix}
        # A label that the matrix lacks, such as one that vmap adds to the data, makes more rows.
        rows = (*spec.entries, *(label for label in spec.window if label not in window))
        groups = volume((label for label in term if label not in window), sizes)
        for left, right in itertools.combinations(others, 2):
            batch = others[left] & others[right]
            depth, column = (
                tuple(label for label in tensors[at] if label in others[at] - batch) for at in (left, right)
            )
            if (
                all(labels <= batch for at, labels in others.items() if at not in (left, right))
                and min(volume(depth, sizes), volume(column, sizes)) >= NARROWEST
                and volume(rows, sizes) >= FEWEST_ROWS * groups
            ):
                shared = tuple(label for label in window if label in batch)
                yield Grouping(left, matrix, right, rows, shared, depth, column, groups)


def grouping_of(spec: Sparse, sizes: Mapping[Label, int]) -> Grouping | None:
    if isinstance(spec, Scored):
        return None
    return min(_groupings(spec, sizes), key=lambda grouping: grouping.groups, default=None)
