"""The primitive `jaxops_unless_finite`: a `cond` on the data of a linear map, hidden from transformations.

A plain `cond` would keep the map from being transposed, and under `vmap` would run both branches.
Its operands are the quick result, the data, and what else the map depends on.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching, mlir

from jaxops._compat.versions import Primitive

unless_finite_p = Primitive("jaxops_unless_finite")
Map = Callable[[Any, Any], jax.Array]


def unless_finite(quick: Map, redo: Map, data: Any, source: Any) -> jax.Array:
    """`quick(data, source)` if the data are all finite, and else `redo`. Both are linear in the data."""
    return unless_finite_p.bind(quick(data, source), data, source, quick=quick, redo=redo)


def _eagerly(value: Any, data: Any, source: Any, *, quick: Map, redo: Map) -> jax.Array:
    return value if jnp.isfinite(data).all() else redo(data, source)


def _staged(value: Any, data: Any, source: Any, *, quick: Map, redo: Map) -> jax.Array:
    return lax.cond(jnp.isfinite(data).all(), lambda *_: value, redo, data, source)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **maps: Map) -> Any:
    bind = functools.partial(unless_finite_p.bind, **maps)
    return bind(*primals), bind(*map(ad.instantiate_zeros, tangents[:2]), primals[2])


def _transpose(cotangent: Any, _: Any, data: Any, source: Any, *, quick: Map, redo: Map) -> list[Any]:
    def transposed(linear: Map) -> Map:
        return lambda y, source: jax.linear_transpose(lambda x: linear(x, source), data.aval)(y)[0]

    if type(cotangent) is ad.Zero:
        return [None] * 3
    return [None, unless_finite(transposed(quick), transposed(redo), cotangent, source), None]


def _batched(operands: Sequence[Any], axes: Sequence[int | None], **maps: Map) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
    maps = {name: jax.vmap(each, tuple(axes[1:]), axis_size=size) for name, each in maps.items()}
    return unless_finite_p.bind(batching.bdim_at_front(operands[0], axes[0], size), *operands[1:], **maps), 0


unless_finite_p.def_impl(_eagerly)
unless_finite_p.def_abstract_eval(lambda value, *_, **maps: value)
mlir.register_lowering(unless_finite_p, mlir.lower_fun(_staged, multiple_results=False))
ad.primitive_jvps[unless_finite_p] = _jvp
ad.primitive_transposes[unless_finite_p] = _transpose
batching.primitive_batchers[unless_finite_p] = _batched
