import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.backends import assert_close, normal
from tests.support.index_oracle import REDUCTIONS, positions_of, read_at, take_positions, write_at

INDEX_DTYPES = ["int8", "uint8", "int16", "int32", "uint32", "int64"]
DTYPES = ["float32", "bfloat16", "int32", "float16", "int8", "uint32", "bool"]


@pytest.mark.sample(14, triton=7)
@pytest.mark.parametrize("seed", range(42))
def test_random_gathers_and_scatters(backend, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice([1, 2, 3, 5], rng.integers(1, 4)))
    axis, reduction = int(rng.integers(-len(shape), len(shape))), list(REDUCTIONS)[seed % 6]
    x = normal(rng, shape, DTYPES[seed % 7])
    indices = rng.integers(-7, 7, rng.choice([0, 1, 3, 4, 4], rng.integers(0, 3))).astype(
        rng.choice(INDEX_DTYPES)
    )
    mode, wrap, include_self = (
        str(rng.choice(["fill", "drop", "clip"])),
        rng.random() < 0.7,
        rng.random() < 0.5,
    )
    positions = take_positions(x, indices, axis, mode, wrap)
    updates = normal(rng, [size if rng.random() < 0.8 else 1 for size in positions.shape], x.dtype)
    settings = {
        "axis": axis,
        "mode": mode,
        "wrap_negative_indices": wrap,
        "deterministic": rng.random() < 0.3,
    }

    def both(x, indices, updates):
        written = jaxops.scatter(
            x, indices, updates, reduction=reduction, include_self=include_self, **settings
        )
        return jaxops.gather(x, indices, fill_value=1, **settings), written

    gathered, written = backend.run(both, x, indices, updates, reaches_kernel=indices.size > 0)
    assert gathered.dtype == written.dtype == x.dtype
    np.testing.assert_array_equal(gathered, read_at(x, positions, 1))
    assert_close(written, write_at(x, positions, updates, reduction, include_self))


def random_key(rng, shape):
    entries, key, axis = tuple(rng.integers(1, 4, rng.integers(1, 3))), [], 0
    while axis < len(shape) and rng.random() < 0.9:
        size, kind = (
            shape[axis],
            rng.choice(["int", "slice", "slice", "array", "array", "list", "new", "dots"]),
        )
        if kind == "dots" and not any(item is ... for item in key):
            key.append(...)
            axis = int(rng.integers(axis, len(shape) + 1))
            key += [slice(None, None, -1)] * (len(shape) - axis - 1) + [[0]] * (axis < len(shape))
            break
        if kind in ("new", "dots"):
            key.append(None)
            continue
        bound = [None, *range(-size - 1, size + 2)]
        array = rng.integers(
            -size, size, [n if rng.random() < 0.7 else 1 for n in entries[rng.integers(2) :]]
        )
        part = slice(rng.choice(bound), rng.choice(bound), rng.choice([None, 1, 2, -1, -2]))
        key.append(
            {"int": int(rng.integers(-size, size)), "slice": part, "array": array, "list": array.tolist()}[
                kind
            ]
        )
        axis += 1
    return tuple(key)


MASK = np.array([[True, False, True, True], [False, False, True, False], [True, False, False, False]])
KEYS = [
    np.s_[MASK], np.s_[MASK, 1::2], np.s_[:, MASK[0].tolist(), [0, 0, 4]], np.s_[1, :, [0, 0]],
    np.s_[[0], ..., [1], :], np.s_[True], np.s_[0, False], np.s_[[], 1], (),
    np.s_[::-1, 1:3], np.s_[None, 2, ..., -1],
    *(random_key(np.random.default_rng(seed), (3, 4, 5)) for seed in range(36)),
    np.s_[:: 2**70, [1, 1], :: -(2**40)], np.s_[1, ::-2, 1:], np.s_[2:0:-1, None, np.array(-1), ::3],
]  # fmt: skip


@pytest.mark.sample(xla=30, triton=7, llvm=10)
@pytest.mark.parametrize("number", range(len(KEYS)))
def test_numpy_keys(backend, rng, number):
    key, reduction, x = KEYS[number], list(REDUCTIONS)[number % 6], normal(rng, (3, 4, 5))
    updates, include_self = normal(rng, x[key].shape), number % 5 > 0

    def both(x, updates):
        return jaxops.getitem(x, key), jaxops.setitem(x, key, updates, reduction, include_self=include_self)

    expected = write_at(x, positions_of(x)[key], updates, reduction, include_self)
    assert_close(backend.run(both, x, updates, reaches_kernel=updates.size > 0), (x[key], expected))


def test_slices_alone_are_left_to_xla(backend):
    def corners(x):
        return jaxops.getitem(x, np.s_[::2, None, ::-3]).sum()

    with backend.options():
        assert not jaxops.explain(jax.value_and_grad(corners), np.ones((3, 4), "float32")).operations


