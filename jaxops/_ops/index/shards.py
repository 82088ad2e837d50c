"""Finish a scatter whose entries are spread over devices, each of which has reduced its own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.reductions import ADD, EXP, MAX, MIN, Reduction
from jaxops._core.sharding import MeshAxes, on_first_shard
from jaxops._ops.index.exponentials import shifted_exp
from jaxops._ops.index.spec import PAIR, Scatter


def extreme_across(part: jax.Array, axes: MeshAxes, reduction: Reduction) -> jax.Array:
    extreme = {MIN: lax.pmin, MAX: lax.pmax}[reduction](part, axes)
    if not jnp.issubdtype(part.dtype, jnp.floating):
        return extreme
    # Collectives promise nothing about NaN.
    return jnp.where(lax.pmax(jnp.isnan(part).astype(jnp.uint8), axes), jnp.nan, extreme)


def scatter_across(spec: Scatter, axes: MeshAxes, run: Callable[..., jax.Array], x: Any, *rest: Any) -> Any:
    if spec.reduction is ADD:
        return lax.psum(run(x if spec.blank else on_first_shard(x, axes), *rest), axes)
    if spec.reduction is not EXP:
        return extreme_across(run(x, *rest), axes, spec.reduction)
    axis = spec.output.index(PAIR)
    own, total = jnp.unstack(run(x, *rest), axis=axis)
    highest = extreme_across(own, axes, MAX)
    total = lax.psum(jnp.where(own == -jnp.inf, 0, total * shifted_exp(own, highest)), axes)
    return jnp.stack([highest, total], axis)
