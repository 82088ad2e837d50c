"""Row ids from row pointers, in jax.lax."""

import jax
import jax.numpy as jnp

from jaxops._core.operation import Problem
from jaxops._ops.pointers import RowIds


def row_ids(problem: Problem[RowIds], pointers: jax.Array) -> jax.Array:
    def of_one_matrix(pointers: jax.Array) -> jax.Array:
        starts = jnp.zeros(problem.spec.entries, pointers.dtype)
        return jnp.cumsum(starts.at[jnp.maximum(pointers, 0)].add(1, mode="drop"), dtype=pointers.dtype) - 1

    return jnp.vectorize(of_one_matrix, signature="(p)->(e)")(pointers)
