"""Triton's table of the operations of a body. A name that Python reserves has `_` after it."""

import triton
import triton.language as tl


@triton.jit
def add(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x + y


@triton.jit
def sub(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x - y


@triton.jit
def mul(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x * y


@triton.jit
def div(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x / y


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x)


@triton.jit
def eq(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x == y


@triton.jit
def ne(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x != y


@triton.jit
def lt(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x < y


@triton.jit
def and_(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x & y


@triton.jit
def or_(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x | y


@triton.jit
def not_(x: tl.tensor) -> tl.tensor:
    return ~x


@triton.jit
def select_n(holds: tl.tensor, otherwise: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.where(holds, chosen, otherwise)
