"""What the module `operations` has, for those who must know without importing Triton."""

from jaxops._backends.common.operations import REAL_DTYPES, first_lacking
from jaxops._ir.body import Body

NAMES = frozenset(
    (
        *("add", "sub", "mul", "multiply_add", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp"),
        *("floor", "ceil", "round_to_even", "round_away", "round_to_bfloat16", "round_to_float16"),
        *("sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log1p", "pow"),
        *("logistic", "tanh", "erf", "erfc", "sin", "cos", "tan", "atan2"),
        *("closest_exp", "float_as_bits", "bits_as_float"),
        *("is_finite", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "select_n"),
    )
)


def lacking(body: Body) -> str | None:
    """The first thing in a plain body that the kernels cannot do, as in "lgamma" or "exp of complex64"."""
    return first_lacking(body, NAMES, REAL_DTYPES)
