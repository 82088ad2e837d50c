"""Triton's table of reductions. The state of one is a value, or for those that have a `leader`, a pair."""

from typing import NamedTuple

from jaxops._backends.triton.operations import OPERATIONS
from jaxops._ir.reductions import ADD, ARGMAX, ARGMIN, EXP, MAX, MIN, MUL


class Combiner(NamedTuple):
    expression: str  # in the parts of the earlier state, and then those of the later
    atomic: str | None = None  # the function of `triton.language` that does the same in memory


REDUCTIONS = {
    ADD: Combiner(OPERATIONS["add"], "atomic_add"),
    MUL: Combiner(OPERATIONS["mul"]),
    MIN: Combiner(OPERATIONS["min"], "atomic_min"),
    MAX: Combiner(OPERATIONS["max"], "atomic_max"),
    EXP: Combiner("arithmetic.maximum_and_sum({0}, {1}, {2}, {3})"),
    ARGMIN: Combiner("arithmetic.leader({0}, {1}, {2}, {3}, {0} < {2})"),
    ARGMAX: Combiner("arithmetic.leader({0}, {1}, {2}, {3}, {0} > {2})"),
}
