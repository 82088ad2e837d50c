"""Lowering and `explain` agree on which operands are computed, and so would have to be stored."""

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops._core import primitive
from jaxops._tools.explain import sites, target_of, trace
from tests.backends import abstract

IDS = jnp.arange(8)
PRODUCERS = {
    "argument": (lambda x: x, False),
    "reshape": (lambda x: x.reshape(4, 16).reshape(8, 8), False),
    "matmul": (lambda x: x @ x, False),
    "einsum": (lambda x: jaxops.einsum("ij,jk->ki", x, x, alpha=2.0), False),
    "segments": (lambda x: jaxops.segment_sum(x, IDS, 8), False),
    "loop": (lambda x: jax.lax.fori_loop(0, 3, lambda _, x: x * x, x), False),
    "barrier": (lambda x: jax.lax.optimization_barrier(2 * x), False),
    "arithmetic": (lambda x: 2 * x + 1, True),
    "reshaped arithmetic": (lambda x: (2 * x.ravel()).reshape(8, 8), True),
    "relu": (jax.nn.relu, True),
    "transpose": (lambda x: x.T, True),
    "gather": (lambda x: jaxops.gather(x, IDS), True),
    "indexing": (lambda x: x[IDS], True),
}


@pytest.mark.parametrize("name", PRODUCERS)
def test_both_see_the_same(name, monkeypatch):
    produce, is_computed = PRODUCERS[name]

    def layer(x, w):
        return jaxops.einsum("ij,jk->ki", produce(x), w)

    types = abstract((8, 8)), abstract((8, 3))
    *_, explained = sites(*trace(layer, types), target_of("H100"))
    lowered, choose = [], primitive.choose
    monkeypatch.setattr(primitive, "choose", lambda *asked: lowered.append(asked[1]) or choose(*asked))
    jax.jit(layer).lower(*types)
    assert explained.decision.problem.computed == lowered[-1].computed == ({0} if is_computed else set())
