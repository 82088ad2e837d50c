import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.backends import assert_close, normal
from tests.support.index_oracle import numerical_gradient
from tests.support.segment_oracle import ORACLES, oracle, segment

NAMES = [*ORACLES, "softmax"]


# Long enough for runs to cross tiles, programs and launches.
@pytest.mark.sample(9, triton=6)
@pytest.mark.parametrize(
    ("rows", "trailing", "is_sorted"), [(700, (), True), (300, (3,), False), (140, (2, 20), True)]
)
@pytest.mark.parametrize("name", NAMES)
def test_segments(backend, rng, name, rows, trailing, is_sorted):
    ids = rng.choice([-1, 0, 2, 3, 4, 6, 7], rows, p=[0.02, 0.02, 0.7, 0.02, 0.2, 0.02, 0.02])
    ids = np.sort(ids) if is_sorted else ids
    data = 1 + normal(rng, (rows, *trailing)).round(1) / 16  # rounded, for ties
    data[(ids < 0) | (ids > 6)] = np.nan
    found = backend.run(segment(name, 7, indices_are_sorted=is_sorted), data, ids)
    assert_close(found, oracle(name, data, ids, 7))


@pytest.mark.sample(3, xla=6)
@pytest.mark.parametrize("name", NAMES)
def test_segments_under_vmap(backend, rng, name):
    data, ids = normal(rng, (3, 9, 2)), np.sort(rng.integers(-1, 5, (3, 9)))
    found = backend.run(jax.vmap(segment(name, 4, indices_are_sorted=True)), data, ids)
    assert_close(found, np.stack([oracle(name, *member, 4) for member in zip(data, ids)]))


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *itertools.product(["sum", "prod", "min", "max"], ["float32", "int8", "uint32"]),
        ("min", "bool"),
        ("max", "bool"),
    ],
)
def test_drop_ins_for_jax_ops(rng, name, dtype):
    data, ids = normal(rng, (6, 2), dtype), np.array([3, 0, 0, -1, 3, 1])
    for arguments in [(), (2,), (3, False, False, None, "clip"), (5, False, False, 2)]:
        ours = getattr(jaxops, f"segment_{name}")(data, ids, *arguments)
        theirs = getattr(jax.ops, f"segment_{name}")(data, ids, *arguments)
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs)


def test_a_sum_of_bools_is_or_and_a_product_is_and():
    data, ids = np.array([True, True, True, False]), np.array([0, 0, 1, 1])
    assert jaxops.segment_sum(data, ids, 3).tolist() == [True, True, False]
    assert jaxops.segment_prod(data, ids, 3).tolist() == [True, False, True]


@pytest.mark.parametrize("name", NAMES)
def test_no_rows(name):
    data, ids = np.zeros((0, 2), "float32"), np.zeros(0, int)
    assert_close(segment(name, 2)(data, ids), oracle(name, data, ids, 2))
    assert segment(name, None)(data, ids).shape == (0, 2)


@pytest.mark.sample(1, xla=2)
@pytest.mark.parametrize("name", ["mean", "logsumexp", "softmax"])
def test_derivatives(backend, rng, x64, name):
    data, ids = normal(rng, 6, "float64"), np.array([1, 0, 1, 5, 1, 0])
    gradient = functools.partial(numerical_gradient, lambda x: np.sin(oracle(name, x, ids, 2)).sum())

    def ours(x):
        return jnp.sin(segment(name, 2)(x, ids)).sum()

    found = backend.run(lambda x: (jax.grad(ours)(x), jax.hessian(ours)(x)), data)
    assert_close(found[0], gradient(data), 1e-8)
    assert_close(found[1], numerical_gradient(gradient, data, 1e-4), 1e-5)


def test_softmax_at_the_extremes(backend):
    data = np.array([-np.inf, -np.inf, -1e30, -1e30, 1e4, -np.inf, np.nan], "float32")
    ids = np.array([0, 0, 1, 1, 2, 2, -1])

    def run(x):
        weighted = jax.grad(lambda x: segment("softmax", 4)(x, ids) @ jnp.arange(7.0))(x)
        return segment("softmax", 4)(x, ids), weighted, jax.jacrev(segment("logsumexp", 4))(x, ids).sum(0)

    softmax = np.array([0, 0, 0.5, 0.5, 1, 0, 0])
    assert_close(backend.run(run, data), (softmax, np.array([0, 0, -0.25, 0.25, 0, 0, 0]), softmax))


def test_no_nan_passes_where_softmax_is_0(backend):
    data, ids = np.array([0, 0, -np.inf, -np.inf, np.nan], "float32"), np.array([0, 0, 0, 1, 2])
    change = np.array([1, 0, np.nan, np.inf, np.nan], "float32")

    def run(x, change):
        softmax = functools.partial(segment("softmax", 2), segment_ids=ids)
        return jax.jvp(softmax, (x,), (change,))[1], jax.vjp(softmax, x)[1](change)[0]

    assert_close(backend.run(run, data, change), [np.array([0.25, -0.25, 0, 0, 0])] * 2)


def test_logsumexp_of_infinities(backend):
    data, ids = np.array([np.inf, np.inf, 1, np.inf, np.nan], "float32"), np.array([0, 0, 0, 1, 1])
    assert_close(backend.run(segment("logsumexp", 3), data, ids), np.array([np.inf, np.nan, -np.inf]))


def test_infinite_entries_share_the_softmax_and_the_gradient_of_logsumexp(backend):
    data, ids = np.float32([np.inf, 1, np.inf, 0, 0]), np.array([0, 0, 0, 1, 1])

    def run(x):
        unused = jax.grad(lambda x: segment("softmax", 2)(x, ids)[3])(x)
        return jax.jacrev(segment("logsumexp", 2))(x, ids), segment("softmax", 2)(x, ids), unused

    shares = np.array([[0.5, 0, 0.5, 0, 0], [0, 0, 0, 0.5, 0.5]])
    assert_close(backend.run(run, data), (shares, shares.sum(0), np.array([0, 0, 0, 0.25, -0.25])))


def test_softmax_on_the_cpu_takes_each_exponential_once():
    if jax.default_backend() != "cpu":
        pytest.skip("on a GPU, XLA may fuse a copy into each consumer")
    compiled = jax.jit(segment("softmax", 4)).lower(np.ones((9, 8), "float32"), np.zeros(9, int)).compile()
    assert compiled.as_text().count(" exponential(") == 1


@pytest.mark.parametrize("data", [1, np.ones((1, 2), "float32")])
def test_data_broadcasts_over_the_ids_as_in_jax_ops(data):
    ids = np.array([2, 0, 2])
    assert_close(jaxops.segment_sum(data, ids), jax.ops.segment_sum(data, ids))


def test_arg_reductions_take_the_first_nan_or_infinity(backend):
    data, ids = np.array([1, np.nan, np.nan, -np.inf, -np.inf], "float32"), np.array([0, 0, 0, 1, 1])
    for name in ("argmin", "argmax"):
        assert backend.run(segment(name, 3), data, ids).tolist() == [1, 3, 5]


@pytest.mark.sample(triton=1)
@pytest.mark.parametrize("name", ["sum", "mean", "logsumexp"])
def test_bfloat16_accumulates_in_float32(backend, name):
    data, ids = np.ones(2000, jnp.bfloat16), np.zeros(2000, int)
    assert_close(backend.run(segment(name, 1), data, ids), oracle(name, data, ids, 1), 4e-3)
