"""A contraction with indices as a kernel sees it: where each array's elements lie."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

from jaxops._backends.common.ordering import Ordering
from jaxops._core.operation import Problem
from jaxops._ir.axes import Digits, digits_along, strides_of
from jaxops._ir.labels import Label, Term, distinct, volume
from jaxops._ir.nest import Nest

# A program may sum this many entries on its own, or any number once there are many results to share out.
SHORT_SUM = 256
MANY_RESULTS = 1 << 16


class Access(NamedTuple):
    """An element's offset is the sum of those of its four counts, and of each index times its step."""

    row: Digits
    column: Digits
    depth: Digits
    batch: Digits
    steps: tuple[int, ...]
    wide: bool  # offsets need 64 bits
    classes: int = 0  # of an index array


@dataclasses.dataclass(frozen=True)
class Axes:
    """The labels that each of a kernel's counts runs through."""

    spec: Nest
    sizes: Mapping[Label, int]
    row: Term
    column: Term
    depth: Term
    batch: Term = ()

    def access(self, term: Term) -> Access:
        strides = strides_of(term, self.sizes)

        def digits(labels: Term) -> Digits:
            found = digits_along(labels, self.sizes, strides)
            return found if any(stride for *_, stride in found) else ()

        row, column, depth, batch = map(digits, (self.row, self.column, self.depth, self.batch))
        steps = tuple(strides.get(index.label, 0) for index in self.spec.indices)
        return Access(row, column, depth, batch, steps, volume(term, self.sizes) >= 2**31)

    @property
    def indices(self) -> tuple[Access, ...]:
        return tuple(self.access(index.term)._replace(classes=index.classes) for index in self.spec.indices)

    @property
    def counts(self) -> list[int]:
        """How many rows, columns, terms and batches there are."""
        return [self.size(labels) for labels in (self.row, self.column, self.depth, self.batch)]

    def size(self, labels: Term) -> int:
        return volume(labels, self.sizes)


@dataclasses.dataclass(frozen=True)
class ProductLayout:
    """Rows of the output's width, each a sum of products, to be stored or combined by their place."""

    problem: Problem[Nest]

    @functools.cached_property
    def sizes(self) -> dict[Label, int]:
        return self.problem.sizes

    @functools.cached_property
    def ordering(self) -> Ordering:
        spec = self.problem.spec
        reach = spec.reach(spec.output)
        rows = tuple(label for label in spec.entries if label in reach)
        summed = volume(spec.entries, self.sizes) // volume(rows, self.sizes)
        is_alone = summed <= SHORT_SUM or volume(reach, self.sizes) >= MANY_RESULTS
        return Ordering(spec, self.sizes, spec.output, rows if is_alone else spec.entries)

    @functools.cached_property
    def largest_factor(self) -> Term:
        spec = self.problem.spec
        return max(spec.factors, key=lambda term: volume(spec.reach(term), self.sizes), default=())

    @functools.cached_property
    def axes(self) -> Axes:
        spec = self.problem.spec
        rows = self.ordering.entries
        columns = tuple(label for label in spec.output if label in spec.window)
        labels = distinct(spec.reach(self.largest_factor), spec.entries, spec.window)
        return Axes(spec, self.sizes, rows, columns, tuple(x for x in labels if x not in (*rows, *columns)))

    @property
    def contiguous_terms(self) -> int:
        """The length of each row's sum if it runs along memory, and is so worth loading in tiles, else 1."""
        digits = self.axes.access(self.largest_factor).depth
        return self.axes.size(self.axes.depth) if digits and digits[0][2] == 1 else 1

    @property
    def rows_meet(self) -> bool:
        return self.problem.spec.scatters or not set(self.axes.row) <= set(self.problem.spec.output)
