"""The primitive `jaxops_with_tangent_of`. Unlike a custom JVP, it is plain data, and `jet` obeys it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

from jaxops._compat.versions import Primitive
from jaxops._core.arrays import cast
from jaxops._core.sharding import vary_together

with_tangent_p = Primitive("jaxops_with_tangent_of")


def with_tangent_of(value: Any, moving: Any) -> jax.Array:
    """`value`, which changes as `moving` does. That may have another dtype, and its value is not read."""
    return with_tangent_p.bind(*vary_together(jnp.broadcast_arrays(value, moving)))


def no_tangent(array: Any) -> ad.Zero:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def _jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    result = with_tangent_p.bind(*primals)
    return result, no_tangent(result) if type(tangents[1]) is ad.Zero else cast(tangents[1], result.dtype)


with_tangent_p.def_impl(lambda value, moving: value)
with_tangent_p.def_abstract_eval(lambda value, moving: value)
mlir.register_lowering(with_tangent_p, lambda ctx, value, moving: [value])
ad.primitive_jvps[with_tangent_p] = _jvp
batching.defbroadcasting(with_tangent_p)
