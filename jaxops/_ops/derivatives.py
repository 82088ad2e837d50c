"""The derivatives of a body, which JAX takes of it as a function of scalars."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._ir.body import OPERAND, Body, constant
from jaxops._ops.formulas import results_of
from jaxops._ops.tracing import traced


def _dtypes(body: Body, positions: Sequence[int]) -> list[Any]:
    return [body.operands.get(at, body.dtype) for at in positions]


def _smooth(body: Body, positions: Sequence[int]) -> list[int]:
    return [at for at in positions if jnp.issubdtype(body.operands.get(at, bool), jnp.inexact)]


def _along(body: Body, factors: Sequence[Any], moving: Sequence[int]) -> Callable[..., list[jax.Array]]:
    """The body as a function of some of its factors."""
    return lambda *own: results_of(body, [*(dict(enumerate(factors)) | dict(zip(moving, own))).values()])


@functools.lru_cache(1024)
def value_under_jvp(body: Body, moving: tuple[int, ...], count: int) -> Body:
    """A custom rule also gives the value, and JAX takes any further derivative of that."""
    if guard := body.guarded():
        return value_under_jvp(guard[1], moving, count).where(guard[0])
    read = _smooth(body, moving)

    def value(*given: Any) -> Any:
        own = [given[at] for at in read]
        return jax.jvp(_along(body, given, read), own, own)[0]

    is_custom = any(op.name.startswith("custom_") for op in body.ops)
    return traced(value, _dtypes(body, range(count))) if is_custom and read else body


@functools.lru_cache(1024)
def tangent(body: Body, moving: tuple[int, ...], count: int) -> Body | None:
    """Of `count` factors, and then of a tangent for each that is `moving`. None if it is always 0."""
    if guard := body.guarded():
        inner = tangent(guard[1], moving, count)
        return inner and inner.where(guard[0])
    read = _smooth(body, moving)

    def pushed(*given: Any) -> Any:
        tangents = [given[count + moving.index(at)] for at in read]
        return jax.jvp(_along(body, given, read), [given[at] for at in read], tangents)[1]

    found = traced(pushed, _dtypes(body, [*range(count), *moving])) if read else None
    return found if found and max(found.operands, default=0) >= count else None


def slope(body: Body, moving: int, count: int) -> Body | None:
    """The partial derivative for one real factor. None if it is always 0."""
    if not (moved := tangent(body, (moving,), count)):
        return None
    return Body.of(
        moved.ops, change=lambda op: constant(1, op.dtype) if (op.name, op.value) == (OPERAND, count) else op
    )


@functools.lru_cache(1024)
def transposed(body: Body, linear: tuple[int, ...], count: int) -> Body:
    """The cotangents of the `linear` factors: of `count` factors, and then of each result's cotangent."""
    if guard := body.guarded():
        return transposed(guard[1], linear, count).where(guard[0])

    def pulled(*given: Any) -> Any:
        return jax.linear_transpose(_along(body, given, linear), *(given[at] for at in linear))(
            [*given[count:]]
        )

    return traced(pulled, [*_dtypes(body, range(count)), *[body.dtype] * len(body.results)])
