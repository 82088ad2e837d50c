"""A place that no index touches keeps its bits and costs nothing, and a stray index does as in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jet

import jaxops
from tests.support.backends import ALIGNED, abstract, assert_close, normal

PROMISE = {"mode": "promise_in_bounds"}
REDUCE = {
    "update": lambda values: values[-1],
    "add": lambda values: values.sum(0),
    "mul": lambda values: values.prod(0),
    "min": lambda values: values.min(0),
    "max": lambda values: values.max(0),
    "mean": lambda values: values.mean(0),
    "logsumexp": lambda values: np.log(np.exp(values).sum(0)),
}


def by_loop(x, ids, updates, reduction, include_self=True):
    result, updates = x.astype(np.float64), updates.astype(np.float64)
    for place in set(ids.tolist()) & set(range(len(x))):
        own = result[place : place + include_self]
        result[place] = REDUCE[reduction](np.concatenate([own, updates[ids == place]]))
    return result


def fragile(shape, dtype):
    """Subnormals, -0, and quiet and signalling NaNs of both signs."""
    real = jnp.finfo(dtype)
    sign = 1 << real.bits - 1
    infinity = sign - (1 << real.nmant)
    patterns = [1, sign + 2, sign, infinity + 1, sign + infinity + 1, sign - 2, 2 * sign - 1]
    count = np.prod(shape) * jnp.dtype(dtype).itemsize * 8 // real.bits
    return np.resize(np.array(patterns, f"uint{real.bits}"), count).view(jnp.dtype(dtype)).reshape(shape)


def check_bits(backend, rng, shape, entries, reduction, dtype, given=None, **flags):
    x, ids = fragile(shape, dtype), rng.integers(0, 3, entries).astype("int32")
    x[:3] = 1
    updates = np.ones((entries, *shape[1:]), jnp.dtype(given or dtype))
    found = backend.run(lambda *args: jaxops.scatter(*args, reduction=reduction, **flags), x, ids, updates)
    np.testing.assert_array_equal(np.asarray(found)[3:].view("uint8"), x[3:].view("uint8"))
    assert_close(found[:3].real, by_loop(x[:3].real, ids, updates.real, reduction, **flags))


@pytest.mark.parametrize(
    ("reduction", "dtype", "include_self"),
    [
        ("add", "float32", True),
        ("add", "bfloat16", True),
        ("mul", "float16", False),
        ("min", "float32", True),
        ("max", "bfloat16", True),
        ("mean", "float8_e5m2", True),
        ("max", "float8_e5m2", True),
        ("update", "float8_e5m2", True),
    ],
)
def test_untouched_places_keep_their_bits(backend, rng, reduction, dtype, include_self):
    check_bits(backend, rng, (12, 3), 40, reduction, dtype, include_self=include_self)


@pytest.mark.backends("xla", "llvm")
@pytest.mark.parametrize(
    ("places", "dtype"), [(40, "float32"), (40, "complex64"), (1 << 15, "float32")], ids=str
)
def test_a_long_sum_keeps_them(backend, rng, places, dtype):
    check_bits(backend, rng, (places,), 1 << 19, "add", dtype)


def test_buckets_on_pallas_keep_them(pallas, rng, monkeypatch):
    monkeypatch.setattr("jaxops._backends.pallas.rows.scatter_bucket_length", lambda *_: 4)
    check_bits(pallas, rng, (6, 128), 8, "add", "bfloat16")


@pytest.mark.backends("xla")
def test_wider_updates_keep_them(x64, backend, rng):
    check_bits(backend, rng, (12, 3), 40, "add", "float32", "float64")


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_entries_on_several_devices_keep_them(kind):
    x, entries = fragile((12, 3), "float32"), (np.zeros(8, "int32"), np.ones((8, 3), "float32"))
    x[0] = 1
    each = jax.jit(lambda *args: [jaxops.scatter(*args, reduction=name) for name in ("add", "mul", "max")])
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu")[:2])):
        results = each(x, *jax.device_put(entries, jax.sharding.PartitionSpec("d")))
    for found, first in zip(map(np.asarray, results), (9, 1, 1)):
        np.testing.assert_array_equal(found[1:].view("uint8"), x[1:].view("uint8"))
        np.testing.assert_array_equal(found[0], first)


@pytest.mark.parametrize("method", ["divide", "power"])
@pytest.mark.parametrize("rows", [6, 4096])
def test_a_quotient_and_a_power_keep_them(method, rows):
    x = fragile((rows, 4), "float32")
    x[2] = 4
    found = np.array(getattr(jaxops.at(x)[[2, 2]], method)(2.0))
    assert (found[2] == {"divide": 1, "power": 256}[method]).all()
    found[2] = 4
    assert found.tobytes() == x.tobytes()


def test_a_window_keeps_them():
    x = fragile((12, 3), "float8_e5m2")
    write = jax.jit(lambda x, start: jaxops.at(x)[jax.ds(start, 2)].set(1))
    for start, kept in ((0, 2), (11, 0)):
        np.testing.assert_array_equal(
            np.asarray(write(x, start))[kept:].view("uint8"), x[kept:].view("uint8")
        )


@pytest.mark.backends(*ALIGNED)
def test_a_stray_index_is_clamped_to_read_and_dropped_to_write(backend, rng):
    x, weights = normal(rng, (3, 4, 64)), normal(rng, (4, 64))
    i, j = np.array([[1, 0, 3, -4], [-1, 4, 1, 2]], "int32")

    def every_use(x, weights):
        read, pull = jax.vjp(lambda x: jaxops.at(x)[i, j].get(**PROMISE), x)
        written, pull_written = jax.vjp(lambda new: jaxops.at(x)[i, j].add(new, **PROMISE), weights)
        return read, pull(weights), written, pull_written(x)

    gradient, of_updates = np.zeros_like(x), np.zeros_like(weights)
    gradient[1, 3], of_updates[0] = weights[0], x[1, 3]
    expected = x[[1, 0, 2, 0], [3, 3, 1, 2]], gradient, x + gradient, of_updates
    assert_close(backend.run(every_use, x, weights), expected)


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduction", REDUCE)
@pytest.mark.sample(1)
def test_few_updates_and_their_gradients(backend, rng, reduction, include_self):
    x, updates, weights = normal(rng, (4096, 4)), normal(rng, (6, 4)), normal(rng, (4096, 4))
    ids = np.array([7, 4096, 2, 7, 4095, 7], "int32")

    def both(x, updates):
        flags = {"reduction": reduction, "include_self": include_self}
        result, pull = jax.vjp(lambda x, updates: jaxops.scatter(x, ids, updates, **flags), x, updates)
        return result, *pull(weights)

    result, *gradients = backend.run(both, x, updates)
    assert_close(result, by_loop(x, ids, updates, reduction, include_self))
    d_x, d_updates = (1e-7 * normal(rng, array.shape, "float64") for array in (x, updates))
    ahead, behind = (
        by_loop(x + s * d_x, ids, updates + s * d_updates, reduction, include_self) for s in (1, -1)
    )
    slope = sum(np.vdot(np.asarray(found), step) for found, step in zip(gradients, (d_x, d_updates)))
    np.testing.assert_allclose(slope, np.vdot(weights, ahead - behind) / 2, rtol=1e-5)


def test_few_updates_round_once_with_any_key(rng):
    x, updates = np.full((2, 64, 9, 64), 256, jnp.bfloat16), np.ones((2, 4, 3), jnp.bfloat16)
    i, j = np.array([[[5, 5, 6, 5], [1, 2, 2, 64]], [[0, 0, 1, 0], [3, -1, -1, 0]]], "int32")
    found = jax.vmap(lambda x, i, j, new: jaxops.at(x)[i, 7:1:-2, j].add(new))(x, i, j, updates)
    expected = np.pad(x.astype("float64"), [(0, 0), (0, 1), (0, 0), (0, 0)])
    np.add.at(expected, (np.arange(2)[:, None], i, slice(7, 1, -2), j), 1)
    np.testing.assert_array_equal(found, expected[:, :64].astype(jnp.bfloat16))


def test_few_updates_have_a_taylor_series(rng):
    x, updates, ids = normal(rng, (1 << 16,)), normal(rng, (99,)), rng.integers(0, 50, 99)
    found = jet.jet(lambda x, new: jaxops.at(x)[ids].mean(new), (x, updates), ([2 * x], [2 * updates]))
    expected = by_loop(x, ids, updates, "mean")
    assert_close(found, (expected, 2 * expected))


def scanned(reduction, include_self):
    def run(table, ids, updates):
        def step(table, entries):
            return jaxops.scatter(table, *entries, reduction=reduction, include_self=include_self), None

        return jax.lax.scan(step, table, (ids, updates))[0]

    return run


def temporaries(function, *operands):
    return jax.jit(function, donate_argnums=0).lower(*operands).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("reduction", "dtype", "given", "include_self"),
    [
        ("add", "bfloat16", "bfloat16", True),
        ("mul", "float16", "float32", False),
        ("mean", "int8", "int8", True),
        ("max", "uint8", "int32", False),
        ("add", "bool", "bool", True),
        ("logsumexp", "float32", "float32", True),
    ],
)
def test_a_few_updates_hold_nothing_as_long_as_the_table(reduction, dtype, given, include_self):
    operands = abstract((1 << 17, 32), dtype), abstract((10, 8), "int32"), abstract((10, 8, 32), given)
    if temporaries(lambda x, ids, new: x.at[ids].set(new.astype(dtype)), *operands) > 1 << 17:
        pytest.skip("this XLA copies such a table even to overwrite a row")
    assert temporaries(scanned(reduction, include_self), *operands) < 1 << 17


@pytest.mark.parametrize("method", ["divide", "power"])
@pytest.mark.sample(1)
def test_nor_does_a_quotient_or_a_power(rng, method):
    def update(x, ids, values):
        return getattr(jaxops.at(x)[ids], method)(values)

    def plain(x, _, values):
        met = jnp.stack([values[1], jnp.ones(8), values[0] * values[2], jnp.ones(8)])
        return getattr(jnp, method)(x, met)

    def with_gradients(update, x, ids, values):
        result, pull = jax.vjp(lambda x, values: update(x, ids, values), x, values)
        d_x, d_values = pull(x)
        return result[:4], d_x[:4], d_values

    x, values = (rng.uniform(1, 2, (rows, 8)).astype("float32") for rows in (1 << 16, 4))
    ids = np.array([2, 0, 2, 1 << 16], "int32")
    assert temporaries(update, x, ids, values) < 1 << 16
    each = jax.jit(with_gradients, static_argnums=0)
    assert_close(each(update, x, ids, values), each(plain, x[:4], ids, values))


@pytest.mark.backends("llvm")
def test_nor_does_a_kernel_that_visits_every_place(backend, rng):
    x, ids, updates = normal(rng, (1 << 17,)), np.array([[3, -1, 3]] * 2, "int32"), normal(rng, (2, 3))
    run = scanned("max", True)
    assert_close(backend.run(run, x, ids, updates), by_loop(x, ids.ravel() % len(x), updates.ravel(), "max"))
    with backend.options():
        assert temporaries(run, x, ids, updates) < 1 << 17


@pytest.mark.parametrize(
    ("reduction", "dtype"),
    [("add", "float16"), ("update", "float32"), ("max", "float32"), ("mul", "float32"), ("mean", "float32")],
)
@pytest.mark.sample(2)
def test_nor_does_their_gradient(reduction, dtype):
    def both(tables, ids, updates):
        result, pull = jax.vjp(lambda x, new: scanned(reduction, True)(x, ids, new), tables[0], updates)
        return result, pull(tables[1])

    tables = [abstract((1 << 17, 32), dtype)] * 2
    assert temporaries(both, tables, abstract((4, 8), "int32"), abstract((4, 8, 32), dtype)) < 1 << 17
