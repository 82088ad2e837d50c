"""Lowering and `explain` agree on where operands come from, whatever surrounds them."""

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops._core import primitive
from jaxops._tools.explain import sites, target_of, trace
from tests.support.backends import abstract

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


def as_explained_and_lowered(fn, types, monkeypatch, **jit_options):
    jitted, lowered, choose = jax.jit(fn, **jit_options), [], primitive.choose
    explained = [site.decision.problem for site in sites(*trace(jitted, types), target_of("cpu"))]
    monkeypatch.setattr(primitive, "choose", lambda *asked: lowered.append(asked[1]) or choose(*asked))
    jitted.lower(*types)
    return explained, lowered


@pytest.mark.parametrize("name", PRODUCERS)
def test_both_see_the_same_producer(name, monkeypatch):
    produce, is_computed = PRODUCERS[name]

    def layer(x, w):
        return jaxops.einsum("ij,jk->ki", produce(x), w)

    for problems in as_explained_and_lowered(layer, (abstract((8, 8)), abstract((8, 3))), monkeypatch):
        assert problems[-1].computed == ({0} if is_computed else set())


def test_both_see_a_computed_cotangent(monkeypatch):
    gradient = jax.grad(lambda w, x: jnp.sin(jaxops.einsum("ij,jk->ki", x, w)).sum())
    for problems in as_explained_and_lowered(gradient, (abstract((8, 3)), abstract((8, 8))), monkeypatch):
        assert [problem.computed for problem in problems] == [set(), {0}]


@pytest.mark.parametrize("order", [1, -1])
def test_a_function_that_is_called_twice_is_lowered_as_explained(order):
    read = jax.jit(jaxops.gather)

    def both(x, ids):
        return [use() for use in (lambda: read(x, ids).sum(), lambda: read(x, ids + 1))[::order]]

    for count in (1 << 15, 1 << 18):
        types = abstract((1 << 15, 64)), abstract((count,), "int32")
        (explained,) = {step.backend for step in jaxops.explain(both, *types).operations}
        assert ("jaxops_llvm" in jax.jit(both).lower(*types).as_text()) == (explained == "llvm")
