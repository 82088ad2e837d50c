"""Contractions that compare their terms. They need no index, so they serve dense operands too.

A term's *score* is its factors, joined from left to right by `combine`, in the widest of their dtypes and the
result's. Every kernel must round a score in the same way, since a gradient finds the best terms by equality.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops._core.labels import Term, show_equation
from jaxops._core.reductions import ADD, EXP, MUL, Reduction
from jaxops._ops.sparse.spec import Sparse


def negligible_gap(dtype: np.dtype) -> float:
    """A score that lies further below its reference may be given no weight: under 1e-19 in float32."""
    return math.log(np.finfo(dtype).smallest_normal) / 2


@dataclasses.dataclass(frozen=True)
class Scored(Sparse):
    combine: Reduction  # ADD or MUL
    judge: Reduction  # MAX or MIN, or in `Weighted` also EXP
    scores: int  # so many of the factors, from the first, make the score

    def _named(self, name: str) -> str:
        indices = f" with {', '.join(map(str, self.indices))}" * bool(self.indices)
        kind = {ADD: "sums", MUL: "products"}[self.combine]
        return f"{name.format(kind)} {show_equation(self.factors, self.output)}{indices}"


@dataclasses.dataclass(frozen=True)
class Extreme(Scored):
    """output = the highest or the lowest score, or the reduction's identity where there is no term."""

    @property
    def reduction(self) -> Reduction:
        return self.judge

    def weighted(self, judge: Reduction) -> "Weighted":
        """The sum of the same terms' weights. Its last factor is the reference."""
        factors = (*self.factors, self.output)
        fields = (self.indices, self.output, self.dtype, self.precision, self.combine)
        return Weighted(factors, *fields, judge, self.scores)

    def __str__(self) -> str:
        return self._named(f"{self.judge} of {{}}")


@dataclasses.dataclass(frozen=True)
class Weighted(Scored):
    """output = the sum of each term's weight times the factors that follow the reference.

    The reference follows the scores' factors, and counts as a constant. Under EXP a weight is
    exp(score - reference), or 1 if they are equal, and no score may pass its reference. Otherwise it is 1 if
    they are equal or the score is NaN, and else 0. A term of weight 0 is skipped, whatever its factors.
    """

    def with_factors(self, terms: Sequence[Term]) -> "Weighted":
        return dataclasses.replace(self, factors=(*self.factors, *terms))

    def parts(self, factors: Sequence[Any]) -> tuple[Sequence[Any], Any, Sequence[Any]]:
        """The score's factors, the reference and the rest."""
        return factors[: self.scores], factors[self.scores], factors[self.scores + 1 :]

    def __str__(self) -> str:
        return self._named("exponentials of {}" if self.judge is EXP else "ties of {}")
