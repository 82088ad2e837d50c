"""A softmax's weights in jax.lax."""

import jax
import jax.numpy as jnp

from jaxops._backends.xla.rows import gather
from jaxops._core.arrays import align, cast
from jaxops._core.operation import Problem
from jaxops._ops.index.exponentials import finite_below, shifted_exp
from jaxops._ops.index.keys import clamped, is_inside
from jaxops._ops.index.softmax import Softmax
from jaxops._ops.index.spec import Gather


def softmax(problem: Problem[Softmax], state: jax.Array, values: jax.Array, *indices: jax.Array) -> jax.Array:
    spec, (highest, total) = problem.spec, jnp.unstack(state)
    addressing, inside = clamped(spec.addressing, highest.shape, indices)

    def read(x: jax.Array) -> jax.Array:
        return gather(problem.part(Gather(addressing), (x, *inside)), x, *inside)

    weights = shifted_exp(
        align(cast(values, state.dtype), spec.values, spec.output), read(finite_below(highest))
    )
    scale = 1 / jnp.where(highest == -jnp.inf, 1, total)
    if (
        problem.platform == "cpu"
    ):  # XLA would repeat the division for each entry; on a GPU that saves a launch
        scale = jax.lax.optimization_barrier(scale)
    is_live = is_inside(spec.addressing, highest.shape, indices, spec.output)
    return cast(jnp.where(is_live, weights * read(scale), 0), values.dtype)
