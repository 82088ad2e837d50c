"""A contraction as a kernel sees it: merged axes, each with a stride in every tensor."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp

from jaxops._core.operation import Problem
from jaxops._core.precision import Arithmetic, kernel_arithmetic
from jaxops._ir.axes import merged_axes, strides_of
from jaxops._ir.contraction import Contraction
from jaxops._ir.labels import distinct, show

LHS, RHS, OUT, ADDEND = range(4)
TENSORS = (LHS, RHS, OUT)
# Which tensors hold the axes of each group: batch, rows, columns and the sum.
GROUPS = {"B": (LHS, RHS, OUT), "M": (LHS, OUT), "N": (RHS, OUT), "K": (LHS, RHS)}


class ContractionAxis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # in lhs, rhs, the result and the addend; 0 where it is absent
    name: str = ""

    @property
    def group(self) -> str:
        lhs, rhs, out, _ = self.strides
        return "K" if not out else "B" if lhs and rhs else "N" if rhs else "M"


def _swap(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return (values[RHS], values[LHS], *values[OUT:])


@dataclasses.dataclass(frozen=True)
class StridedContraction:
    """result = alpha * sum(lhs * rhs) + beta * addend. A dtype of None stands for no rhs, or no addend."""

    axes: tuple[ContractionAxis, ...]
    dtypes: tuple[str | None, ...]

    @functools.cached_property
    def itemsizes(self) -> list[int]:
        return [jnp.dtype(name).itemsize if name else 0 for name in self.dtypes]

    @functools.cached_property
    def nbytes(self) -> list[int]:
        """Of each tensor but the addend."""
        counts = (math.prod(axis.size for axis in self.axes if axis.strides[tensor]) for tensor in TENSORS)
        return [count * itemsize for count, itemsize in zip(counts, self.itemsizes)]

    @functools.cached_property
    def extents(self) -> dict[str, int]:
        return {group: math.prod(axis.size for axis in self.axes if axis.group == group) for group in GROUPS}

    @property
    def products(self) -> int:
        return math.prod(self.extents.values())

    def swapped(self) -> Self:
        """The same work with lhs and rhs exchanged."""
        axes = tuple(axis._replace(strides=_swap(axis.strides)) for axis in self.axes)
        return dataclasses.replace(self, axes=axes, dtypes=_swap(self.dtypes))


@dataclasses.dataclass(frozen=True)
class ContractionLayout(StridedContraction):
    """For a GPU."""

    arithmetic: Arithmetic

    @functools.cached_property
    def axes_of(self) -> list[list[ContractionAxis]]:
        """Each tensor's axes, stride 1 first."""
        return [
            sorted((x for x in self.axes if x.strides[at]), key=lambda x: x.strides[at]) for at in TENSORS
        ]

    @property
    def has_addend(self) -> bool:
        return self.dtypes[ADDEND] is not None

    @property
    def flops(self) -> int:
        return 2 * self.products

    @property
    def is_matrix_work(self) -> bool:
        """Below 8, most of a tensor core's smallest tile would be padding."""
        return min(self.extents[group] for group in "MNK") >= 8

    def lies_across_the_sum(self, operand: int) -> bool:
        """TF32 tensor cores read shared memory along K only, so such an operand needs a transpose."""
        return (
            self.is_matrix_work and self.arithmetic.mode == "tf32" and self.axes_of[operand][0].group in "MN"
        )


def arithmetic_of(problem: Problem[Contraction]) -> Arithmetic | str:
    return kernel_arithmetic(problem.spec.precision, problem.dtypes[:2], problem.spec.dtype)


def dtypes_of(problem: Problem[Contraction]) -> tuple[str | None, ...]:
    lhs, rhs, _, _, addend = problem.spec.unpack(problem.operands)
    return tuple(array and array.dtype.name for array in (lhs, rhs, problem.result, addend))


def contraction_layout(problem: Problem[Contraction]) -> ContractionLayout:
    spec = problem.spec
    sizes = problem.sizes
    terms = (spec.lhs, spec.rhs, spec.output, spec.addend or ())
    merged = merged_axes(distinct(spec.lhs, spec.rhs), sizes, [strides_of(term, sizes) for term in terms])
    axes = tuple(
        ContractionAxis(size, tuple(strides), show(labels)) for labels, (size, strides) in merged.items()
    )
    arithmetic = arithmetic_of(problem)
    assert isinstance(arithmetic, Arithmetic)
    return ContractionLayout(axes, dtypes_of(problem), arithmetic)
