"""The CPU's tables: the operations of a body, and the reductions."""

import operator
from collections.abc import Callable
from typing import Any

from jaxops._backends.common.operations import REAL_DTYPES, first_lacking
from jaxops._backends.llvm.maths import (
    elementary,
    error_function,
    exponential,
    logarithm,
    rounding,
    trigonometry,
)
from jaxops._ir.body import Body

# Each takes and gives `Numbers`. Beside it is about how many instructions it takes in float32.
_TABLE: dict[str, tuple[Callable[..., Any], int]] = {
    "add": (operator.add, 1),
    "sub": (operator.sub, 1),
    "mul": (operator.mul, 1),
    "multiply_add": (lambda x, y, z: x.fused(y, z), 1),
    "div": (elementary.divide, 1),
    "neg": (operator.neg, 1),
    "abs": (abs, 1),
    "sign": (elementary.sign, 5),
    "max": (elementary.maximum, 3),
    "min": (elementary.minimum, 3),
    "clamp": (elementary.clamp, 4),
    "floor": (rounding.floor, 10),
    "ceil": (rounding.ceil, 12),
    "round_to_even": (rounding.round_to_even, 7),
    "round_away": (rounding.round_away, 14),
    "round_to_bfloat16": (rounding.round_to_bfloat16, 7),
    "round_to_float16": (rounding.round_to_float16, 11),
    "rem": (rounding.remainder, 55),
    "sqrt": (lambda x: x.sqrt(), 4),
    "rsqrt": (lambda x: x.like(1) / x.sqrt(), 6),
    "cbrt": (logarithm.cbrt, 43),
    "exp": (exponential.exp, 14),
    "closest_exp": (exponential.exp, 14),
    "exp2": (exponential.exp2, 17),
    "expm1": (exponential.expm1, 18),
    "log": (logarithm.log, 22),
    "log1p": (logarithm.log1p, 28),
    "pow": (logarithm.power, 120),
    "tanh": (exponential.tanh, 15),
    "logistic": (exponential.logistic, 14),
    "erf": (error_function.erf, 16),
    "erfc": (error_function.erfc, 36),
    "sin": (trigonometry.sin, 33),
    "cos": (trigonometry.cos, 37),
    "tan": (trigonometry.tan, 62),
    "atan2": (trigonometry.atan2, 33),
    "is_finite": (elementary.is_finite, 2),
    "float_as_bits": (lambda x: x.view("int"), 1),
    "bits_as_float": (lambda x: x.view("float"), 1),
    "eq": (lambda x, y: x.compared("==", y), 1),
    "ne": (lambda x, y: x.compared("!=", y), 1),
    "lt": (operator.lt, 1),
    "le": (operator.le, 1),
    "gt": (operator.gt, 1),
    "ge": (operator.ge, 1),
    "and": (operator.and_, 1),
    "or": (operator.or_, 1),
    "xor": (operator.xor, 1),
    "not": (operator.invert, 1),
    "select_n": (lambda holds, otherwise, chosen: holds.select(chosen, otherwise), 1),
}
OPERATIONS = {name: function for name, (function, _) in _TABLE.items()}


def instructions(name: str) -> int:
    """Roughly, for a vector of float32. An operand, a constant or a cast counts as one."""
    return _TABLE[name][1] if name in _TABLE else 1


def lacking(body: Body) -> str | None:
    """The first thing in a plain body that the kernels cannot do, as in "lgamma" or "exp of complex64"."""
    return first_lacking(body, OPERATIONS, (*REAL_DTYPES, "complex64", "complex128"))


# Each joins the `Numbers` so far and a later term, and is told whether that may be NaN.
REDUCTIONS: dict[str, Callable[..., Any]] = {
    "update": lambda old, new, has_nans: new,
    "add": lambda old, new, has_nans: old.plus(new),
    "mul": lambda old, new, has_nans: old * new,
    "min": lambda old, new, has_nans: old.extreme("<", new, has_nans),
    "max": lambda old, new, has_nans: old.extreme(">", new, has_nans),
}
