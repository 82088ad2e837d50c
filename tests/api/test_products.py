"""A scatter by products, and its derivatives, where a partial product is 0, infinite or out of range."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from tests.support.backends import abstract

# An old value and its three updates. In some order, each has a partial product that float32 cannot hold.
PLACES = np.float32(
    [
        [0, 1e20, 1e20, 1],
        [1e-30, 1e20, -1e20, 1],
        [1e30, 1e-25, 1e-25, 3],
        [3e38, 4, 0.5, 0.25],
        [1e30, 1e30, 1e30, 0],
        [1e-30, 1e-30, 1e-30, -np.inf],
        [1e-22, 1e-22, 1e22, 1e22],
        [1e30, 1e30, 1e30, 1],
    ]
)


def assert_rounds_to(found, exact, rtol=1e-6):
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(found, np.asarray(exact).astype(found.dtype), rtol=rtol, atol=0)


def derivative(factors, order):
    """The array of all derivatives of a product, term by term in float64."""
    found = np.zeros((len(factors),) * order)
    for taken in itertools.permutations(range(len(factors)), order):
        found[taken] = math.prod(float(x) for at, x in enumerate(factors) if at not in taken)
    return found


@pytest.mark.sample(1)
@pytest.mark.parametrize("rows", [8, 40], ids=["dense", "sparse"])
def test_a_product_is_right_wherever_it_is_representable(backend, rows):
    """One hard place at a time, so that none is mended only for the sake of another."""
    ids = np.array([1, 3, 1, 99, 1, 2, 0, 0, 0])

    def multiply(place):
        updates = jnp.ones((9, 2)).at[np.array([0, 2, 4]), 1].set(place[1:]).at[3].set(np.nan)
        return jaxops.at(jnp.full((rows, 2), 2.0).at[1, 1].set(place[0]))[ids].mul(updates)

    places = np.concatenate([PLACES, PLACES[:, ::-1]])
    expected = np.full((len(places), rows, 2), 2.0)
    expected[:, 1, 1] = places.prod(1, "float64")
    assert_rounds_to(backend.run(lambda places: jax.lax.map(multiply, places), places), expected)


@pytest.mark.parametrize(("old", "update"), [(0, 1e20), (1e-30, 1e20), (1e30, 1e-21)])
def test_a_large_product_agrees_with_a_small_one(old, update):
    x, updates = np.full((8192, 32), old, "float32"), np.full((16384, 32), update, "float32")
    found = jaxops.at(x)[np.arange(16384) % 8192].mul(updates)
    assert_rounds_to(found, np.full(x.shape, old * update**2))


@pytest.mark.sample(1)
@pytest.mark.parametrize(("dtype", "bucket_size"), [("float32", 2), ("bfloat16", None), ("complex64", None)])
def test_segments_under_vmap(dtype, bucket_size):
    data = np.delete(PLACES, 5, 0).astype(jnp.dtype(dtype))
    data = data * np.complex64(1j) if dtype == "complex64" else data
    ids = np.arange(len(data))[:, None].repeat(4, 1) % 2
    found = jax.vmap(lambda x, ids: jaxops.segment_prod(x, ids, 2, bucket_size=bucket_size))(data, ids)
    exact = data.astype("complex128").prod(1).real
    expected = np.where(ids[:, :1] == [0, 1], exact[:, None], 1).astype("float64")
    with np.errstate(over="ignore"):
        assert_rounds_to(found.real.astype("float32"), expected.astype(found.real.dtype))


def test_a_quotient_is_right_wherever_it_is_representable(backend):
    places = np.float32(
        [
            [1e30, 1e20, 1e20, 1],
            [1e-30, 1e-25, -1e-25, 1],
            [3e38, 2e38, 10, 1],
            [0, 1e-30, 1e-30, 1e-30],
            [np.inf, 1e30, -1e30, 1e30],
            [1, 1e30, 1e30, 0],
            [0, 1, 1, 0],
            [6, 3, 1, 1],
        ]
    )
    ids = np.arange(len(places)).repeat(3)
    found = backend.run(lambda x: jaxops.at(x[:, 0])[ids].divide(x[:, 1:].ravel()), places)
    with np.errstate(all="ignore"):
        assert_rounds_to(found, places[:, 0] / places[:, 1:].prod(1, "float64"))


def test_an_exponent_may_leave_the_range_on_the_way():
    found = jaxops.at(jnp.float32([3]))[[0] * 4].power(np.float32([2**100, 2**100, 2**-100, 2**-99]))
    assert_rounds_to(found, [9])


def test_third_derivatives_at_zeros_and_infinities():
    def product(x):
        return jaxops.at(x[:1])[[0, 0, 0]].mul(x[1:])[0]

    compiled = jax.jit(jax.jacrev(jax.jacfwd(jax.jacrev(product))))
    for factors in np.float32([[0, 0, 0, 5], [2, 0, 0, 0], [2, np.inf, -3, 5], [1e30, 1e30, 1e-30, 1e-30]]):
        assert_rounds_to(compiled(factors), derivative(factors, 3))


def test_an_unused_segment_has_no_gradient():
    ids = np.array([0, 0, 0, 1, 1])
    data = np.float32([[1e30, 1e30, 1e30, 2, 3], [np.inf, 1, np.nan, 2, 3]])

    def both(x):
        return [mode(lambda x: jaxops.segment_prod(x, ids, 2)[1])(x) for mode in (jax.grad, jax.jacfwd)]

    for found in jax.jit(jax.vmap(both))(data):
        assert found.tolist() == [[0, 0, 0, 3, 2]] * 2


def test_a_small_cotangent_brings_a_gradient_into_range():
    found = jax.grad(lambda x: 1e-30 * jaxops.segment_prod(x, [0, 0, 0], 1)[0])(jnp.full(3, 1e30))
    assert_rounds_to(found, [1e30] * 3)


def test_the_gradient_of_thousands_of_factors_that_leave_the_range(rng):
    half = rng.uniform(1.2, 1.4, 20_000)
    data = np.float32(np.concatenate([half, 1 / half]))
    gradient = jax.jit(jax.grad(lambda x: jaxops.segment_prod(x, np.zeros(len(x), int), 1)[0]))
    whole = np.exp(np.log(data.astype("float64")).sum())
    assert_rounds_to(gradient(data), whole / data, 1e-4)
    assert_rounds_to(gradient(jnp.asarray(data).at[0].set(0)), np.append(whole / data[0], 0 * data[1:]), 1e-4)


def test_on_a_mesh_and_with_symbolic_shapes():
    def both(x, updates):
        ids = jnp.arange(updates.shape[0]) // 3
        result, pull_back = jax.vjp(lambda u: jaxops.at(x)[ids].mul(u), updates)
        return result, pull_back(jnp.zeros_like(result))[0]

    x, updates = PLACES[:, :1].repeat(2, 1), PLACES[:, 1:].reshape(-1, 1).repeat(2, 1)
    n, m = jax.export.symbolic_shape("n, m")
    shapes = abstract((n, 2)), abstract((m, 2))
    results = [jax.export.export(jax.jit(both))(*shapes).call(x, updates)]
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (AxisType.Explicit,))):
        results.append(jax.jit(both)(*jax.device_put((x, updates), P(None, "d"))))
    for result, gradient in jax.device_get(results):
        assert_rounds_to(result, PLACES.prod(1, "float64")[:, None].repeat(2, 1))
        assert not gradient.any()


@pytest.mark.backends("xla", "llvm")
def test_a_few_updates_do_not_copy_a_large_array(backend):
    with backend.options():
        update = jax.jit(lambda x, ids, updates: jaxops.at(x)[ids].mul(updates), donate_argnums=0)
        compiled = update.lower(abstract((2**16, 32)), abstract((8,), "int32"), abstract((8, 32))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**16 * 32


def test_a_product_among_too_many_places_is_refused():
    multiply = jax.jit(lambda x, i, u: jaxops.at(x)[i, i].mul(u))
    shapes = ((2**16, 2**16), "float32"), ((4,), "int32"), ((4,), "float32")
    with pytest.raises(ValueError, match="unique_indices=True or jax_enable_x64"):
        multiply.lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))


@pytest.mark.sample(1)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_zeros_beside_underflows(rng, dtype):
    """A 0 in the result may come from a factor, or from a partial product. Long runs of 1.4 overflow too."""
    ids = np.append(np.zeros(4096, int), 1)
    old = np.array([[2, 2, 2, 2], [0, 2, 0, 2], [np.nan] * 4], dtype)
    multiply = jax.jit(lambda data: jaxops.at(old)[ids].mul(data))
    for length, scale in ((3, 1), (3, 2.0**60), (2000, 1)):
        data = np.ones((len(ids), 4), dtype)
        half = np.exp(rng.uniform(0.32, 0.34, (length, 4))) * [1, -1, scale, 1 / scale]
        data[:length], data[-2 - length : -2], data[-2] = half, 1 / half, [0, 3, 3, 3]
        exact = (np.float64(data[:length]) * np.float64(data[-2 - length : -2])).prod(0) * [0, 3, 3, 3]
        found = multiply(data)
        expected = np.float64(old) * [exact, [1] * 4, [1] * 4]
        assert_rounds_to(found.astype("float32"), expected, 2**-8 if dtype == "bfloat16" else 1e-5)
