"""How an einsum joins the factors of a term, and the terms of an element."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._ir.reductions import ADD, EXP, MAX, MEAN, MIN, MUL, Reduction

COMBINERS = {"mul": MUL, "add": ADD, "min": MIN, "max": MAX}
REDUCTIONS = {"add": ADD, "sum": ADD, "mean": MEAN, "max": MAX, "min": MIN, "logsumexp": EXP}


class Algebra(NamedTuple):
    combine: Reduction = MUL
    reduction: Reduction = ADD

    @property
    def splits(self) -> bool:
        """Whether some labels may be reduced before all the factors have been joined.

        max(a + b) is a + max(b), and so for min and logsumexp. max(a * b) is not a * max(b) if a is negative.
        """
        if self.combine.compares:
            return self.reduction in (MIN, MAX)
        return self.combine is (ADD if self.reduction.compares else MUL)

    def result_dtype(self, dtype: np.dtype) -> np.dtype:
        """For operands that promote to `dtype`."""
        is_fractional = self.reduction in (MEAN, EXP) and not jnp.issubdtype(dtype, jnp.inexact)
        return jax.dtypes.canonicalize_dtype(float) if is_fractional else dtype


PLAIN = Algebra()


def _named(
    argument: str, name: Any, table: Mapping[str, Reduction], error: Callable[[str], Exception]
) -> Any:
    if not isinstance(name, str) or name not in table:
        function = ", or a function" * (table is COMBINERS)
        raise error(f"{argument} must be one of {', '.join(map(repr, table))}{function}, not {name!r}")
    return table[name]


def algebra_of(combine: Any, reduction: Any, error: Callable[[str], Exception]) -> Algebra:
    """The value of a function is one factor of a product."""
    joins = MUL if callable(combine) else _named("combine", combine, COMBINERS, error)
    return Algebra(joins, _named("reduction", reduction, REDUCTIONS, error))
