"""Finish a nest whose terms are spread over devices, each of which has reduced its own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.sharding import MeshAxes, on_first_shard
from jaxops._ir.addressing import PAIR
from jaxops._ir.nest import Nest
from jaxops._ir.reductions import ADD, EXP, MAX, MIN, Reduction
from jaxops._ops.index.exponentials import weight_against


def _extreme_across(part: jax.Array, axes: MeshAxes, reduction: Reduction) -> jax.Array:
    extreme = {MIN: lax.pmin, MAX: lax.pmax}[reduction](part, axes)
    if not jnp.issubdtype(part.dtype, jnp.floating):
        return extreme
    # Collectives promise nothing about NaN.
    return jnp.where(lax.pmax(jnp.isnan(part).astype(jnp.uint8), axes), jnp.nan, extreme)


def join_shards(spec: Nest, axes: MeshAxes, run: Callable[..., jax.Array], *shards: Any) -> jax.Array:
    if spec.reduction is ADD:
        return lax.psum(
            run(*shards) if spec.is_blank else run(on_first_shard(shards[0], axes), *shards[1:]), axes
        )
    if spec.reduction is not EXP:
        return _extreme_across(run(*shards), axes, spec.reduction)
    axis = spec.output.index(PAIR)
    own, total = jnp.unstack(run(*shards), axis=axis)
    highest = _extreme_across(own, axes, MAX)
    total = lax.psum(jnp.where(own == -jnp.inf, 0, total * weight_against(own, highest)), axes)
    return jnp.stack([highest, total], axis)
