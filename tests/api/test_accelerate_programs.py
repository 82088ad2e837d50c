"""Random programs mean the same with and without `accelerate`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.random_programs import Program


def orders(function, floats, indices):
    """The value, a gradient, and the gradient of a function of that gradient."""

    def loss(floats):
        result = function(floats, indices)
        return (jnp.sin(result) * np.cos(np.arange(result.size)).reshape(result.shape)).sum()

    def of_gradient(floats):
        gradient = jax.grad(loss)(floats)
        return sum(jnp.sin(x).sum() for x in gradient.values()), gradient

    second, first = jax.grad(of_gradient, has_aux=True)(floats)
    return function(floats, indices), first, second


def runs_on(name):
    def check(program):
        explained = jaxops.explain(jaxops.accelerate(program.function), program.floats, program.indices)
        return name in {operation.backend for operation in explained.operations}

    return check


def assert_same(found, expected):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        scale = max(np.abs(np.nan_to_num(theirs, posinf=0, neginf=0)).max(), 1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-9 * scale)


@pytest.mark.backends("xla", "llvm")
@pytest.mark.parametrize("seed", range(70))
@pytest.mark.sample(3, llvm=1)
def test_values_and_two_orders_of_derivative_agree(backend, seed, x64):
    with backend.options():
        program = next(filter(runs_on(backend.name), map(Program, range(100 * seed, 100 * seed + 10))))
        arguments = program.floats, program.indices
        found = jax.jit(lambda *x: orders(jaxops.accelerate(program.function), *x))(*arguments)
    expected = jax.jit(lambda *x: orders(Program(program.seed, stores_scores=True).function, *x))(*arguments)
    assert_same(found, expected)
