"""A contraction as a kernel sees it: merged axes, each with a stride in every tensor."""

import dataclasses
import functools
import math
from typing import NamedTuple

from jaxops._core.operation import Problem
from jaxops._core.precision import Arithmetic, kernel_arithmetic
from jaxops._ir.axes import merged_axes, strides_of
from jaxops._ir.contraction import Contraction
from jaxops._ir.labels import distinct, show

LHS, RHS, OUT, ADDEND = range(4)
TENSORS = (LHS, RHS, OUT)
# Which tensors hold the axes of each group: batch, rows, columns and the sum.
GROUPS = {"B": (LHS, RHS, OUT), "M": (LHS, OUT), "N": (RHS, OUT), "K": (LHS, RHS)}
_GROUP_OF = {holders: group for group, holders in GROUPS.items()}


class ContractionAxis(NamedTuple):
    name: str
    size: int
    strides: tuple[int, ...]  # in lhs, rhs, the result and the addend; 0 where it is absent

    @property
    def group(self) -> str:
        return _GROUP_OF[tuple(tensor for tensor in TENSORS if self.strides[tensor])]


@dataclasses.dataclass(frozen=True)
class ContractionLayout:
    axes: tuple[ContractionAxis, ...]
    itemsizes: tuple[int, ...]
    arithmetic: Arithmetic
    has_addend: bool

    @functools.cached_property
    def axes_of(self) -> list[list[ContractionAxis]]:
        """Each tensor's axes, stride 1 first."""
        return [
            sorted(
                (axis for axis in self.axes if axis.strides[tensor]), key=lambda axis: axis.strides[tensor]
            )
            for tensor in TENSORS
        ]

    @functools.cached_property
    def nbytes(self) -> list[int]:
        return [
            math.prod(axis.size for axis in axes) * size for axes, size in zip(self.axes_of, self.itemsizes)
        ]

    @functools.cached_property
    def extents(self) -> dict[str, int]:
        return {group: math.prod(axis.size for axis in self.axes if axis.group == group) for group in GROUPS}

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.extents.values())

    @property
    def is_matrix_work(self) -> bool:
        """Below 8, most of a tensor core's smallest tile would be padding."""
        return min(self.extents[group] for group in "MNK") >= 8

    def lies_across_the_sum(self, operand: int) -> bool:
        """TF32 tensor cores read shared memory along K only, so such an operand needs a transpose."""
        return (
            self.is_matrix_work and self.arithmetic.mode == "tf32" and self.axes_of[operand][0].group in "MN"
        )

    def swapped(self) -> "ContractionLayout":
        """The same work with lhs and rhs exchanged."""

        def swap(values: tuple[int, ...]) -> tuple[int, ...]:
            return (values[RHS], values[LHS], *values[OUT:])

        axes = tuple(axis._replace(strides=swap(axis.strides)) for axis in self.axes)
        return dataclasses.replace(self, axes=axes, itemsizes=swap(self.itemsizes))


def arithmetic_of(problem: Problem[Contraction]) -> Arithmetic | str:
    return kernel_arithmetic(problem.spec.precision, problem.dtypes[:2], problem.spec.dtype)


def contraction_layout(problem: Problem[Contraction]) -> ContractionLayout:
    spec = problem.spec
    sizes = problem.sizes
    terms = (spec.lhs, spec.rhs, spec.output, spec.addend or ())
    merged = merged_axes(distinct(spec.lhs, spec.rhs), sizes, [strides_of(term, sizes) for term in terms])
    axes = tuple(
        ContractionAxis(show(labels), size, tuple(strides)) for labels, (size, strides) in merged.items()
    )
    arithmetic = arithmetic_of(problem)
    assert isinstance(arithmetic, Arithmetic)
    itemsizes = tuple(dtype.itemsize for dtype in (*problem.dtypes[:2], spec.dtype))
    return ContractionLayout(axes, itemsizes, arithmetic, spec.addend is not None)
