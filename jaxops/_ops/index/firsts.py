"""For each key along the last axis, where the first equal one is. A primitive, since `jet` cannot sort."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import batching, mlir, xla

from jaxops._compat.versions import Primitive
from jaxops._ops.index.keys import sort_keys

MOST_COMPARED = 64  # up to here, comparing all pairs takes fewer steps than a sort


def _first_with_key(keys: jax.Array) -> jax.Array:
    if keys.ndim > 1:
        return jax.vmap(_first_with_key)(keys)
    if keys.size <= MOST_COMPARED:
        return lax.argmax(keys[:, None] == keys, 1, jnp.int32)
    ordered, origin = sort_keys(keys)
    starts = lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1), lax.iota(jnp.int32, keys.size), 0))
    return jnp.zeros_like(origin).at[origin].set(origin[starts], unique_indices=True)


def _batch(_: Any, operands: Any, axes: Any) -> Any:
    if axes[0] is None:
        return first_with_key_p.bind(*operands), None
    return first_with_key_p.bind(jnp.moveaxis(operands[0], axes[0], 0)), 0


first_with_key_p = Primitive("jaxops_first_with_key")
first_with_key_p.def_impl(functools.partial(xla.apply_primitive, first_with_key_p))
first_with_key_p.def_abstract_eval(lambda keys: keys.update(dtype=jnp.dtype("int32")))
mlir.register_lowering(first_with_key_p, mlir.lower_fun(_first_with_key, multiple_results=False))
batching.fancy_primitive_batchers[first_with_key_p] = _batch
