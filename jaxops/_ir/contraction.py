"""The descriptions of dense work: a contraction of two arrays, and the sums and permutation of one."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops._ir.labels import Label, Term, label_sizes, show, show_equation
from jaxops._ir.types import ArrayType, Precision


@dataclasses.dataclass(frozen=True)
class Contraction:
    """output = alpha * sum(lhs * rhs) + beta * addend.

    Every label is in at least two of lhs, rhs and output, at most once in each, and has one size.
    The operands are lhs and rhs, then alpha if `scaled`, then beta and the addend if there is one.
    """

    lhs: Term
    rhs: Term
    output: Term
    dtype: np.dtype
    precision: Precision
    scaled: bool = False
    addend: Term | None = None
    # A matmul will read this outer product from memory, so XLA could not fuse it away.
    is_stored: bool = False

    @property
    def inputs(self) -> tuple[Term, ...]:
        return (self.lhs, self.rhs, *[()] * self.scaled, *([] if self.addend is None else [(), self.addend]))

    @property
    def own_sizes(self) -> dict[Label, int]:
        return {}

    @property
    def unsplittable(self) -> frozenset[Label]:
        return frozenset()

    @property
    def has_epilogue(self) -> bool:
        return self.scaled or self.addend is not None

    def result(self, operands: Sequence[Any]) -> ArrayType:
        sizes = label_sizes(self.inputs, operands)
        return ArrayType(tuple(sizes[label] for label in self.output), self.dtype)

    def unpack(self, operands: Sequence[Any]) -> tuple[Any, Any, Any, Any, Any]:
        """lhs, rhs, alpha, beta and the addend, with None for those that are absent."""
        beta, addend = (None, None) if self.addend is None else operands[-2:]
        return operands[0], operands[1], operands[2] if self.scaled else None, beta, addend

    def __str__(self) -> str:
        scale = "alpha * " if self.scaled else ""
        offset = "" if self.addend is None else f" + beta * addend[{show(self.addend)}]"
        return f"{scale}{show_equation((self.lhs, self.rhs), self.output)}{offset}"


@dataclasses.dataclass(frozen=True)
class Unary:
    """`term` may repeat a label, for its diagonal. `output` does not, and what it lacks is summed."""

    term: Term
    output: Term
    dtype: np.dtype

    @property
    def inputs(self) -> tuple[Term, ...]:
        return (self.term,)

    @property
    def own_sizes(self) -> dict[Label, int]:
        return {}

    @property
    def unsplittable(self) -> frozenset[Label]:
        return frozenset(label for label in self.term if self.term.count(label) > 1)

    def result(self, operands: Sequence[Any]) -> ArrayType:
        sizes = label_sizes(self.inputs, operands)
        return ArrayType(tuple(sizes[label] for label in self.output), self.dtype)

    def __str__(self) -> str:
        return show_equation(self.inputs, self.output)
