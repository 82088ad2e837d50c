"""A checkpoint policy that knows the contractions of jaxops."""

from typing import Any

import jax

from jaxops._ops.dense.primitive import einsum_p
from jaxops._ops.nest import sparse_p


def dots_saveable(primitive: Any, *avals: Any, **params: Any) -> bool:
    """`jax.checkpoint_policies.dots_saveable`, extended to `einsum` and `matmul`, with one-hots or without.

    >>> layer = jax.checkpoint(lambda x: jnp.sin(jaxops.matmul(x, x)), policy=jaxops.dots_saveable)
    >>> print(jax.grad(layer)(jnp.zeros(3)))
    [0. 0. 0.]
    """
    is_ours = primitive in (einsum_p, sparse_p)
    return is_ours or bool(jax.checkpoint_policies.dots_saveable(primitive, *avals, **params))
