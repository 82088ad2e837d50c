"""A label that only one array has is summed before any step. A large table should be gathered from first."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops._core.arrays import Labelled, are_fixed
from jaxops._core.sharding import is_sharded
from jaxops._ir.labels import Term, distinct, volume
from jaxops._plan.batches import Batches
from jaxops._plan.indexed_steps import Selector, Stepper, arrays_of

FEWEST_UNREAD = 2  # a table's rows, for each that is read


def with_read_rows(
    values: Sequence[Any], output: Term, stepper: Stepper, batches: Batches, dtype: np.dtype
) -> list[Any]:
    """Equal values, in which each such table has become the rows that a one-hot reads."""
    uses = collections.Counter(x for term in (*(value.term for value in values), output) for x in set(term))
    selectors, sizes = [x for x in values if isinstance(x, Selector)], stepper.sizes | batches.sizes
    if not selectors or is_sharded([array for array, _ in arrays_of(values)]):
        return list(values)

    def read(table: Labelled) -> Labelled:
        kept = tuple(label for label in table.term if uses[label] > 1)
        if kept == table.term or distinct(table.term) != table.term:
            return table
        for selector in (
            x for x in selectors if x.hot.label in kept and set(x.hot.entries).isdisjoint(table.term)
        ):
            entries, label = selector.hot.entries, selector.hot.label
            counts = volume((*batches.of_value(selector), *entries), sizes), sizes[label]
            if are_fixed(counts) and FEWEST_UNREAD * counts[0] <= counts[1]:
                term = distinct(entries, (x for x in table.term if x != label))
                return Labelled(stepper.contract([selector, table], term, dtype), term)
        return table

    return [read(value) if isinstance(value, Labelled) else value for value in values]
