"""Indexing as a kernel sees it: rows of one width, each at the place in x that its key names."""

import dataclasses
import math
from typing import NamedTuple

from jaxops._core.operation import Problem
from jaxops._ir.addressing import PAIR, Addressing
from jaxops._ir.axes import Digits, digits_along, strides_of
from jaxops._ir.labels import Label, Term, volume
from jaxops._ir.nest import Nest
from jaxops._ops.index.keys import KeySpace


class Rows(NamedTuple):
    """Where element (row, column) of an array lies: start + offset of the row + offset of the column."""

    length: int
    row: Digits
    column: Digits
    start: int
    wide: bool  # offsets need 64 bits


@dataclasses.dataclass(frozen=True)
class KeyedRows:
    space: KeySpace
    order: Term  # of the entries
    width: int
    x: Rows  # one for each key
    values: Rows  # one for each entry: the result of a gather, or the updates of a scatter
    pair_stride: int
    itemsize: int  # of the values

    @property
    def per_batch(self) -> int:
        return self.values.length // math.prod(
            self.space.sizes[label] for label in self.space.addressing.batch
        )


def dense_rows(count: int, width: int) -> Rows:
    row, column = (((1, size, stride),) * (size > 1) for size, stride in ((count, width), (width, 1)))
    return Rows(count, row, column, 0, count * width >= 2**31)


def rows_of(term: Term, sizes: dict[Label, int], row: Term, column: Term, nest: Nest | None = None) -> Rows:
    """Of a row-major array, as any `nest` slices it."""
    start, strides = nest.in_memory(term, sizes) if nest else (0, strides_of(term, sizes))
    rows, columns = (digits_along(labels, sizes, strides) for labels in (row, column))
    return Rows(volume(row, sizes), rows, columns, start, volume(term, sizes) >= 2**31)


def rows_by_key(
    nest: Nest,
    sizes: dict[Label, int],
    addressing: Addressing,
    values: Term,
    itemsize: int,
    in_runs: bool = False,
) -> KeyedRows:
    """`values` labels the array that has a row for each entry. `in_runs` numbers them batch by batch."""
    space, window = KeySpace(addressing, sizes), tuple(x for x in addressing.window if x != PAIR)
    order = space.entries if in_runs else addressing.entries
    x, own = rows_of(addressing.x, sizes, space.labels, window, nest), rows_of(values, sizes, order, window)
    pair_stride = strides_of(addressing.x, sizes).get(PAIR, 0)
    return KeyedRows(space, order, volume(window, sizes), x, own, pair_stride, itemsize)


def keyed_rows(problem: Problem[Nest]) -> KeyedRows:
    """Of a gather or a scatter."""
    nest, sizes = problem.spec, problem.sizes
    if nest.is_gather:
        return rows_by_key(nest, sizes, nest.addressing, nest.output, nest.dtype.itemsize)
    in_runs = nest.promises.is_sorted or nest.reduction.gives_position
    return rows_by_key(
        nest, sizes, nest.addressing, nest.factors[0], problem.operands[1].dtype.itemsize, in_runs
    )
