"""The description of a contraction with index arrays."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops._core.arrays import ArrayType
from jaxops._core.labels import Label, Term, distinct, label_sizes, show, show_equation
from jaxops._core.precision import Precision
from jaxops._core.reductions import ADD, Reduction
from jaxops._ops.index.spec import Addressing


class Index(NamedTuple):
    """An array labelled `term` that gives the position along `label`, whose size is `classes`."""

    label: Label
    term: Term
    classes: Any
    # It ascends in the row-major order of these labels, at each position of its others.
    sorted_along: Term | None = None
    # If it does so only when read through a permutation, the term of the array that holds that.
    order: Term | None = None

    def __str__(self) -> str:
        state = "" if self.sorted_along is None else " sorted" if self.order is None else " prepared"
        return f"{show([self.label])}={state} index({show(self.term)})".replace("= ", "=")


@dataclasses.dataclass(frozen=True)
class Sparse:
    """output = the sum of the product of the factors, over every label that no index gives.

    An entry is one position of the indices' labels. One at which any index is outside its classes is
    skipped. No index has a label that an index gives, and any other label is in at least two tensors.
    The operands are the factors, the indices, and the orders of those that have one.
    """

    factors: tuple[Term, ...]
    indices: tuple[Index, ...]
    output: Term
    dtype: np.dtype
    precision: Precision

    @property
    def reduction(self) -> Reduction:
        """What joins the terms."""
        return ADD

    @property
    def inputs(self) -> tuple[Term, ...]:
        orders = (index.order for index in self.indices if index.order is not None)
        return (*self.factors, *(index.term for index in self.indices), *orders)

    @property
    def tensors(self) -> tuple[Term, ...]:
        return (*self.factors, self.output)

    @functools.cached_property
    def given(self) -> dict[Label, Index]:
        return {index.label: index for index in self.indices}

    @functools.cached_property
    def entries(self) -> Term:
        return distinct(*(index.term for index in self.indices))

    @functools.cached_property
    def window(self) -> Term:
        """The labels of what each entry reads and writes."""
        labels = distinct(self.output, *self.factors)
        return tuple(label for label in labels if label not in self.given and label not in self.entries)

    @property
    def scatters(self) -> bool:
        return any(label in self.given for label in self.output)

    @property
    def pools(self) -> bool:
        """Whether entries are summed before any scatter, as in an embedding bag."""
        return not set(self.entries) <= set(self.reach(self.output))

    @property
    def own_sizes(self) -> dict[Label, int]:
        return {}

    @property
    def unsplittable(self) -> frozenset[Label]:
        permuted = (index.sorted_along or () for index in self.indices if index.order is not None)
        return frozenset(self.given).union(*permuted)

    def reach(self, term: Term) -> Term:
        """The labels that a position in a tensor depends on: those of its indices, then its own."""
        chosen = (index.term for index in self.indices if index.label in term)
        return distinct(*chosen, (label for label in term if label not in self.given))

    def addressing(self, term: Term, entries: Term = ()) -> Addressing:
        """A tensor as its own indices address it. Any `entries` count as entries too, and lead."""
        own = [index for index in self.indices if index.label in term]
        picks = tuple(own.index(self.given[label]) if label in self.given else None for label in term)
        terms = (*(index.term for index in own), *[entries] * bool(entries))
        return Addressing(term, picks, terms, distinct(entries, self.reach(term)))

    def indices_of(self, term: Term, indices: Sequence[Any]) -> list[Any]:
        return [array for index, array in zip(self.indices, indices) if index.label in term]

    def sizes(self, operands: Sequence[Any]) -> dict[Label, Any]:
        return label_sizes(self.inputs, operands) | {index.label: index.classes for index in self.indices}

    def result(self, operands: Sequence[Any]) -> ArrayType:
        sizes = self.sizes(operands)
        return ArrayType(tuple(sizes[label] for label in self.output), self.dtype)

    def unpack(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """The factors, the indices, and each index's order or None."""
        rest = iter(operands)
        factors, indices = ([next(rest) for _ in part] for part in (self.factors, self.indices))
        return factors, indices, [None if index.order is None else next(rest) for index in self.indices]

    def __str__(self) -> str:
        return f"{show_equation(self.factors, self.output)} with {', '.join(map(str, self.indices))}"
