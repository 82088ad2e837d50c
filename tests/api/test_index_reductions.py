"""`fill_value` and `segment_var` on segments, and "sum" and "logsumexp" on scatters."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import jaxops
from tests.support.backends import assert_close, normal, widened

IDS = np.int32([2, 0, 2, -1, 2, 3, 0, 9])
SEGMENTS = 5


@pytest.mark.parametrize(
    "name", ["sum", "prod", "min", "max", "mean", "var", "logsumexp", "argmin", "argmax"]
)
def test_only_an_empty_segment_is_filled(name):
    function, data = getattr(jaxops, f"segment_{name}"), np.float32([0, 1, -np.inf, 5, 0, 0, -1, 2])
    expected = np.where([1, 0, 1, 1, 0], function(data, IDS, SEGMENTS), -3)
    assert_close(function(data, IDS, SEGMENTS, fill_value=-3), expected)
    assert function.__code__.co_name == f"segment_{name}"


def test_a_fill_may_be_traced_and_must_fit():
    count = jax.grad(lambda fill: jaxops.segment_max(jnp.ones(8), IDS, SEGMENTS, fill_value=fill).sum())
    assert count(0.0) == 2
    with pytest.raises(ValueError, match=r"segment_min: fill_value 0\.5 does not fit"):
        jaxops.segment_min(IDS, IDS, SEGMENTS, fill_value=0.5)


@pytest.mark.sample(2, triton=1)
@pytest.mark.parametrize("ddof", [0, 1])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_variance_and_its_gradient(backend, rng, ddof, offset):
    data, cotangent = normal(rng, (8, 3)) + np.float32(offset), normal(rng, (SEGMENTS, 3))
    data[3] = np.nan  # padding
    expected, gradient = np.zeros((SEGMENTS, 3)), np.zeros((8, 3))
    for segment in range(SEGMENTS):
        if len(rows := widened(data)[segment == IDS]) > ddof:
            expected[segment] = rows.var(0, ddof=ddof)
            gradient[segment == IDS] = 2 * (rows - rows.mean(0)) / (len(rows) - ddof) * cotangent[segment]

    def with_gradient(data):
        value, pull_back = jax.vjp(lambda data: jaxops.segment_var(data, IDS, SEGMENTS, ddof=ddof), data)
        return value, *pull_back(cotangent)

    assert_close(backend.run(with_gradient, data), (expected, gradient))


def test_fills_and_variances_under_strict_promotion():
    with jax.numpy_dtype_promotion("strict"):
        highest = jaxops.segment_max(np.int32([1, 2]), [0, 0], 2, fill_value=7)
        variance = jaxops.segment_var(np.complex64([1j, -1j, 5]), [0, 0, 1], 2, ddof=1)
    assert_close((highest, variance), (np.array([2, 7]), np.array([2, 0])))


def test_variance_of_other_dtypes():
    variance = functools.partial(jaxops.segment_var, segment_ids=[0, 0, 1, 1])
    assert_close(variance(np.int32([2**30 + 1, 2**30 + 3, -(2**31), 2**31 - 1]))[0], 1)
    assert_close(variance(np.int8([1, 3, -128, 126])), np.array([1, 127**2]))
    assert_close(variance(np.complex64([1j, -1j, 1, 1]), bucket_size=1), np.array([1, 0]))
    assert_close(variance(np.array([True, False, True, True])), np.array([0.25, 0]))
    assert variance(jnp.ones(4, "bfloat16")).dtype == "bfloat16"


@pytest.mark.sample(2, triton=1)
@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("shape", [(8, 3), (3,)])
def test_scatter_by_logsumexp(backend, rng, include_self, shape):
    x, updates, ids = normal(rng, (SEGMENTS, 3)) * 500, normal(rng, shape) * 500, np.where(IDS < 0, 7, IDS)
    x[0], x[4], x[3, 0] = -np.inf, np.inf, updates.reshape(-1, 3)[-3 % len(updates.reshape(-1, 3)), 0]
    expected, by_x, by_rows = widened(x), np.ones(x.shape), np.zeros((8, 3))
    for place in set(ids) & set(range(SEGMENTS)):
        rows = np.broadcast_to(widened(updates), (8, 3))[ids == place]
        expected[place] = logsumexp([*rows, *[x[place]] * include_self], 0)
        by_x[place] = np.exp(x[place] - expected[place]) if include_self else 0
        by_rows[ids == place] = np.exp(rows - expected[place])

    def with_gradients(x, updates):
        write = functools.partial(jaxops.scatter, reduction="logsumexp", include_self=include_self)
        value, pull_back = jax.vjp(lambda x, updates: write(x, ids, updates), x, updates)
        return value, *pull_back(jnp.ones(x.shape))

    by_updates = by_rows if len(shape) == 2 else by_rows.sum(0)
    assert_close(backend.run(with_gradients, x, updates), (expected, by_x, by_updates))


def test_an_infinite_old_value_shares_the_gradient_of_a_logsumexp():
    def total(x, updates):
        return jaxops.scatter(x, [0, 1], updates, reduction="logsumexp").sum()

    gradients = jax.jit(jax.grad(total, (0, 1)))(np.float32([np.inf, np.inf]), np.float32([1, np.inf]))
    assert_close(gradients, (np.array([1, 0.5]), np.array([0, 0.5])))


@pytest.mark.sample(2, triton=1)
@pytest.mark.parametrize(
    "key", [np.s_[[0, 0, 2], [1, 1, 3]], np.s_[[2, 2], 1::2], np.s_[:2, [3, 3]]], ids=str
)
def test_a_logsumexp_through_any_key(backend, rng, key):
    x, expected = normal(rng, (3, 4)), np.zeros((3, 4))
    updates = normal(rng, x[key].shape)
    np.add.at(expected, key, np.exp(widened(updates)))
    found = backend.run(lambda x, updates: jaxops.setitem(x, key, updates, reduction="logsumexp"), x, updates)
    assert_close(found, np.log(expected + np.exp(widened(x))))


def test_the_new_names_serve_every_write():
    x = jnp.zeros((2, 2))
    assert jaxops.scatter_nd(x, [[0, 1], [0, 1]], 3.0, "sum").tolist() == [[0, 6], [0, 0]]
    assert_close(jaxops.scatter_elements(x, [[0, 0]], 0.0, 1, "logsumexp"), np.log([[3, 1], [1, 1]]))
    assert_close(jaxops.setitem(x, np.s_[1, ::2], 0.0, reduction="logsumexp"), np.log([[1, 1], [2, 1]]))
    with pytest.raises(TypeError, match='"logsumexp" needs an x of floats, not int32'):
        jaxops.scatter(IDS, [0], 1, reduction="logsumexp")
