"""Lowering and `explain` agree on where operands come from, and on what becomes of a result."""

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


CONSUMERS = {
    "result": (lambda read, x: read(), [Fate.STORED]),
    "matmul": (lambda read, x: read().reshape(16, 4) @ x[:4], [Fate.STORED]),
    "result of an inner jit": (lambda read, x: jax.jit(read)(), [Fate.STORED]),
    "scaled": (lambda read, x: jax.nn.relu(x[:, :1] * read()), [Fate.OVERWRITTEN]),
    "two meet": (lambda read, x: read() - read(), [Fate.OVERWRITTEN, Fate.UNKNOWN]),
    "summed": (lambda read, x: (2 * read()).sum(), [Fate.UNKNOWN]),
    "summed outside its jit": (lambda read, x: jax.jit(read)().sum(), [Fate.UNKNOWN]),
    "sliced": (lambda read, x: read()[:2], [Fate.UNKNOWN]),
}


@pytest.mark.values
@pytest.mark.parametrize("name", CONSUMERS)
def test_both_see_the_same_fate(name, monkeypatch):
    consume, fates = CONSUMERS[name]

    def layer(x):
        return consume(lambda: jaxops.gather(x, IDS), x)

    for problems in as_explained_and_lowered(layer, [abstract((8, 8))], monkeypatch):
        assert [problem.fate for problem in problems] == fates


@pytest.mark.parametrize(("scale", "donated", "is_read_only"), [(1, (), True), (1, 0, False), (2, (), False)])
def test_both_see_what_may_be_overwritten(scale, donated, is_read_only, monkeypatch):
    def update(x):
        return jaxops.scatter(x if scale == 1 else scale * x, IDS, 1.0)

    for (problem,) in as_explained_and_lowered(
        update, [abstract((8, 8))], monkeypatch, donate_argnums=donated
    ):
        assert (0 in problem.read_only) == is_read_only
