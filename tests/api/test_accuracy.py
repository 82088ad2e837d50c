"""Nothing is rounded or narrowed before the result is, and long sums lose nothing."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import einsum, one_hot
from tests.support.backends import ALIGNED, DENSE, abstract, assert_close, has_gpu, normal, widened
from tests.support.index_oracle import write_at


@pytest.mark.backends(*DENSE)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_steps_round_once(backend, dtype):
    a, b = jnp.array([[1024, 0.25], [1024, 0]], dtype), jnp.array([4, -4], dtype)

    def both(a, b):
        return einsum("ij,i->", a, b), einsum("ij,j,i->", a, jnp.ones_like(b), b, optimize=[(0, 1), (0, 1)])

    assert [(x.dtype, x.item()) for x in backend.run(both, a, b)] == [(dtype, 1)] * 2


@pytest.mark.backends(*ALIGNED)
def test_no_step_of_a_chain_or_its_gradient_overflows(backend):
    large, small = np.full((16, 16), 256, "float16"), np.full((16, 16), 2**-14, "float16")
    chain = functools.partial(einsum, "ij,jk,kl->il", optimize=[(0, 1), (0, 1)])

    def run(large, small):
        return chain(large, large, small), jax.vjp(lambda a: chain(a, small, large), large)[1](large)[0]

    assert all(np.all(x == 1024) for x in backend.run(run, large, small, precision="default"))


def test_no_step_with_a_one_hot_overflows(backend):
    x, weights = np.full((4096, 8), 32, "float16"), np.full((8, 8), 1 / 1024, "float16")
    found = backend.run(lambda i: einsum("ed,ei,io->do", one_hot(i, 4), x, weights), np.zeros(4096, int))
    assert found.dtype == "float16" and found[:, 0].tolist() == [1024, 0, 0, 0]


@pytest.mark.sample(triton=1, llvm=1)
@pytest.mark.parametrize(
    ("data", "preferred"),
    [
        (np.float32([0.5, 0.75, 0.75]), "int32"),
        (np.float16([300, -299.5, 1.5]), "int8"),
        (np.int32([70_001, -70_000, 1]), "float16"),
        (np.float64([2**30 + 1, -(2**30), 1]), "float32"),
    ],
    ids=str,
)
def test_data_is_summed_before_it_takes_the_preferred_dtype(backend, x64, data, preferred):
    def sums(data, ids):
        hot, call = one_hot(ids, 1), functools.partial(einsum, preferred_element_type=preferred)
        ones = jnp.ones_like(data)
        chain = call("ef,f,e->", jnp.eye(3, dtype=data.dtype), data, ones, optimize=[(0, 1), (0, 1)])
        return call("ed,e->d", hot, data), call("ed,e,e->d", hot, data, ones), chain, call("e->", data)

    found = backend.run(sums, data, np.zeros(3, int))
    assert [(x.dtype, x.item()) for x in found] == [(preferred, 2)] * 4


@pytest.mark.sample(triton=1, llvm=1)
@pytest.mark.parametrize(
    ("data", "preferred", "extras", "expected"),
    [
        (np.float32([0.5, 0.25]), "int32", {"alpha": 4}, np.int32(3)),
        (np.float16([300, 100.5]), "int8", {"alpha": np.float32(0.25)}, np.float32(100.125)),
        (np.float32([-0.5, -0.25]), "int32", {"alpha": 2, "addend": 2**24 + 3}, np.int32(2**24 + 1)),
        (np.float32([200, 0.5]), "int8", {"addend": 110, "beta": -1}, np.int8(90)),
        (np.float32([0.5, 1]), "int16", {"addend": -4}, np.int16(-2)),
        (np.float32([-0.5, -1]), "uint8", {"addend": 200}, np.uint8(198)),
        (np.float64([2.0**200, 2.0**200]), "float32", {"alpha": 2.0**-100}, np.float32(2.0**101)),
    ],
    ids=str,
)
def test_the_sum_is_scaled_before_it_takes_the_preferred_dtype(
    backend, x64, data, preferred, extras, expected
):
    def sums(data, ids):
        call = functools.partial(einsum, preferred_element_type=preferred, **extras)
        return call("ed,e->d", one_hot(ids, 1), data), call("e,e->", data, data / data), call("e->", data)

    found = backend.run(sums, data, np.zeros(2, int))
    assert [(x.dtype, x.item()) for x in found] == [(expected.dtype, expected.item())] * 3


@pytest.mark.sample(triton=1, llvm=1)
@pytest.mark.parametrize(
    ("held", "given"), [("uint8", "int32"), ("int8", "uint8"), ("uint32", "int32"), ("int32", "uint32")]
)
def test_integer_updates_are_reduced_before_they_are_narrowed(backend, rng, held, given):
    def draw(dtype, count):
        limits = np.iinfo(dtype)
        return rng.choice([limits.min, limits.max, 0, 3, 100, *[-2] * (limits.min < 0)], count).astype(dtype)

    x, updates, indices = draw(held, 16), draw(given, 24), rng.integers(0, 16, 24)
    ways = list(itertools.product(["min", "max", "mean"], [True, False]))[
        :: 1 if backend.name == "xla" else 2
    ]

    def run(x, updates):
        return [jaxops.scatter(x, indices, updates, 0, how, include_self=own) for how, own in ways]

    assert_close(backend.run(run, x, updates), [write_at(x, indices, updates, *way) for way in ways])


@pytest.mark.parametrize(
    ("x", "updates", "reduction", "expected"),
    [
        (np.uint8([3]), np.array([-2, -2]), "max", 3),
        (np.uint8([3]), -2, "max", 3),
        (np.int8([3]), 300, "min", 3),
        (np.int8([100]), np.array([200, 0]), "mean", 100),
        (np.float32([0]), np.array([2.0**30 + 1, -(2.0**30)]), "add", 1),
        (np.float32([1]), np.array([2.0**200, 2.0**-199]), "mul", 2),
        (np.ones(1, jnp.float8_e4m3fn), np.float32([-1000, 2]), "max", 2),
    ],
)
def test_updates_that_x_cannot_hold(x64, x, updates, reduction, expected):
    found = jaxops.scatter(x, [0, 0], updates, 0, reduction)
    assert (found.dtype, found.item()) == (x.dtype, expected)


@pytest.mark.sample(6)
@pytest.mark.parametrize(
    ("dtype", "held", "lost"),
    [
        ("int8", [-128, 2.0, np.uint8(7)], [2.7, 300, np.nan, np.uint8(200)]),
        ("uint32", [0, np.uint32(2**32 - 1)], [-1, 1j]),
        ("bool", [1, 0.0], [7]),
        ("float16", [0.1, -np.inf, np.nan], [-1e9, 70_000]),
        ("float8_e4m3fn", [1.0], [np.inf]),
    ],
)
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["traced", "known"])
def test_a_fill_value_is_held_or_refused(wrap, dtype, held, lost):
    read = wrap(lambda fill: jaxops.gather(jnp.zeros(2, dtype), 5, fill_value=fill))
    for fill in held:
        np.testing.assert_array_equal(widened(read(fill)), widened(np.array(fill).astype(jnp.dtype(dtype))))
    for fill in lost:
        with pytest.raises(Exception, match=f"fill_value .*does not fit the result's dtype, {dtype}"):
            read(fill).block_until_ready()
    read(held[0]).block_until_ready()  # else JAX reports the last failure again at exit


@pytest.mark.parametrize("fill", [0, 2.5, True, 1j])
def test_a_complex_array_takes_any_fill_value_with_no_warning(fill):
    assert jaxops.gather(np.ones(2, "complex64"), [0, 5], fill_value=fill).tolist() == [1, fill]


LONG = 2**24 + 2**22


@pytest.mark.parametrize(
    ("call", "value", "rows"),
    [
        (lambda x, i: jaxops.segment_mean(x, i, 1) * len(x), 1, LONG),
        (lambda x, i: jaxops.segment_sum(x, i, 2**22), 1, LONG),  # too large a result for many buckets
        (lambda x, i: einsum("ed->d", one_hot(i, 2**22)), 1, LONG),
        (lambda x, i: jax.vjp(lambda t: jaxops.gather(t, i), x[:3])[1](x)[0], 0.1, 2**20),
        (lambda x, i: jnp.exp(jaxops.segment_logsumexp(jnp.log(x).at[0].set(0), i, 3)), 0.1, 2**20),
        (
            lambda x, i: einsum("e,ed,es,s->d", x, one_hot(i, 3), one_hot(i, 2**20), jnp.ones_like(x)),
            0.1,
            2**20,
        ),
    ],
    ids=["mean", "many segments", "count", "gradient", "logsumexp", "in slices"],
)
@pytest.mark.values
def test_long_float32_sums_neither_stall_nor_drift(call, value, rows):
    with jaxops.options(backend="xla"):
        found = jax.jit(call)(np.full(rows, value, "float32"), np.zeros(rows, "int32"))
    assert found[0] == pytest.approx(value * rows, rel=0 if value == 1 else 1e-4)


HOT = 2**18 + 2**14 + 5


def one_hot_sum(ids, x):
    return einsum("ed,es,s->d", one_hot(ids, HOT), one_hot(np.arange(HOT), HOT), x, optimize=[(0, 1, 2)])


def sum_of_matrix_products(ids, x):
    hots, weights = (one_hot(ids, HOT), one_hot(ids % 2, 2)), np.full((2, 8, 8), 1 / 8, "float32")
    return einsum("ed,er,ei,rio->do", *hots, jnp.tile(x[:, None], 8), weights, optimize=[(0, 1, 2, 3)])[:, 3]


def batched_sum_into_slices(ids, x):
    add = jax.vmap(lambda total, ids: jaxops.at(total)[::2, ids].add(x))
    return add(jnp.ones((2, 3, HOT)), jnp.stack([jnp.arange(HOT), ids]))[1, 2] - 1


@pytest.mark.skipif(has_gpu(0), reason="hot places are watched for on a CPU only")
@pytest.mark.backends("xla", "llvm")
@pytest.mark.sample(llvm=1)
@pytest.mark.parametrize(
    "call",
    [
        lambda ids, x: jaxops.segment_sum(x, ids, HOT),
        one_hot_sum,
        sum_of_matrix_products,
        batched_sum_into_slices,
    ],
)
def test_a_hot_place_in_a_large_result_does_not_drift(backend, rng, call):
    """Only odd entries are hot, which a sample at even steps would miss."""
    ids, x = rng.integers(0, HOT + 9, HOT), np.full(HOT, 0.1, "float32")
    ids[1::2] = 7
    expected = np.bincount(ids, widened(x))[:HOT]
    np.testing.assert_allclose(backend.run(call, ids, x), expected, rtol=1e-4)


@pytest.mark.values
@pytest.mark.skipif(has_gpu(0), reason="hot places are watched for on a CPU only")
def test_watching_for_a_hot_place_copies_no_donated_array():
    table, ids, rows = abstract((4 * HOT, 16)), abstract((HOT,), "int32"), abstract((HOT, 16))
    with jaxops.options(backend="xla"):
        add = jax.jit(functools.partial(jaxops.scatter, reduction="add"), donate_argnums=0)
        compiled = add.lower(table, ids, rows).compile()
    assert "sort(" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < table.size  # a quarter of its bytes


@pytest.mark.values
def test_a_long_sum_of_matrix_products_does_not_drift():
    rows = 2**18
    x, weights, ids = (
        np.full((rows, 8), 0.1, "float32"),
        np.stack([np.eye(8, dtype="float32")] * 2),
        np.zeros(rows, int),
    )
    with jaxops.options(backend="xla"):
        hots = one_hot(ids, 3), one_hot(ids, 2)
        found = einsum("ed,er,ei,rio->do", *hots, x, weights, optimize=[(0, 1, 2, 3)], precision="highest")
    assert_close(found[0], np.full(8, 0.1 * rows), 1e-4)


@pytest.fixture
def short_buckets(monkeypatch):
    for name, value in {"SHORT_SUM": 8, "SHORTEST_BUCKET": 4, "MOST_OVERHEAD": 4}.items():
        monkeypatch.setattr(f"jaxops._backends.xla.long_sums.{name}", value)


def test_the_pallas_scatter_sums_in_buckets(pallas, short_buckets):
    """Row after row, the ones are lost. Buckets have four entries here."""
    x, updates = np.full((2, 2, 64), 2**24, "float32"), np.ones((2, 16, 64), "float32")
    ids = np.array([[1] * 12 + [2] * 4, [0, 1] * 8])
    found = pallas.run(jax.vmap(functools.partial(jaxops.scatter, reduction="add")), x, ids, updates)
    np.testing.assert_array_equal(found - x, np.broadcast_to([[[0], [12]], [[8], [8]]], x.shape))


def test_a_long_grouped_sum_does_not_stall(triton, short_buckets):
    x, weights = np.ones((65, 16), "float32"), np.stack([np.eye(16, dtype="float32")] * 2)
    x[0], kinds = 2**24, np.arange(65) % 2

    def total(x, ids):
        return einsum(
            "ed,er,ei,rio->do", one_hot(ids, 2), one_hot(kinds, 2), x, weights, optimize=[(0, 1, 2, 3)]
        )

    with triton.options():
        assert "atomics" not in jaxops.explain(total, x, kinds).operations[0].tiles
    assert np.all(triton.run(total, x, np.zeros(65, int))[0] > 2**24 + 32)


@pytest.mark.values
def test_buckets_keep_batches_slices_and_padding_apart(rng, short_buckets):
    x, ids, updates = normal(rng, (2, 3, 5)), rng.integers(-3, 5, (2, 7, 9)), normal(rng, (2, 7, 9, 3))
    add = jax.jit(jax.vmap(lambda x, i, u: jaxops.at(x)[i, ::2].add(u, wrap_negative_indices=False)))
    expected = widened(x)
    expected[..., ::2] += np.einsum("bijc,bijf->bcf", ids[..., None] == np.arange(3), updates)
    with jaxops.options(backend="xla"):
        assert "2x45x5xf32" in add.lower(x, ids, updates).as_text()
        assert_close(add(x, ids, updates), expected)


@pytest.mark.sample(triton=1, llvm=1)
@pytest.mark.parametrize("name", ["sum", "prod", "mean"])
def test_bucket_size_reduces_each_bucket_apart(backend, name):
    """Taken one after another, these lose the small terms or overflow."""
    data = np.float32([2**100, 1, 2**100, 2**-100, 2**-100] if name == "prod" else [2**24, 0, 1, 1, 2])
    data, ids = np.append(data, np.float32(np.nan)), np.array([1, 1, 1, 1, 1, -1])
    found = backend.run(lambda x: getattr(jaxops, f"segment_{name}")(x, ids, 2, bucket_size=2), data)
    assert found.tolist() == {"sum": [0, 2**24 + 4], "prod": [1, 1], "mean": [0, (2**24 + 4) / 5]}[name]
