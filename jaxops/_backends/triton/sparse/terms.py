"""Triton functions that make terms of loaded factors, and reduce them. `RULE` is a `launches.Rule`."""

import triton
import triton.language as tl

from jaxops._backends.triton import reductions
from jaxops._backends.triton.sparse import operations


@triton.jit
def term_of(factors: tl.tuple, BODY: tl.constexpr) -> tl.tensor:
    values = ()  # type: tuple
    for at in tl.static_range(len(BODY)):
        values = values + (_value(factors, values, BODY[at]),)  # noqa: RUF005  (Triton has no unpacking)
    return values[len(BODY) - 1]


@triton.jit
def _value(factors: tl.tuple, values: tl.tuple, OP: tl.constexpr) -> tl.tensor:
    if OP.function == "operand":
        value = factors[OP.number].to(OP.dtype)
    elif OP.function == "constant":
        value = tl.full((1,), OP.number, OP.dtype)
    elif OP.function == "convert_element_type":
        value = values[OP.arguments[0]].to(OP.dtype)
    elif len(OP.arguments) == 1:
        value = getattr(operations, OP.function)(values[OP.arguments[0]])
    elif len(OP.arguments) == 2:
        value = getattr(operations, OP.function)(values[OP.arguments[0]], values[OP.arguments[1]])
    else:
        value = getattr(operations, OP.function)(
            values[OP.arguments[0]], values[OP.arguments[1]], values[OP.arguments[2]]
        )
    return value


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
