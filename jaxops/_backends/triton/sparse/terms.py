"""Triton functions that make terms of loaded factors, and reduce them. `RULE` is a `launches.Rule`."""

import hashlib
import inspect

import triton
import triton.language as tl

from jaxops._backends.triton import reductions
from jaxops._backends.triton.sparse import operations

# Triton's cache key covers the functions and the constants that a kernel names, but not what `getattr` finds.
TABLES = tl.constexpr(
    hashlib.sha256("".join(map(inspect.getsource, (operations, reductions))).encode()).hexdigest()
)


@triton.jit
def term_of(factors: tl.tuple, BODY: tl.constexpr) -> tl.tensor:
    """No function is handed all the values so far, since it would be compiled anew for each operation."""
    tl.static_assert(TABLES != "")
    values = ()  # type: tuple
    for at in tl.static_range(len(BODY)):
        if BODY[at].function == "operand":
            value = operations.convert_element_type(factors[BODY[at].number], BODY[at].dtype)
        elif BODY[at].function == "constant":
            value = operations.constant(BODY[at].number, BODY[at].dtype)
        elif BODY[at].function == "convert_element_type":
            value = operations.convert_element_type(values[BODY[at].arguments[0]], BODY[at].dtype)
        else:
            value = getattr(operations, BODY[at].function)(*[values[x] for x in BODY[at].arguments])
        values = values + (value,)  # noqa: RUF005  (Triton has no unpacking)
    return values[len(BODY) - 1]


@triton.jit
def joined(a: tl.tensor, b: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    return getattr(reductions, RULE.reduction)(a, b)


@triton.jit
def reduced(terms: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    """Along the last axis."""
    if RULE.reduction == "add":
        result = tl.sum(terms, -1)
    else:
        result = tl.min(terms, -1) if RULE.reduction == "min" else tl.max(terms, -1)
        if terms.dtype.is_floating():  # those two pass over NaN
            result += tl.sum(tl.where(terms != terms, terms, 0), -1)
    return result
