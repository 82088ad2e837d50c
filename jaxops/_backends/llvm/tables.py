"""Work that makes a table of int32 for another kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

# Takes some work, the type of its result, and its operands.
Launcher = Callable[..., jax.Array]


class Sort(NamedTuple):
    """Where the rows of each key start, where the last key's end, and then the row of each rank."""

    rows: int
    keys: int
    wrap: int = 0  # what is added to a negative key
    has_order: bool = False


class Starts(NamedTuple):
    """Only the first part of such a table, for rows that are promised to be sorted."""

    rows: int
    keys: int


class StartsOfPointers(NamedTuple):
    """The same, from the row pointers of a compressed matrix, which are not trusted."""

    pointers: int
    entries: int


class RowsOfEntries(NamedTuple):
    """The inverse of that, for each of some compressed matrices."""

    matrices: int
    pointers: int
    entries: int


def table(launch: Launcher, work: Any, length: int, *operands: Any) -> jax.Array:
    return launch(work, jax.ShapeDtypeStruct((length,), "int32"), *operands)


def sorted_table(
    launch: Launcher, keys: jax.Array, count: int, order: Any = None, wrap: int = 0
) -> jax.Array:
    """A call of its own, so that XLA shares it among the operations that have the same keys."""
    work = Sort(keys.size, count, wrap, order is not None)
    return table(launch, work, count + 1 + keys.size, keys, *[order] * work.has_order)