@pytest.mark.sample(6, triton=3)
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("shape", "axis"), [((6, 4, 2), 0), ((2, 7, 1), 1), ((1, 1, 1), -1)])
def test_elements(backend, rng, reduction, shape, axis):
    x = normal(rng, (3, 4, 2))
    indices, updates = rng.integers(-2, 2, shape), normal(rng, shape)
    block = tuple(slice(None) if other == axis % 3 else slice(size) for other, size in enumerate(shape))
    positions = np.take_along_axis(positions_of(x)[block], indices, axis)

    def both(x, indices, updates):
        return jaxops.gather_elements(x, indices, axis), jaxops.scatter_elements(
            x, indices, updates, axis, reduction
        )

    expected = x.ravel()[positions], write_at(x, positions, updates, reduction)
    assert_close(backend.run(both, x, indices, updates), expected)


def test_one_bad_coordinate_drops_the_whole_tuple(backend):
    x, indices = np.zeros((2, 3), "int32"), np.array([[0, 3], [1, -4], [2, 0], [1, 1]])
    found = backend.run(
        lambda x, i: (jaxops.scatter_nd(x, i, 5, "add"), jaxops.gather_nd(x, i, fill_value=9)), x, indices
    )
    assert_close(found, ([np.array([[0, 0, 0], [0, 5, 0]]), np.array([9, 9, 9, 0])]))


@pytest.mark.parametrize(
    ("method", "reduction"),
    [("set", "update"), ("multiply", "mul"), *((x, x) for x in ("add", "min", "max", "mean"))],
)
def test_at(rng, method, reduction):
    x, key, updates = normal(rng, (4, 2)), np.s_[[1, 1, 3], 0], normal(rng, 3)
    assert_close(
        getattr(jaxops.at(x)[key], method)(updates), write_at(x, positions_of(x)[key], updates, reduction)
    )
    assert_close(jaxops.at(x)[key].get(), x[key])


@pytest.mark.parametrize(
    "dtype", ["float32", "bfloat16", "int8", "uint16", "bool", "complex64", "float8_e4m3fn"]
)
def test_the_default_fill_is_that_of_jnp_take(dtype):
    x = jnp.zeros(2, dtype)
    assert np.asarray(jaxops.gather(x, 5)).tobytes() == np.asarray(jnp.take(x, 5)).tobytes()


def test_a_traced_fill_value():
    assert jax.jit(lambda fill: jaxops.gather(np.ones(2), [0, 2], fill_value=fill))(7.0).tolist() == [1, 7]


def test_a_traced_fill_value_at_the_edge_of_an_integer_dtype():
    read = jax.jit(lambda fill: jaxops.gather(np.int32([1]), 5, fill_value=fill))
    with pytest.raises(Exception, match="does not fit"):
        read(2.0**31).block_until_ready()
    assert read(-(2.0**31)) == -(2**31)


def test_a_traced_fill_value_of_a_wider_dtype_exports():
    read = jax.jit(lambda fill: jaxops.gather(np.ones(2, "float16"), [0, 2], fill_value=fill))
    assert jax.export.export(read)(7.0).call(7.0).tolist() == [1, 7]


@pytest.mark.parametrize(
    "huge", [np.array([2**32 + 1]), np.array([-(2**32) + 1]), np.array([2**32 - 1], "uint32"), [2**40]]
)
def test_huge_indices_are_out_of_range(huge):
    x = np.arange(3, dtype="float32")
    assert np.isnan(jaxops.gather(x, huge)).all()
    assert jaxops.scatter(x, huge, 9).tolist() == [0, 1, 2]
    assert jaxops.gather(x, huge, mode="clip").tolist() == [2 if huge[0] > 0 else 0]
    with pytest.raises(IndexError, match=f"index {huge[0]} is out of range for axis 0 of size 3"):
        jaxops.gather(x, huge, mode="raise")


def test_narrow_indices_reach_a_long_axis():
    assert jaxops.gather(np.arange(1000), np.array([-1, 127], "int8")).tolist() == [999, 127]


def test_raise_under_jit_vmap_and_grad():
    take = functools.partial(jaxops.gather, axis=1, mode="raise")
    run = jax.jit(jax.vmap(jax.grad(lambda x, i: take(x, i).sum()), (None, 0)))
    assert run(np.ones((1, 3)), np.array([[-3], [2]])).tolist() == [[[1, 0, 0]], [[0, 0, 1]]]
    with pytest.raises(Exception, match="index -4 is out of range for axis 1 of size 3"):
        run(np.ones((1, 3)), np.array([[-4], [2]])).block_until_ready()


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: jaxops.gather(x, i, mode="raise"),
        lambda x, i: jaxops.gather(x[:, :0], i, mode="raise"),
        lambda x, i: jaxops.scatter(x, i, 1.0, mode="raise"),
        lambda x, i: jaxops.segment_max(x.T, i, 1, mode="raise"),
        jax.grad(lambda x, i: jaxops.gather(x, i, mode="raise").sum()),
    ],
)
def test_raise_where_xla_needs_no_indices(call):
    run, x = jax.jit(call), np.float32([[5, 6]])
    with pytest.raises(Exception, match="index 9 is out of range for axis 0 of size 1"):
        run(x, np.array([7, 9])).block_until_ready()
    assert np.isfinite(run(x, np.array([0, 0]))).all()


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 2)])
def test_an_empty_mask_selects_nothing(shape):
    x, mask = np.ones((3, 2), "float32"), np.zeros(shape, bool)
    assert jaxops.getitem(x, mask).shape == x[mask].shape
    assert_close(jaxops.setitem(x, mask, 7.0), x)


