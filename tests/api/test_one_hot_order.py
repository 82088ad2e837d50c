"""A one-hot's claim of order, after anything has been done to its leaves."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import OneHot, einsum, one_hot
from tests.support.backends import assert_close, normal, widened

CLAIMS = {
    "sorted": lambda ids: one_hot(ids, 4, indices_are_sorted=True),
    "prepared": lambda ids: one_hot(ids, 4).prepare(),
}
# Each keeps the shape. The ids are square, and every row of them is sorted.
CHANGES = {
    "stack, then take a column": lambda make, ids: jax.tree.map(lambda x: x[:, 9], jax.vmap(make)(ids)),
    "reverse": lambda make, ids: jax.tree.map(lambda x: x[::-1], make(ids[0])),
    "repeat one entry": lambda make, ids: jax.tree.map(lambda x: x.at[1].set(x[0]), make(ids[0])),
}


@pytest.fixture
def ids(rng, monkeypatch):
    monkeypatch.setattr("jaxops._backends.xla.sparse.CPU_CHUNK_ELEMENTS", 512)  # so that XLA groups rows
    return np.sort(rng.integers(0, 4, (24, 24), "int32"), 1)


def experts_and_sums(hot, x, weights):
    return einsum("te,ti,eio->to", hot, x, weights), einsum("te,ti->ei", hot, x)


def expected_of(ids, x, weights):
    return np.einsum("ti,tio->to", widened(x), weights[ids]), np.eye(4)[ids].T @ x


@pytest.mark.sample(triton=1, llvm=1)
@pytest.mark.parametrize("claim", CLAIMS)
def test_a_changed_one_hot_is_right(backend, rng, ids, claim):
    x, weights = normal(rng, (24, 8)), normal(rng, (4, 8, 8))
    hots = [change(CLAIMS[claim], ids) for change in CHANGES.values()]
    expected = [expected_of(np.asarray(hot.indices), x, weights) for hot in hots]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *hots)
    each = functools.partial(experts_and_sums, x=x, weights=weights)
    mapped = jax.vmap(each) if claim == "prepared" else functools.partial(jax.lax.map, each)
    assert_close(backend.run(mapped, stacked), [np.stack(part) for part in zip(*expected)])


@pytest.mark.parametrize(
    ("claim", "ids", "order", "expected"),
    [
        ("sorted", [9, 0, 0, 2, -1], None, [0, 1, 2, 3, 4]),  # a sort would have moved the padding
        ("sorted", [0, -1, 0, 2, 3], None, [1, 0, 2, 3, 4]),
        ("prepared", [1, 0, 1], [1, 0, 2], [1, 0, 2]),
        ("prepared", [1, 0, 1], [1, 0, 0], [1, 0, 2]),
        ("prepared", [1, 0, 1], [1, 0, 7], [1, 0, 2]),
    ],
)
def test_a_true_claim_is_kept_and_a_false_one_is_mended(claim, ids, order, expected):
    hot = dataclasses.replace(CLAIMS[claim](ids), order=order and jnp.array(order))
    assert hot.checked(trusts_order=False).order.tolist() == expected


@pytest.mark.parametrize("claim", CLAIMS)
def test_only_a_rebuilt_one_hot_is_checked(ids, claim):
    def total(hot):
        return einsum("te,t->e", hot, jnp.ones(24))

    assert "true_order" not in str(jax.make_jaxpr(lambda ids: total(CLAIMS[claim](ids)))(ids[0]))
    hot = CLAIMS[claim](ids[0])
    replaced = dataclasses.replace(hot, indices=ids[:, 9])
    assert "true_order" in str(jax.make_jaxpr(total)(hot))
    assert "true_order" in str(jax.make_jaxpr(lambda: total(replaced))())
    again = replaced.prepare()
    if claim == "sorted":
        assert "true_order" in str(jax.make_jaxpr(lambda: total(again))())
    else:
        assert again.order.tolist() == np.argsort(ids[:, 9], stable=True).tolist()


@pytest.mark.parametrize("claim", CLAIMS)
def test_a_claim_is_checked_on_each_shard(ids, claim):
    mesh = jax.make_mesh((min(jax.device_count(), 2),), ("d",), (jax.sharding.AxisType.Auto,))
    count = jax.shard_map(
        lambda hot: jax.lax.psum(einsum("te->e", hot), "d"), mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P()
    )
    assert_close(jax.jit(count)(CLAIMS[claim](ids[0])), np.bincount(ids[0], minlength=4))


@pytest.mark.sample(triton=1)
@pytest.mark.parametrize(
    "make",
    [
        lambda: OneHot(np.array([1, 200], "uint8"), 300),
        lambda: OneHot([1, 200], np.int64(300)),
        lambda: jax.tree.map(lambda x: x.astype("uint8"), one_hot([1, 200], 300).prepare()),
    ],
)
def test_indices_of_any_integer_dtype_reach_every_class(backend, make):
    hot = make()
    assert backend.run(lambda hot: einsum("ec,c->e", hot, jnp.arange(300.0)), hot).tolist() == [1, 200]
    assert hot.todense().sum(0).nonzero()[0].tolist() == [1, 200]


def test_the_constructor_takes_what_stands_for_a_leaf():
    ids, table = np.array([[0, 3], [2, 1]]), np.float32([5, 6, 7, 8])

    def look_up(hot):
        return einsum("ec,c->e", hot, table)

    assert jax.eval_shape(look_up, OneHot(jax.ShapeDtypeStruct((3,), "uint8"), 4)).shape == (3,)
    assert_close(jax.vmap(look_up, (OneHot(1, 4),))(one_hot(ids, 4)), table[ids.T])
    for leaf in (None, jax.P("m"), np.zeros(3, jax.dtypes.float0)):
        assert OneHot(leaf, 4).indices is leaf


def test_the_constructor_checks_as_one_hot_does():
    assert not OneHot(np.array([2**32 + 1]), 3).todense().any()
    with pytest.raises(TypeError, match=re.escape("indices must be integers")):
        OneHot(np.ones(2), 3)


def test_preparing_a_sorted_one_hot_in_a_loop_keeps_its_structure():
    hot = one_hot(np.array([0, 1, 1]), 2, indices_are_sorted=True)
    carried, _ = jax.lax.scan(lambda hot, _: (hot.prepare(), None), hot, length=2)
    assert einsum("ed->d", carried).tolist() == [1, 2]
