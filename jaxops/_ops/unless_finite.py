"""The primitive `jaxops_unless_finite`: a `cond` on the data of a linear map, hidden from transformations.

A plain `cond` would keep the map from being transposed, and under `vmap` would run both branches.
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
Redo = Callable[..., jax.Array]


def unless_finite(moving: jax.Array, value: jax.Array, redo: Redo, data: Any, *rest: Any) -> jax.Array:
    """`value` if `data` are all finite, and else `redo(data, *rest)`.

    The result has the type of `moving`, and changes as that does. Its value is not read.
    """
    return unless_finite_p.bind(moving, value, data, *rest, redo=redo)


def _eagerly(moving: Any, value: Any, *operands: Any, redo: Redo) -> jax.Array:
    return value if jnp.isfinite(operands[0]).all() else redo(*operands)


def _staged(moving: Any, value: Any, *operands: Any, redo: Redo) -> jax.Array:
    return lax.cond(jnp.isfinite(operands[0]).all(), lambda *_: value, redo, *operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, redo: Redo) -> Any:
    return unless_finite_p.bind(*primals, redo=redo), tangents[0]


def _transpose(cotangent: Any, moving: Any, *others: Any, redo: Redo) -> list[Any]:
    return [cotangent, *[None] * len(others)]


def _batched(operands: Sequence[Any], axes: Sequence[int | None], *, redo: Redo) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
    moving, value = map(functools.partial(batching.bdim_at_front, size=size), operands[:2], axes[:2])
    each = jax.vmap(redo, tuple(axes[2:]), axis_size=size)
    return unless_finite(moving, value, each, *operands[2:]), 0


unless_finite_p.def_impl(_eagerly)
unless_finite_p.def_abstract_eval(lambda moving, *_, redo: moving)
mlir.register_lowering(unless_finite_p, mlir.lower_fun(_staged, multiple_results=False))
ad.primitive_jvps[unless_finite_p] = _jvp
ad.primitive_transposes[unless_finite_p] = _transpose
batching.primitive_batchers[unless_finite_p] = _batched
