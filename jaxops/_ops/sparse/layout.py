"""A contraction with indices as a kernel sees it: where each array's elements lie."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import NamedTuple

from jaxops._core.digits import Digits, digits_of
from jaxops._core.labels import Label, Term, distinct, row_major_strides, volume
from jaxops._core.operation import Problem
from jaxops._ops.sparse.ordering import Ordering
from jaxops._ops.sparse.spec import Sparse

# A program may sum this many entries on its own, or any number once there are many results to share out.
SHORT_SUM = 256
MANY_RESULTS = 1 << 16
# A block is cleared and stored whole, so it must stay in the cache, and enough of it must be used.
LARGEST_BLOCK, SPARSEST_BLOCK, FEWEST_BLOCKS = 1 << 15, 4, 64


def inner_entries(spec: Sparse, sizes: Mapping[Label, int]) -> Term:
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


def block_labels(spec: Sparse, inner: Collection[Label]) -> Term:
    """Those of the output whose position these entry labels decide."""
    return tuple(x for x in spec.output if (reach := spec.reach((x,))) and set(reach) <= set(inner))


class Access(NamedTuple):
    """An element's offset is the sum of those of its four counts, and of each index times its step."""

    row: Digits
    column: Digits
    depth: Digits
    batch: Digits
    steps: tuple[int, ...]
    wide: bool  # offsets need 64 bits
    classes: int = 0  # of an index array
    # Where arrays share buffers: which one holds it, and from which element on.
    buffer: int = 0
    start: int = 0


@dataclasses.dataclass(frozen=True)
class Axes:
    """The labels that each of a kernel's counts runs through."""

    spec: Sparse
    sizes: Mapping[Label, int]
    row: Term
    column: Term
    depth: Term
    batch: Term = ()

    def access(self, term: Term) -> Access:
        strides = dict(zip(term, row_major_strides([self.sizes[label] for label in term])))

        def digits(labels: Term) -> Digits:
            found = digits_of((self.sizes[label], strides.get(label, 0)) for label in labels)
            return found if any(stride for *_, stride in found) else ()

        row, column, depth, batch = map(digits, (self.row, self.column, self.depth, self.batch))
        steps = tuple(strides.get(index.label, 0) for index in self.spec.indices)
        return Access(row, column, depth, batch, steps, volume(term, self.sizes) >= 2**31)

    @property
    def indices(self) -> tuple[Access, ...]:
        return tuple(self.access(index.term)._replace(classes=index.classes) for index in self.spec.indices)

    def size(self, labels: Term) -> int:
        return volume(labels, self.sizes)


@dataclasses.dataclass(frozen=True)
class ProductLayout:
    """Rows of the output's width, each a sum of products, to be stored or combined by their place."""

    problem: Problem[Sparse]

    @functools.cached_property
    def sizes(self) -> dict[Label, int]:
        return self.problem.spec.sizes(self.problem.operands)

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