@pytest.mark.sample(9, triton=4)
@pytest.mark.parametrize("promise", [{}, {"deterministic": True}, {"indices_are_sorted": True}])
@pytest.mark.parametrize("reduction", ["min", "max"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_min_and_max_of_special_values(backend, x64, promise, reduction, dtype):
    special = np.array([-np.inf, -2, -1, 0, 1, np.inf, np.nan, -np.nan]).astype(jnp.dtype(dtype))
    x, first, second = (array.ravel() for array in np.meshgrid(special, special[1::2], special))
    indices, updates = np.arange(x.size).repeat(2), np.stack([first, second], 1).ravel()
    found = backend.run(
        functools.partial(jaxops.scatter, reduction=reduction, **promise), x, indices, updates
    )
    np.testing.assert_array_equal(np.asarray(found, float), write_at(x, indices, updates, reduction))


@pytest.mark.sample(triton=1, llvm=1)
@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32"])
def test_integer_means_floor_and_never_overflow(backend, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x, updates = np.array([high, low, 1], dtype), np.array([high, high - 1, low, low + 1, low + 2], dtype)
    indices = np.array([0, 0, 1, 1, 2])
    found = backend.run(functools.partial(jaxops.scatter, reduction="mean"), x, indices, updates)
    np.testing.assert_array_equal(found, write_at(x, indices, updates, "mean"))


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
@pytest.mark.parametrize("include_self", [False, True])
def test_integer_means_of_many_updates(rng, dtype, include_self):
    limits, indices = np.iinfo(dtype), rng.integers(0, 2, 300_000)
    x, updates = (rng.integers(limits.min, limits.max, size, dtype) for size in (3, indices.size))
    found = jaxops.scatter(x, indices, updates, 0, "mean", include_self=include_self)
    np.testing.assert_array_equal(found, write_at(x, indices, updates, "mean", include_self))


@pytest.mark.parametrize(
    ("dtype", "reduction", "update", "expected"),
    [("uint32", "max", 2**32 - 1, 2**32 - 1), ("float32", "update", 2**40, 2**40), ("uint8", "add", -1, 0)],
)
def test_python_integers_take_the_dtype_of_x(dtype, reduction, update, expected):
    assert jaxops.scatter(np.ones(1, dtype), 0, update, 0, reduction).tolist() == [expected]


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_the_last_of_many_wide_writes_wins(backend, rng, axis):
    x, indices = normal(rng, (2, 3, 3, 3)), rng.choice([-9, -1, 0, 3], (2, 4, 2))
    positions = [take_positions(x[0], member, axis) for member in indices]
    updates = normal(rng, np.shape(positions))
    found = backend.run(jax.vmap(functools.partial(jaxops.scatter, axis=axis)), x, indices, updates)
    assert_close(found, np.stack([write_at(*member, "update") for member in zip(x, positions, updates)]))


def test_start_10_and_updates_1_and_4_have_mean_5(backend):
    mean = functools.partial(jaxops.scatter, reduction="mean")
    assert backend.run(mean, np.array([10.0]), np.array([0, 0]), np.array([1.0, 4.0])) == 5


def test_a_small_index_writes_the_leading_block_only(backend):
    found = backend.run(
        functools.partial(jaxops.scatter_elements, axis=1), np.zeros((2, 3)), np.array([[2]]), 7.0
    )
    assert found.tolist() == [[0, 0, 7], [0, 0, 0]]


@pytest.mark.parametrize("reduction", ["add", "mul", "min", "update"])
def test_unique_indices(backend, rng, reduction):
    x, indices, updates = (
        normal(rng, (40, 33), "bfloat16"),
        rng.permutation(50)[:30],
        normal(rng, (30, 33), "bfloat16"),
    )
    found = backend.run(
        functools.partial(jaxops.scatter, reduction=reduction, unique_indices=True), x, indices, updates
    )
    assert_close(found, write_at(x, take_positions(x, indices), updates, reduction))


def test_complex_scatter(rng):
    x, indices, updates = normal(rng, 3, "complex64"), np.array([0, 0, 2]), normal(rng, 3, "complex64")
    for reduction in ("update", "add", "mul", "mean"):
        assert_close(
            jaxops.scatter(x, indices, updates, 0, reduction), write_at(x, indices, updates, reduction)
        )
