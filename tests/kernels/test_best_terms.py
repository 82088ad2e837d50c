"""The gradient of an extreme finds its terms again, though another backend rounds them otherwise."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest

from jaxops._core import primitive
from tests.support.backends import Backend, assert_close
from tests.support.function_oracle import Layer, in_float64, with_gradients


@pytest.mark.sample(1)
@pytest.mark.parametrize("forward", ["xla", "llvm"])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a * b + a,
        lambda a, b: jnp.tanh(a / 2) * jnp.exp(b) - a,
        lambda a, b: jax.nn.gelu(a + b + 3),
        lambda a, b: (a + 0.1) + (b + 0.7) / 3,
    ],
)
def test_the_gradient_of_a_maximum_finds_its_term_on_another_backend(rng, monkeypatch, function, forward):
    Backend.or_skip("llvm")
    layer = Layer("if,jf->ij", {"i": 24, "j": 24, "f": 9}, function, reduction="max")
    data, choose = layer.data(rng), primitive.choose
    used = set()

    def crossed(operation, problem, options, *rest):
        backend = forward if problem.spec.reduction.compares else {"xla": "llvm", "llvm": "xla"}[forward]
        used.add(
            (
                choice := choose(operation, problem, dataclasses.replace(options, backend=backend), *rest)
            ).backend
        )
        return choice

    monkeypatch.setattr(primitive, "choose", crossed)
    jax.config.update("jax_disable_most_optimizations", False)  # XLA then fuses multiplications and additions
    found = jax.jit(with_gradients(functools.partial(layer.ours, deterministic=True)))(*data)
    assert used == {"xla", "llvm"}
    assert_close(found, in_float64(with_gradients(layer.plain), *data))
