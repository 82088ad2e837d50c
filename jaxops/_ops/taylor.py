"""Rules for `jax.experimental.jet`, which carries the coefficients of a Taylor series through a function.

One rule, built from JVPs, is right for every primitive that has those. Its cost is exponential in the order,
so linear and multilinear operations take a shorter way.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import jet

from jaxops._compat.versions import Primitive, remat_p
from jaxops._core.arrays import cast
from jaxops._ir.body import OPERAND
from jaxops._ir.nest import Nest
from jaxops._ir.reductions import ADD, MAX, MIN, UPDATE
from jaxops._ops.check import check_p
from jaxops._ops.dense.primitive import einsum_p, unfused
from jaxops._ops.dense.unary import unary_p
from jaxops._ops.index.compact import put_back_p, take_out_p
from jaxops._ops.index.others import others_p
from jaxops._ops.index.primitive import gather_p, scatter_p
from jaxops._ops.index.softmax import softmax_p
from jaxops._ops.nest import sparse_p
from jaxops._ops.pattern import pattern_p
from jaxops._ops.pointers import row_ids_p
from jaxops._ops.replan import replan_p
from jaxops._ops.tangents import with_tangent_p
from jaxops._ops.unless_finite import unless_finite_p

_LINEAR = (unary_p, unless_finite_p, take_out_p, put_back_p)
_OF_INTEGERS = (check_p, pattern_p, row_ids_p)
Function = Callable[..., jax.Array]
Series = Sequence[Any]  # x(t) = series[0] + series[1] t + series[2] t^2 + ...


def _is_smooth(value: Any) -> bool:
    return jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact)


def _by_derivatives(function: Function, *operands: Series) -> Series:
    """y[k] = (d/dt)^k f(x(t)) / k! at t = 0."""

    def at(t: jax.Array) -> list[jax.Array]:
        def horner(total: Any, term: Any) -> jax.Array:
            return total * cast(t, total.dtype) + term

        return [function(*(functools.reduce(horner, x[::-1]) for x in operands))]

    def one_more(derivatives: Callable[..., Any], k: int, t: jax.Array) -> list[Any]:
        values, tangents = jax.jvp(derivatives, [t], [jnp.ones_like(t)])
        return [
            *values,
            jax.tree.map(
                lambda y, dy: dy / k if _is_smooth(y) else jnp.zeros_like(y), values[0], tangents[-1]
            ),
        ]

    derivatives: Callable[..., Any] = at
    for k in range(1, len(operands[0])):
        derivatives = functools.partial(one_more, derivatives, k)
    return derivatives(jnp.zeros(()))


def _piecewise_linear(function: Function, *operands: Series) -> Series:
    """y[k] = f'(x[0]) x[k]."""
    values, *orders = zip(*operands)
    value, derivative = jax.linearize(function, *values)
    return [value, *(derivative(*terms) for terms in orders)]


def _multilinear(function: Function, *operands: Series) -> Series:
    """y[k] = the sum of f(a[i], b[j], ...) over i + j + ... = k."""
    parts: list[list[jax.Array]] = [[] for _ in operands[0]]
    for orders in itertools.product(range(len(parts)), repeat=len(operands)):
        if sum(orders) < len(parts):
            parts[sum(orders)].append(function(*(x[order] for x, order in zip(operands, orders))))
    return [functools.reduce(operator.add, each) for each in parts]


def _method(primitive: Primitive, spec: Any) -> Callable[..., Series]:
    if primitive is einsum_p or (primitive is sparse_p and spec.is_product):
        return _multilinear
    if primitive in _LINEAR:
        return _piecewise_linear
    only_adds = isinstance(spec, Nest) and all(op.name in (OPERAND, "add") for op in spec.body.ops)
    return _piecewise_linear if only_adds and spec.reduction in (UPDATE, ADD, MIN, MAX) else _by_derivatives


def _rule(primitive: Primitive, primals: Sequence[Any], series: Sequence[Any], **params: Any) -> Any:
    moving = [at for at, x in enumerate(primals) if _is_smooth(x)]

    def function(*values: Any) -> jax.Array:
        return primitive.bind(*(dict(enumerate(primals)) | dict(zip(moving, values))).values(), **params)

    types = jax.tree.leaves(primitive.abstract_eval(*map(jax.typeof, primals), **params)[0])
    if not moving or not any(jnp.issubdtype(each.dtype, jnp.inexact) for each in types):
        still = [jet.zero_series] * len(types) if primitive.multiple_results else jet.zero_series
        return primitive.bind(*primals, **params), still
    # jet divides by factorials in float32, which may have promoted a term.
    arrays = {at: jnp.asarray(primals[at]) for at in moving}
    operands = [[x, *(cast(jnp.asarray(term), x.dtype) for term in series[at])] for at, x in arrays.items()]
    value, *terms = _method(primitive, params.get("spec"))(function, *operands)
    return value, list(map(list, zip(*terms))) if primitive.multiple_results else terms


def _einsum_rule(primals: Sequence[Any], series: Sequence[Any], /, *, spec: Any, **params: Any) -> Any:
    if not spec.has_epilogue:
        return _rule(einsum_p, primals, series, spec=spec, **params)
    return jet.jet2(functools.partial(unfused, spec=spec, **params), primals, series)


_rules: dict[Any, Any] = jet.jet_rules
for _primitive in (*_LINEAR, *_OF_INTEGERS, gather_p, scatter_p, others_p, softmax_p, sparse_p):
    _rules[_primitive] = functools.partial(_rule, _primitive)
_rules[einsum_p] = _einsum_rule
_rules[replan_p] = lambda primals, series, **_: (primals[0], series[0])
_rules[with_tangent_p] = lambda primals, series: (primals[0], [cast(x, primals[0].dtype) for x in series[1]])
# A sliced plan is a loop of checkpoints, for which jet has no rules of its own.
for _primitive in (jax.lax.scan_p, remat_p):
    _rules.setdefault(_primitive, functools.partial(_rule, _primitive))
