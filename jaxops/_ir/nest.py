"""The one description of indexed work: gathers, scatters, softmax, one-hot steps and max-plus products."""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops._ir.addressing import PAIR, Addressing, Slice
from jaxops._ir.axes import Strides, strides_of
from jaxops._ir.body import Body
from jaxops._ir.labels import Label, Term, distinct, label_sizes, show, show_equation, with_label
from jaxops._ir.reductions import ADD, UPDATE, Reduction
from jaxops._ir.types import DEFAULT_PRECISION, ArrayType, Precision, arithmetic_dtype

# The label of the output along which a body's several results lie.
PART = "part"


class Index(NamedTuple):
    """An array labelled `term` that gives the position along `label`, whose size is `classes`."""

    label: Label
    term: Term
    classes: Any
    # It ascends in the row-major order of these labels, at each position of its others.
    sorted_along: Term | None = None
    # If it does so only when read through a permutation, the term of the array that holds that.
    order: Term | None = None
    wraps: bool = False  # a negative index counts from the end
    known: tuple[int, ...] | None = None  # its values, where a kernel may be compiled for them
    # In place of a permutation, that array holds where the entries of each class start, as in a CSR matrix.
    has_pointers: bool = False

    @property
    def is_permuted(self) -> bool:
        return self.order is not None and not self.has_pointers

    def __str__(self) -> str:
        state = "" if self.sorted_along is None else " prepared" if self.is_permuted else " sorted"
        return f"{show([self.label])}={state} index({show(self.term)})".replace("= ", "=")


class Old(enum.Enum):
    """What becomes of the array that a scatter writes to. A place that gets no term keeps its value."""

    BLANK = "it holds the reduction's identity throughout"
    REPLACED = "a place's terms replace it"
    COMBINED = "it is a place's first term"


class Promises(NamedTuple):
    """What the caller says of all the indices of a gather or a scatter together, as in `Addressing`."""

    in_bounds: bool = False
    is_sorted: bool = False
    is_unique: bool = False


