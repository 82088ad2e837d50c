"""`jaxops.at(x)` in place of `x.at`, and what eager calls compile."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.backends import abstract, assert_close, normal

X = normal(np.random.default_rng(0), (7, 6))
IDS = np.array([2, 0, 2, -1], "int32")
UFUNCS = {"subtract": np.subtract, "mul": np.multiply, "divide": np.divide, "power": np.power}


def test_it_has_every_method():
    assert {name for name in dir(jnp.ones(1).at[0]) if name[0] != "_"} - {*dir(jaxops.at(X)[0])} == {
        "array",
        "index",
    }


@pytest.mark.sample(1, xla=4)
@pytest.mark.parametrize("method", UFUNCS)
def test_arithmetic(backend, rng, method):
    x, values = abs(X) + 1, rng.uniform(0.5, 1.5, (4, 6)).astype("float32")
    UFUNCS[method].at(expected := x.astype(float), IDS, values)

    def update(x, values):
        return getattr(jaxops.at(x)[IDS], method)(values)

    def in_turn(x, values):
        for row, value in zip(IDS, values):
            x = x.at[row].set(getattr(jnp, UFUNCS[method].__name__)(x[row], value))
        return x

    def gradient(function):
        return jax.grad(lambda *arguments: (function(*arguments) * X).sum(), (0, 1))

    found = backend.run(lambda *arguments: (update(*arguments), gradient(update)(*arguments)), x, values)
    assert_close(found, (expected, jax.jit(gradient(in_turn))(x, values)))


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [("float32", np.uint8(3), 2), ("int32", np.int8(-128), 133), ("uint8", 6, 255), ("int32", [True], 4)],
)
def test_subtracting_what_has_no_negative(dtype, values, expected):
    assert jaxops.at(np.full(2, 5, dtype))[[0]].subtract(values).tolist() == [expected, 5]


def test_apply_repeats_and_drops():
    found = jaxops.at(jnp.ones((3, 2)))[[0, 0, -1, 7], 1].apply(lambda x: 2 * x + 1)
    assert found.tolist() == [[1, 7], [1, 1], [1, 3]]


KEYS = {
    "alone": lambda k: jax.ds(k, 3),
    "two": lambda k: (jax.ds(1, 2), None, jax.ds(k, 3)),
    "beside_an_array": lambda k: (IDS[1:], jax.ds(k, 3)),
    "beside_one_index": lambda k: (IDS[:1], jax.ds(k, 3)),
    "beside_a_stride": lambda k: (jax.ds(k, 3), slice(None, None, -2)),
}


@pytest.mark.sample(4)
@pytest.mark.parametrize("mode", ["fill", "clip"])
@pytest.mark.parametrize("name", KEYS)
def test_a_dynamic_slice(name, mode):
    def uses(at, x, k):
        place = at(x)[KEYS[name](k)]
        read = place.get(mode=mode, fill_value=9)
        return read, place.set(2 * read, mode=mode), place.add(read, mode=mode)

    def with_gradient(at):
        def both(x, k):
            values, pull_back = jax.vjp(lambda x: uses(at, x, k), x)
            return values, pull_back(values)

        return jax.jit(both)

    ours, theirs = with_gradient(jaxops.at), with_gradient(lambda x: x.at)
    wrapped = X.shape[name not in ("alone", "beside_a_stride")] - 4  # jax 0.10 does not always wrap a start
    for k, same in ((0, 0), (2, 2), (-4, wrapped), (5, 5), (-20, -20)):
        assert_close(ours(X, k), theirs(X, same))


def test_a_dynamic_slice_with_a_stride_under_vmap():
    found = jax.vmap(lambda k: jaxops.getitem(X, jax.ds(k, 3, 2), fill_value=0))(jnp.array([0, 2, 3]))
    assert_close(found, np.stack([X[0:5:2], X[2:7:2], np.zeros((3, 6))]))


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (jax.ds(5, 3), IndexError, "index 7 is out of range for axis 0"),
        (jax.ds(0, 8), IndexError, "spans 8 exceeds axis 0 of size 7"),
        (jax.ds(IDS, 2), ValueError, "start of a jax.ds must be a scalar"),
    ],
)
def test_a_bad_dynamic_slice(key, error, message):
    with pytest.raises(error, match=message):
        jaxops.getitem(X, key, mode="raise")


SYMBOLIC_KEYS = {
    "tail": lambda n: np.s_[1:],
    "inner": lambda n: np.s_[1:-1, 2:],
    "last": lambda n: np.s_[-3:],
    "reversed": lambda n: np.s_[::-1],
    "strided": lambda n: np.s_[-2::-2],
    "with_an_array": lambda n: np.s_[:2, [3, 0]],
    "bound": lambda n: np.s_[:, : n // 2],
    "integer": lambda n: np.s_[-1, 1:],
}


@pytest.mark.parametrize("name", SYMBOLIC_KEYS)
def test_slices_of_a_symbolic_axis(name):
    def uses(x):
        key = SYMBOLIC_KEYS[name](x.shape[0])
        return jaxops.getitem(x, key), jaxops.at(x)[key].add(x[key])

    exported = jax.export.export(jax.jit(uses))(abstract(jax.export.symbolic_shape("n, 6")))
    for x in (X, X[:1]):
        key, doubled = SYMBOLIC_KEYS[name](len(x)), x.copy()
        doubled[key] *= 2
        assert_close(exported.call(x), (x[key], doubled))


@contextlib.contextmanager
def compilations():
    seen = []

    def note(event, duration, **_):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


@pytest.mark.parametrize(
    "key",
    [lambda k: np.s_[k : k + 3], lambda k: np.s_[k, k : k + 2], lambda k: np.s_[k : k + 4 : 2, [5, 1]]],
    ids=["alone", "beside_an_integer", "strided"],
)
def test_an_eager_slice_compiles_once(key):
    x = jnp.asarray(X)
    for k in range(4):
        with compilations() as seen:
            found = jaxops.getitem(x, key(k)), jaxops.at(x)[key(k)].set(0.0)
        assert bool(seen) == (k == 0)
        (cleared := X.copy())[key(k)] = 0
        assert_close(found, (X[key(k)], cleared))


def test_eager_calls_follow_each_change_of_settings():
    x, ids = jnp.asarray(X), jnp.array([9])
    for fill in (0.0, -0.0):
        assert np.signbit(jaxops.gather(x, ids, fill_value=fill)).all() == np.signbit(fill)
    jaxops.matmul(x, x, transpose_a=True)
    with pytest.raises(TypeError, match="transpose_a must be True or False"):
        jaxops.matmul(x, x, transpose_a=1)
    with jaxops.options(backend="pallas"), pytest.raises(ValueError, match="pallas"):
        jaxops.matmul(x, x, transpose_a=True)
    with pytest.raises(IndexError, match="index 9"):
        jaxops.gather(x, ids, mode="raise")
    with jax.disable_jit():
        assert_close(jaxops.gather(x, ids, mode="clip"), X[-1:])


def test_a_refused_call_does_not_spoil_an_equal_one():
    x = jnp.asarray(X)
    for _ in range(2):  # the bad call comes both before and after the good one
        with pytest.raises(TypeError, match="axes must be"):
            jaxops.transpose(x, (-1.0, 0))
        assert_close(jaxops.transpose(x, (-1, 0)), X.T)
        with pytest.raises(TypeError, match="axes must be"):
            jaxops.tensordot(x, x, ((True,), (True,)))
        assert_close(jaxops.tensordot(x, x, ((1,), (1,))), X @ X.T)


@pytest.mark.parametrize("key", [np.s_[1:3], jax.ds(1, 2)], ids=["slice", "ds"])
def test_a_write_to_a_window_keeps_a_weak_type(key):
    x = jax.lax.broadcast(2.0, (4,))
    assert jax.typeof(jaxops.at(x)[key].set(1.0)) == jax.typeof(x.at[key].set(1.0)) == jax.typeof(x)


def test_a_traced_slice_names_the_cure():
    with pytest.raises(TypeError, match=r"getitem: a slice bound .*jax\.ds"):
        jax.eval_shape(lambda k: jaxops.getitem(X, slice(k, k + 2)), 0)


BAD_LISTS = [
    ([2**70], IndexError, f"hold {2**70}, which does not fit"),
    ([-1, 2**63], IndexError, f"hold {2**63}, which does not fit"),
    ([[0, 1], [2]], ValueError, r"must be rectangular, but a list holds items of shapes \(2,\) and \(1,\)"),
    ([[True], True], ValueError, "must be rectangular"),
    ([0, {}], TypeError, "must be integers, not dict"),
]


@pytest.mark.parametrize(("name", "bad"), list(itertools.product(["gather", "getitem"], BAD_LISTS)))
def test_a_bad_list_of_indices(name, bad):
    indices, error, message = bad
    with pytest.raises(error, match=f"{name}: .*{message}"):
        getattr(jaxops, name)(X, indices)
    with pytest.raises(error, match=f"{name}: "):
        jax.eval_shape(lambda i: getattr(jaxops, name)(X, [i, *indices]), 0)
