"""The order of a one-hot's entries: find it, or check one that is claimed."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.sharding import vary_together
from jaxops._ops.index.keys import ascending, sort_keys


def _positions(indices: jax.Array) -> jax.Array:
    return lax.iota(jnp.int32, indices.size).reshape(indices.shape)


@jax.jit
def sorting_order(indices: jax.Array) -> jax.Array:
    return sort_keys(indices.ravel())[1].reshape(indices.shape)


def _sorts(order: jax.Array, indices: jax.Array) -> jax.Array:
    """Equal indices must keep their order, which also rules out an entry that is named twice."""
    order = order.ravel()
    keys = indices.ravel().at[order].get(mode="clip")
    follows = (keys[:-1] < keys[1:]) | ((keys[:-1] == keys[1:]) & (order[:-1] < order[1:]))
    return follows.all() & ((order >= 0) & (order < indices.size)).all()


@jax.jit(static_argnums=1)
def true_order(indices: jax.Array, classes: Any, claimed: jax.Array | None) -> jax.Array:
    """The `claimed` order if it holds, for one pass over the indices. None claims that they are sorted."""
    if indices.size == 0:
        return _positions(indices)
    if claimed is None:
        keys = ascending(indices, classes).ravel()
        claimed, holds = _positions(indices), (keys[:-1] <= keys[1:]).all()
    else:
        holds = _sorts(claimed := claimed.astype(jnp.int32), indices)
    claimed, holds, _ = vary_together([claimed, holds, indices])

    def sort(state: Any) -> Any:
        return tuple(vary_together([sorting_order(indices), jnp.array(True), *state])[:2])

    # Under vmap a cond would always sort. This does only if some member needs it.
    return lax.while_loop(lambda state: ~state[1], sort, (claimed, holds))[0]