@dataclasses.dataclass(frozen=True)
class Nest:
    """For every value of the labels at which each index is in range:

        output[its place]  reduction=  body(factors[0][its place], factors[1][its place], ...)

    A label that an index or a slice gives has no loop of its own, and no index has such a label.
    The exception is a join, in which several indices give one label: see `join.py`.
    The operands are any old values, the factors, the indices, and the orders of those that have one.
    """

    factors: tuple[Term, ...]
    indices: tuple[Index, ...]
    output: Term
    dtype: np.dtype
    body: Body
    reduction: Reduction = ADD
    precision: Precision = DEFAULT_PRECISION
    # The rest is for gathers and scatters.
    old: Old | None = None
    fill: bytes | None = None  # what a gather's padding reads, if not 0
    slices: tuple[tuple[Label, Slice], ...] = ()
    loops: Term = ()  # the order in which the terms are met
    promises: Promises = Promises()  # noqa: RUF009  (it is immutable)

    @classmethod
    def _through(cls, addressing: Addressing, x: Any, has_order: bool, wraps: bool, **fields: Any) -> "Nest":
        axes = list(zip(addressing.x, addressing.picks, x.shape))
        picked = sorted((pick, label, size) for label, pick, size in axes if isinstance(pick, int))
        indices = (
            Index(label, term, size, order := term if has_order else None, order, wraps)
            for (_, label, size), term in zip(picked, addressing.indices)
        )
        slices = tuple((label, pick) for label, pick, _ in axes if isinstance(pick, Slice))
        promises = Promises(addressing.in_bounds, addressing.is_sorted, addressing.is_unique)
        return cls(indices=tuple(indices), dtype=x.dtype, slices=slices, promises=promises, **fields)

    @classmethod
    def softmax(cls, addressing: Addressing, x: Any, dtype: np.dtype, body: Body, has_order: bool) -> "Nest":
        """A value for each term, beside two arrays like x that are read at its place."""
        fields = {
            "factors": (addressing.read, addressing.x, addressing.x),
            "output": addressing.read,
            "body": body,
        }
        return cls._through(
            addressing, ArrayType(x.shape, dtype), has_order, False, loops=addressing.read, **fields
        )

    @classmethod
    def gather(
        cls,
        addressing: Addressing,
        x: Any,
        fill: bytes | None = None,
        wraps: bool = False,
        has_order: bool = False,
    ) -> "Nest":
        """Each place of the result has one term, or none."""
        fields = {"factors": (addressing.x,), "output": addressing.read, "body": Body.product(1, x.dtype)}
        return cls._through(
            addressing, x, has_order, wraps, reduction=UPDATE, fill=fill, loops=addressing.read, **fields
        )

    @classmethod
    def scatter(
        cls,
        addressing: Addressing,
        x: Any,
        updates: Term,
        given: np.dtype,
        reduction: Reduction,
        old: Old = Old.COMBINED,
        wraps: bool = False,
        has_order: bool = False,
    ) -> "Nest":
        """The updates, of dtype `given`, broadcast along the labels of `addressing.read` that they lack.

        Reductions whose state is a pair are for a blank x alone: ARGMIN and ARGMAX give the entry's
        position in its batch, and EXP gives both parts, along the axis PAIR.
        """
        fields = {"factors": (updates,), "output": addressing.x, "body": Body.product(1, given)}
        return cls._through(
            addressing, x, has_order, wraps, reduction=reduction, old=old, loops=addressing.read, **fields
        )

    @classmethod
    def sum_of_products(
        cls,
        factors: Sequence[Any],
        indices: Sequence[Index],
        output: Term,
        dtype: np.dtype,
        precision: Precision = DEFAULT_PRECISION,
        dtypes: Sequence[Any] = (),
    ) -> "Nest":
        """`dtypes` are those of the factors."""
        body = Body.product(len(factors), arithmetic_dtype(dtype, *dtypes))
        return cls(tuple(factors), tuple(indices), output, dtype, body, ADD, precision)

    @property
    def is_gather(self) -> bool:
        return self.reduction is UPDATE and self.old is None

    @functools.cached_property
    def is_product(self) -> bool:
        """Whether it is a sum of products: linear in each factor, and perhaps work for a matmul."""
        return (
            self.reduction is ADD
            and self.old is None
            and self.body == Body.product(len(self.factors), self.body.dtype)
        )

    @property
    def is_blank(self) -> bool:
        """Whether there are no old values to keep."""
        return self.old in (None, Old.BLANK)

    @property
    def reads_old(self) -> bool:
        return self.old is Old.COMBINED and self.reduction is not UPDATE

    @property
    def inputs(self) -> tuple[Term, ...]:
        orders = (index.order for index in self.indices if index.order is not None)
        return (
            *[self.output] * bool(self.old),
            *self.factors,
            *(index.term for index in self.indices),
            *orders,
        )

    def unpack(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """The factors, the indices, and each index's order or None."""
        rest = iter(operands[bool(self.old) :])
        factors, indices = ([next(rest) for _ in part] for part in (self.factors, self.indices))
        return factors, indices, [None if index.order is None else next(rest) for index in self.indices]

    @property
    def tensors(self) -> tuple[Term, ...]:
        return (*self.factors, self.output)

    @functools.cached_property
    def given(self) -> dict[Label, Index]:
        return {index.label: index for index in self.indices}

    @functools.cached_property
    def entries(self) -> Term:
        """The labels along which indices vary. An entry is one position of them."""
        varying = distinct(*(index.term for index in self.indices))
        return distinct((label for label in self.loops if label in varying), varying)

    @functools.cached_property
    def window(self) -> Term:
        """The labels of what each entry reads and writes."""
        labels = distinct(*map(self.reach, (self.output, *self.factors)))
        return tuple(label for label in labels if label not in (*self.entries, PART))

    @property
    def scatters(self) -> bool:
        return any(label in self.given for label in self.output)

    @property
    def pools(self) -> bool:
        """Whether entries are summed before any scatter, as in an embedding bag."""
        return not set(self.entries) <= set(self.reach(self.output))

    @property
    def reduces(self) -> bool:
        """False if each value of the labels has a place of its own, and no other place is there."""
        return bool(self.old) or self.scatters or not {*self.entries, *self.window} <= set(self.output)

    @property
    def unsplittable(self) -> frozenset[Label]:
        sliced = (x for label, part in self.slices for x in (label, part.label))
        permuted = (index.sorted_along or () for index in self.indices if index.order and not self.is_gather)
        joins_shards = self.reduction.joins_shards and self.old is not Old.REPLACED
        reduced = () if joins_shards else {*self.entries, *self.window} - set(self.output)
        return frozenset(self.given).union(sliced, reduced, [PAIR, PART], *permuted)

    def reach(self, term: Term) -> Term:
        """The labels that a position in a tensor depends on: those of its indices, then its own."""
        chosen, slices = (index.term for index in self.indices if index.label in term), dict(self.slices)
        return distinct(*chosen, (slices[x].label if x in slices else x for x in term if x not in self.given))

    def place(self, term: Term, entries: Term = ()) -> Addressing:
        """A tensor as its own indices address it. Any `entries` count as entries too, and lead."""
        own, slices = [index for index in self.indices if index.label in term], dict(self.slices)
        picks = tuple(own.index(self.given[x]) if x in self.given else slices.get(x) for x in term)
        read = distinct(entries, self.loops, self.reach(term))
        return Addressing(term, picks, tuple(index.term for index in own), read, *self.promises, entries)

    @functools.cached_property
    def addressing(self) -> Addressing:
        """That of the array which a gather reads, or which anything else writes."""
        return self.place(self.factors[0] if self.is_gather else self.output)

    def in_memory(self, term: Term, sizes: dict[Label, int]) -> tuple[int, Strides]:
        """Where a row-major tensor's slices start, and its stride for each label."""
        start, strides = 0, strides_of(term, sizes)
        for label, part in self.slices:
            if label in term:
                start, strides[part.label] = start + part.start * strides[label], part.step * strides[label]
        return start, strides

    def indices_of(self, term: Term, indices: Sequence[Any]) -> list[Any]:
        return [array for index, array in zip(self.indices, indices) if index.label in term]

    @property
    def own_sizes(self) -> dict[Label, int]:
        sizes = {part.label: part.size for _, part in self.slices} | {
            x.label: x.classes for x in self.indices
        }
        return sizes | {PART: len(self.body.results)} if PART in self.output else sizes

    @property
    def apart(self) -> "list[Nest]":
        """A nest for each result of the body."""
        output = tuple(label for label in self.output if label != PART)
        return [dataclasses.replace(self, output=output, body=self.body.part(at)) for at in self.body.results]

    def sizes(self, operands: Sequence[Any]) -> dict[Label, Any]:
        return label_sizes(self.inputs, operands) | self.own_sizes

    def result(self, operands: Sequence[Any]) -> ArrayType:
        sizes = self.sizes(operands)
        return ArrayType(tuple(sizes[label] for label in self.output), self.dtype)

    @property
    def empty(self) -> np.ndarray:
        """What a place that gets no term holds, if there are no old values."""
        return (
            np.frombuffer(self.fill, self.dtype).reshape(())
            if self.fill
            else self.reduction.identity(self.dtype)
        )

    def mapped(self, label: Label, axes: Sequence[int | None]) -> "Nest":
        """Under vmap, with `label` leading the output. Any old values must have it there too."""
        terms = [with_label(term, axis, label) for term, axis in zip(self.inputs, axes)]
        factors, index_terms, orders = self.unpack(terms)
        indices = (
            x._replace(term=term, order=order) for x, term, order in zip(self.indices, index_terms, orders)
        )
        # Promises about each member of a batch say nothing of all members together.
        is_shared = any(label not in term and self.given.keys() & term for term in factors)
        return dataclasses.replace(
            self,
            factors=tuple(factors),
            indices=tuple(indices),
            output=(label, *self.output),
            loops=self.loops and (label, *self.loops),
            promises=Promises(self.promises.in_bounds) if is_shared else self.promises,
        )

    def __str__(self) -> str:
        prepared = ", prepared" * any(index.order is not None for index in self.indices)
        if self.is_gather:
            return f"{show(self.output) or 'scalar'} = {self.addressing}{prepared}"
        if self.old:
            own = ", without the old value" * (self.old is Old.REPLACED)
            updates = show(self.factors[0]) or "a scalar"
            return f"{self.reduction} {updates} into {self.addressing}{prepared}{own}"
        text = show_equation(self.factors, self.output) + f" with {', '.join(map(str, self.indices))}" * bool(
            self.indices
        )
        formula = self.body.show([f"x{at}" for at in range(len(self.factors))])
        return (
            text
            if self.is_product
            else f"{text}, {'sum' if self.reduction is ADD else self.reduction} of {{{formula}}}"
        )
