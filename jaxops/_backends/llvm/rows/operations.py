"""The CPU's tables: the operations of a body, and the reductions."""

import operator
from collections.abc import Callable
from typing import Any

from jaxops._backends.llvm.rows.exponential import exp

# Each takes and gives `Numbers`.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "exp": exp,
    "eq": lambda x, y: x.compared("==", y),
    "ne": lambda x, y: x.compared("!=", y),
    "lt": operator.lt,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "select_n": lambda holds, otherwise, chosen: holds.select(chosen, otherwise),
}
COSTLY = {"exp"}  # each takes a dozen instructions or more

# Each joins the `Numbers` so far and a later term, and is told whether that may be NaN.
REDUCTIONS: dict[str, Callable[..., Any]] = {
    "update": lambda old, new, has_nans: new,
    "add": lambda old, new, has_nans: old.plus(new),
    "mul": lambda old, new, has_nans: old * new,
    "min": lambda old, new, has_nans: old.extreme("<", new, has_nans),
    "max": lambda old, new, has_nans: old.extreme(">", new, has_nans),
}
