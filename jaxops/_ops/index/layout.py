"""Indexing as a kernel sees it: rows of one width, each at the place in x that its key names."""

import dataclasses
import math
from typing import NamedTuple

from jaxops._core.digits import Digits, digits_of
from jaxops._core.labels import Term, row_major_strides
from jaxops._core.operation import Problem
from jaxops._ops.index.keys import KeySpace
from jaxops._ops.index.spec import PAIR, Addressing, Gather, Scatter


class Rows(NamedTuple):
    """Where element (row, column) of an array lies: start + offset of the row + offset of the column."""

    length: int
    row: Digits
    column: Digits
    start: int
    wide: bool  # offsets need 64 bits


@dataclasses.dataclass(frozen=True)
class Layout:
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
    return Rows(count, digits_of([(count, width)]), digits_of([(width, 1)]), 0, count * width >= 2**31)


def layout_of(problem: Problem[Gather | Scatter]) -> Layout:
    spec, x = problem.spec, problem.operands[0]
    addressing: Addressing = spec.addressing
    sizes = addressing.sizes(x, problem.operands[1 if isinstance(spec, Gather) else 2 :])
    space = KeySpace(addressing, sizes)
    in_runs = isinstance(spec, Scatter) and (addressing.is_sorted or spec.reduction.gives_position)
    order = space.entries if in_runs else addressing.entries
    window = [label for label in addressing.window if label != PAIR]

    start, steps = addressing.in_memory(x.shape)
    x_rows = Rows(
        space.count,
        digits_of((size, steps[axis]) for axis, size in space.axes),
        digits_of((sizes[label], steps[addressing.walked.index(label)]) for label in window),
        start,
        x.size >= 2**31,
    )

    term, values = (
        (spec.output, problem.result) if isinstance(spec, Gather) else (spec.updates, problem.operands[1])
    )
    own = dict(zip(term, row_major_strides(values.shape)))
    row, column = (
        digits_of((sizes[label], own.get(label, 0)) for label in labels) for labels in (order, window)
    )
    value_rows = Rows(math.prod(sizes[label] for label in order), row, column, 0, values.size >= 2**31)
    pair_stride = steps[addressing.x.index(PAIR)] if PAIR in addressing.x else 0
    width = math.prod(sizes[label] for label in window)
    return Layout(space, order, width, x_rows, value_rows, pair_stride, values.dtype.itemsize)
