"""A one-hot as the indices of gather and scatter, and as segment ids."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import one_hot
from tests.support.backends import abstract, assert_close, normal, widened

CLASSES = 6
# Padding of either sign lies at either end, and class 3 is empty.
SORTED = np.int32([9, -1, 0, 0, 1, 2, 2, 2, 4, 4, 5, 5, 5, 6, -2])
SHUFFLED = np.random.default_rng(0).permutation(SORTED)
# The indices, and the one-hot that a function of them uses.
KINDS = {
    "plain": (SHUFFLED, lambda ids: one_hot(ids, CLASSES)),
    "sorted": (SORTED, lambda ids: one_hot(ids, CLASSES, indices_are_sorted=True)),
    "prepared": (SHUFFLED, lambda ids: one_hot(ids, CLASSES).prepare()),
    "rebuilt": (
        SORTED,
        lambda ids: jax.tree.map(lambda x: x, one_hot(ids, CLASSES, indices_are_sorted=True)),
    ),
    "stale": (
        SHUFFLED,
        lambda ids: jax.tree.map(lambda _: ids, one_hot(SORTED, CLASSES, indices_are_sorted=True)),
    ),
}
REDUCTIONS = {
    "sum": lambda rows: rows.sum(0),
    "prod": lambda rows: rows.prod(0),
    "min": lambda rows: rows.min(0, initial=np.inf),
    "max": lambda rows: rows.max(0, initial=-np.inf),
    "mean": lambda rows: rows.sum(0) / max(len(rows), 1),
    "logsumexp": lambda rows: np.logaddexp.reduce(rows, 0, initial=-np.inf),
}


def segments(name, data, ids):
    data, members = widened(data), [np.flatnonzero(ids == segment) for segment in range(CLASSES)]
    if name == "softmax":
        weights = np.zeros_like(data)
        for rows in members:
            weights[rows] = np.exp(data[rows]) / np.exp(data[rows]).sum(0)
        return weights
    if name.startswith("arg"):
        nothing = np.full(data.shape[1:], len(data))
        return np.stack([rows[getattr(data[rows], name)(0)] if rows.size else nothing for rows in members])
    return np.stack([REDUCTIONS[name](data[rows]) for rows in members])


@pytest.mark.sample(3, triton=2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", [*REDUCTIONS, "softmax", "argmin", "argmax"])
def test_segments(backend, rng, name, kind):
    (ids, make), data = KINDS[kind], normal(rng, (len(SORTED), 3))
    found = backend.run(lambda data, ids: getattr(jaxops, f"segment_{name}")(data, make(ids)), data, ids)
    assert_close(found, segments(name, data, ids))


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["prod", "max", "mean", "softmax", "logsumexp"])
def test_derivatives_and_batches_with_an_order(backend, rng, name):
    data, ids = normal(rng, (2, len(SORTED), 3)), np.stack([SHUFFLED, SHUFFLED[::-1]])
    cotangent, step = normal(rng, segments(name, data[0], SHUFFLED).shape), normal(rng, data.shape[1:])
    cotangent[3] = 0

    def slope(data, ids):
        hot = one_hot(ids, CLASSES).prepare()
        pull_back = jax.vjp(lambda data: getattr(jaxops, f"segment_{name}")(data, hot), data)[1]
        return (pull_back(cotangent)[0] * step).sum()

    def expected(data, ids):
        ends = (np.nan_to_num(segments(name, widened(data) + h * widened(step), ids)) for h in (1e-6, -1e-6))
        return (np.subtract(*ends) * cotangent).sum() / 2e-6

    found = backend.run(
        lambda data, ids: [jax.vmap(slope)(data, ids), jax.vmap(slope, (0, None))(data, ids[0])], data, ids
    )
    assert_close(found, [np.array(list(map(expected, data, each))) for each in (ids, ids[[0, 0]])])


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", KINDS)
def test_gather_and_scatter(backend, rng, kind):
    ids, make = KINDS[kind]
    ids, x, updates = ids.reshape(3, 5), normal(rng, (2, CLASSES)), normal(rng, (2, 3, 5))
    matrix, written = np.float64(ids[..., None] == np.arange(CLASSES)), x.copy()
    for at in zip(*np.nonzero(matrix)):
        written[:, at[2]] = updates[:, *at[:2]]

    def everything(x, updates, ids):
        read, pull_back = jax.vjp(lambda x: jaxops.gather(x, make(ids), 1), x)
        writes = [jaxops.scatter(x, make(ids), updates, -1, reduction) for reduction in ("add", "update")]
        return read, pull_back(updates), writes

    summed = np.einsum("fab,abc->fc", updates, matrix)
    expected = np.einsum("fc,abc->fab", x, matrix), summed, x + summed, written
    assert_close(backend.run(everything, x, updates, ids), expected)


def test_padding_reads_zero_unless_told():
    hot, x = one_hot([1, -1, 2], 2), jnp.array([7, 8])
    assert jaxops.gather(x, hot).tolist() == (hot @ x).tolist() == [8, 0, 0]
    assert jaxops.gather(x, hot, fill_value=5).tolist() == [8, 5, 5]
    assert jaxops.gather(x, one_hot(1, 2).prepare()) == 8
    assert jaxops.segment_sum(jnp.ones(3), hot.prepare(), 2, bucket_size=2).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("kind", "method"),
    [("plain", "sort"), ("sorted", "reduce"), ("prepared", "reduce"), ("rebuilt", "reduce")],
)
def test_a_known_order_spares_the_sort(kind, method):
    def layer(x, ids):
        hot = KINDS[kind][1](ids)
        return jaxops.segment_softmax(jaxops.gather(x, hot), hot)[0, 0]

    with jaxops.options(deterministic=True):
        explained = jaxops.explain(
            jax.grad(layer), abstract((CLASSES, 8)), abstract((99,), "int32"), device="H100"
        )
    tiles = [step.tiles for step in explained.operations if step.name == "scatter"]
    assert len(tiles) == 3 and all(each.startswith(method) for each in tiles)


HOT, X = one_hot([0, 1, 2], 4), np.ones((3, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxops.gather(X, HOT), r"4 classes, but axis 0 of x, of shape \(3, 2\), has 3"),
        (lambda: jaxops.scatter(X, HOT, 1, -1), "4 classes, but axis -1 of x"),
        (lambda: jaxops.segment_sum(X, HOT, 5), "num_segments is 5, but the one_hot has 4 classes"),
        (lambda: jaxops.segment_sum(X[:2], HOT), "one id for each row"),
        (lambda: jaxops.segment_sum(X, HOT, mode="clip"), "is padding, so leave out mode"),
        (lambda: jaxops.gather(np.ones(4), HOT, wrap_negative_indices=True), "is padding"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
