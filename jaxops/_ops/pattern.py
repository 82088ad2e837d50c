"""The primitive `jaxops_pattern`: the coordinates of a sparse result, and how many there are."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import batching

from jaxops._core.operation import Operation
from jaxops._core.options import Options
from jaxops._core.primitive import bind, define_primitive
from jaxops._core.sharding import batched_sharding, is_sharded
from jaxops._ir.join import Pattern

pattern_p = define_primitive(Operation("pattern", "pattern", is_optional=True))


def _everywhere(array: jax.Array) -> jax.Array:
    """Places are numbered across all the entries, so each device needs them all."""
    return (
        jax.reshard(array, jax.typeof(array).sharding.update(spec=jax.P())) if is_sharded([array]) else array
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def find_places(spec: Pattern, options: Options, indices: Sequence[Any]) -> tuple[list[jax.Array], jax.Array]:
    """The coordinates along each axis, and the count. XLA cancels these slices against the concatenation."""
    flat = bind(pattern_p, list(map(_everywhere, indices)), spec, options)
    starts = (axis * spec.nse for axis in range(len(spec.axes)))
    return [lax.slice_in_dim(flat, start, start + spec.nse) for start in starts], flat[-1]


def _batch(axis_data: Any, operands: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    """Each member has its own number of pairs, so they take turns."""
    mapped = {at: jnp.moveaxis(operands[at], axis, 0) for at, axis in enumerate(axes) if axis is not None}
    if not mapped:
        return bind(pattern_p, operands, **params), None

    def of_member(own: dict[int, Any]) -> jax.Array:
        return bind(pattern_p, [*(dict(enumerate(operands)) | own).values()], **params)

    found = lax.map(of_member, jax.tree.map(_everywhere, mapped))
    if axis_data.explicit_mesh_axis:
        found = jax.reshard(found, batched_sharding(jax.typeof(found[0]).sharding, axis_data))
    return found, 0


batching.fancy_primitive_batchers[pattern_p] = _batch
