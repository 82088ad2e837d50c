"""A contraction as strided axes. This is all that a compiled program says of its kernel."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops._backends.common.contraction_layout import (
    GROUPS,
    LHS,
    OUT,
    RHS,
    ContractionAxis,
    StridedContraction,
)
from jaxops._ir.axes import axes_along, strides_of
from jaxops._ir.labels import Label, Term, distinct


@dataclasses.dataclass(frozen=True)
class DenseWork(StridedContraction):
    scaled: bool = False

    def dtype(self, tensor: int) -> np.dtype:
        return jnp.dtype(self.dtypes[tensor])

    @functools.cached_property
    def operands(self) -> tuple[int, ...]:
        return (LHS, RHS) if self.dtypes[RHS] else (LHS,)

    @functools.cached_property
    def arithmetic(self) -> np.dtype:
        """The dtype of the products and the sums, which holds every tensor's."""
        dtypes = [jnp.dtype(name) for name in self.dtypes if name]
        is_double = any(dtype.name in ("float64", "complex128") for dtype in dtypes)
        if any(dtype.kind == "c" for dtype in dtypes):
            return np.dtype("complex128" if is_double else "complex64")
        return np.dtype("float64" if is_double else "float32")

    @property
    def scale_dtype(self) -> np.dtype:
        """That of alpha and beta."""
        return self.dtype(OUT) if self.itemsizes[OUT] >= 4 else np.dtype("float32")

    @functools.cached_property
    def groups(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(at for at, axis in enumerate(self.axes) if axis.group == name) for name in GROUPS}

    @functools.cached_property
    def axes_of(self) -> list[list[tuple[int, int]]]:
        """The position and the stride of each tensor's axes, innermost first."""
        strides = ([(at, axis.strides[tensor]) for at, axis in enumerate(self.axes)] for tensor in range(4))
        return [sorted((pair for pair in pairs if pair[1]), key=lambda pair: pair[1]) for pairs in strides]

    @functools.cached_property
    def rough_cycles(self) -> float:
        """On one core that does 16 float32 multiply-adds, and moves 8 bytes, in a cycle."""
        weight = self.arithmetic.itemsize / 4 * (1 + (self.arithmetic.kind == "c"))
        return self.products * weight / 16 + sum(self.nbytes) / 8

    @functools.cached_property
    def list_order(self) -> dict[str, list[int]]:
        """Each group's axes, innermost first, as they lie in the largest tensor that holds them."""
        leaders = {name: max(holders, key=self.nbytes.__getitem__) for name, holders in GROUPS.items()}
        return {
            name: sorted(group, key=lambda at: self.axes[at].strides[leaders[name]])
            for name, group in self.groups.items()
        }

    @functools.cached_property
    def outer_order(self) -> list[int]:
        """The result's axes: those that the largest tensor lacks, then the rest from its innermost out."""
        largest = max((OUT, LHS, RHS), key=self.nbytes.__getitem__)
        kept = [at for at, _ in self.axes_of[OUT]]
        return sorted(kept, key=lambda at: self.axes[at].strides[largest])


class TiledWork(NamedTuple):
    """Tiles are named only where they were tuned. Otherwise each CPU plans for itself."""

    work: DenseWork
    tuned: str | None


def strided_axes(terms: Sequence[Term], sizes: Mapping[Label, int]) -> tuple[ContractionAxis, ...]:
    """Those of row-major lhs, rhs, result and addend, in an order that no label's name affects."""
    arrays = [strides_of(term, sizes) for term in terms]
    labels = sorted(
        distinct(*terms), key=lambda label: [array.get(label, 0) for array in arrays], reverse=True
    )
    return tuple(
        ContractionAxis(size, tuple(strides)) for size, strides in reversed(axes_along(labels, sizes, arrays))
    )
