"""Einsums with a function inside, which several test files share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.backends import assert_close
from tests.support.function_oracle import Layer, in_float64, padded_ids, with_gradients

_rng = np.random.default_rng(0)
# Over 12 edges a node, so that the value's pass also sums the derivatives for what lies as the result does.
SIZES = {"e": 96, "s": 6, "d": 6, "f": 4, "g": 3, "i": 5, "j": 14}
ENDS = padded_ids(_rng, 96, 6), padded_ids(_rng, 96, 6)
WIDE = SIZES | {"f": 16, "g": 32}  # a matrix then gets a step of its own
FEW = SIZES | {"e": 12}
FEW_ENDS = padded_ids(_rng, 12, 6), padded_ids(_rng, 12, 6)

GATED = Layer("es,ed,sf,df,sf->df", SIZES, lambda a, b, h: jax.nn.sigmoid(a + b) * h, ENDS)
SMOOTH = Layer("es,ed,sf,df->df", SIZES, lambda a, b: jnp.tanh(a * b + a), ENDS)
SPARSER = SMOOTH.but(sizes=FEW, indices=FEW_ENDS)
# The plan first counts the edges between each two nodes. Those from node 1 to node 2 are missing.
_SRC, _DST = padded_ids(_rng, 1500, 6), padded_ids(_rng, 1500, 6)
DENSE = SMOOTH.but(sizes=WIDE | {"e": 1500}, indices=(_SRC, np.where((_SRC == 1) & (_DST == 2), -1, _DST)))
PAIRS = Layer("if,jf->ij", SIZES, lambda x, y: abs(x - y))
LAYERS = {
    "gated": GATED,
    "few edges": GATED.but(sizes=FEW, indices=FEW_ENDS),
    "edge features": Layer("es,ed,sf,ef->df", SIZES, lambda h, e: jax.nn.relu(h + e) + e / 4, ENDS),
    "a result for each edge": Layer("es,ed,sf,df,f->e", FEW, lambda a, b, w: jnp.tanh(a + b) * w, FEW_ENDS),
    "then a matrix": Layer("es,ed,sf,df,fg->dg", WIDE, lambda a, b, w: jnp.tanh(a - b) * w, ENDS),
    "weighted edges": Layer("es,ed,e,sf->df", SIZES, lambda w, h: w * jnp.exp(h), ENDS),
    "an unread operand": Layer("es,ed,sf,dg->df", FEW, lambda a, _: jnp.sin(a), FEW_ENDS),
    "pairs": PAIRS,
    "pairs, then a matrix": Layer("if,jf,jg->ig", WIDE, lambda x, y, w: (x - y) ** 3 * w),
    "a kernel sum": Layer("i,j,j->i", SIZES, lambda x, y, w: jnp.exp(-((x - y) ** 2)) * w),
    "a diagonal and a scalar": Layer("jj,,ij->i", SIZES, lambda x, t, y: jnp.sin(x * t + y)),
    "one operand": Layer("ij->i", SIZES, jax.nn.softplus),
}
each_reduction = pytest.mark.parametrize("reduction", ["add", "mean", "max", "min", "logsumexp"])


def check(backend, layer, data, transform=with_gradients, **keywords):
    found = backend.run(transform(functools.partial(layer.ours, **keywords)), *data)
    expected = in_float64(transform(layer.plain), *data)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(expected))
    assert_close(found, expected)


def steps_of(function, *data):
    return jaxops.explain(function, *data).operations


def steeper(factor):
    @jax.custom_jvp
    def sine(x):
        return jnp.sin(x)

    sine.defjvp(lambda x, moves: (sine(*x), factor * jnp.cos(*x) * moves[0]))
    return sine


def clipping(limit):
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -limit, limit),))
    return clipped


def loss_of(function):
    return lambda *data: sum(jnp.sum(jnp.sin(x)) for x in jax.tree.leaves(function(*data)))


def gradient_of(function):
    return lambda *data: jax.grad(loss_of(function), range(len(data)))(*data)
