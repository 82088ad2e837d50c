"""`accelerate` is right where it stops following a value back."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops._rewrite.pull import MOST_DEPTH
from tests.support.backends import assert_close

IDS, TABLE = np.arange(24, dtype="int32") % 5, np.arange(1, 11, dtype="float32").reshape(5, 2) / 4


def _far_from_a_softmax(x):
    """The last einsum reaches just as far as the gathered maximum, and that of the sums goes through it."""
    scores, ids = x[IDS, 0] * np.arange(24), jnp.asarray(IDS)
    weights = jnp.exp(scores - jax.ops.segment_max(scores, ids, 5)[ids])
    shares = weights / jax.ops.segment_sum(weights, ids, 5)[ids]
    return jax.ops.segment_sum(
        functools.reduce(lambda y, _: -y, range(MOST_DEPTH - 5), shares * x[ids, 1]), ids[::-1], 5
    )


def test_a_softmax_at_the_limit_keeps_its_value_and_gradient():
    def both(function):
        return jax.jit(lambda x: (function(x), jax.grad(lambda x: function(x).sum())(x)))(TABLE)

    with jaxops.options(backend="xla"):
        found = both(jaxops.accelerate(_far_from_a_softmax))
    assert_close(found, both(_far_from_a_softmax))
