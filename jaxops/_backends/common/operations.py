"""Find what a backend's table of operations lacks for a body."""

from collections.abc import Collection

from jaxops._ir.body import CAST, CONSTANT, OPERAND, STACK, Body

_INTEGERS = tuple(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))
REAL_DTYPES = ("bool", *_INTEGERS, "float32", "float64")
_OF_COMPLEX = (OPERAND, CONSTANT, STACK, "add", "sub", "mul", "neg", "multiply_add", "select_n")


def first_lacking(body: Body, names: Collection[str], dtypes: Collection[str]) -> str | None:
    """The first operation that is not among `names`, or that takes or gives what the kernels do not hold."""
    for op in body.ops:
        taken = [body.ops[at].dtype for at in op.arguments]
        if op.name not in names and op.name not in (OPERAND, CONSTANT, CAST, STACK):
            return op.name
        for dtype in (*taken, op.dtype):
            if dtype not in dtypes or (dtype.startswith("complex") and op.name not in _OF_COMPLEX):
                return f"cast from {taken[0]} to {op.dtype}" if op.name == CAST else f"{op.name} of {dtype}"
        if op.name == "select_n" and (len(taken) != 3 or taken[0] != "bool"):
            return "select_n by an integer"
        if op.name == "pow" and op.dtype in _INTEGERS:
            return f"pow of {op.dtype}"
    return None
