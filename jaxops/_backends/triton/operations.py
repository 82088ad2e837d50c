"""Triton's table of the operations of a body. Each is an expression in its arguments, for `source`."""

from jaxops._backends.common.operations import REAL_DTYPES, first_lacking
from jaxops._ir.body import Body

# The functions are libdevice's, as XLA's are. `tl.exp` loses a bit for each doubling of its argument.
_AS_IN_LIBDEVICE = "sqrt rsqrt cbrt exp exp2 expm1 log log1p tanh erf erfc sin cos tan"
OPERATIONS = {name: f"libdevice.{name}({{0}})" for name in _AS_IN_LIBDEVICE.split()} | {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "multiply_add": "arithmetic.multiply_add({0}, {1}, {2})",
    "div": "arithmetic.div({0}, {1})",
    "rem": "arithmetic.rem({0}, {1})",
    "pow": "arithmetic.pow({0}, {1})",
    "neg": "arithmetic.neg({0})",
    "sign": "arithmetic.sign({0})",
    "abs": "tl.abs({0})",
    "max": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "clamp": "tl.minimum(tl.maximum({1}, {0}, tl.PropagateNan.ALL), {2}, tl.PropagateNan.ALL)",
    "floor": "tl.floor({0})",
    "ceil": "tl.ceil({0})",
    "round_to_even": "libdevice.rint({0})",
    "round_away": "libdevice.round({0})",
    "round_to_bfloat16": "{0}.to(tl.bfloat16).to(tl.float32)",
    "round_to_float16": "{0}.to(tl.float16).to(tl.float32)",
    "closest_exp": "libdevice.exp({0})",
    "logistic": "1 / (1 + libdevice.exp(-{0}))",
    "atan2": "libdevice.atan2({0}, {1})",
    "float_as_bits": "{0}.to({dtype}, bitcast=True)",
    "bits_as_float": "{0}.to({dtype}, bitcast=True)",
    "is_finite": "tl.abs({0}) < float('inf')",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "select_n": "tl.where({0}, {2}, {1})",
}


def lacking(body: Body) -> str | None:
    """The first thing in a plain body that the kernels cannot do, as in "lgamma" or "exp of complex64"."""
    return first_lacking(body, OPERATIONS, REAL_DTYPES)
