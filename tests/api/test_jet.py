"""Taylor series through every primitive, against derivatives of the same function in plain JAX."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jet
from jax.experimental.sparse import BCSR

import jaxops
from tests.support.backends import assert_close, normal, widened

IDS = np.array([2, 0, 2, 1, 1], "int32")
HOT = np.eye(3, dtype="float32")[IDS]
POINTERS, ROWS = np.array([0, 2, 2, 5], "int32"), np.eye(3, dtype="float32")[[0, 0, 2, 2, 2]]


def by_segment(x, absent):
    return jnp.where(HOT[..., None] > 0, x[:, None], absent)


# Each is a function of x, of shape (5, 4), and of the ids, beside the same in plain JAX.
CALLS = {
    "einsum": (lambda x, i: jaxops.einsum("ni,nj,nk->ik", x, x, x), lambda x: x.T @ (x * x.sum(1)[:, None])),
    "epilogue": (
        lambda x, i: jaxops.einsum("ni,nj", x, x, alpha=x[0, 0], addend=x[1], beta=x[2, 2]),
        lambda x: x[0, 0] * x.T @ x + x[2, 2] * x[1],
    ),
    "diagonal": (lambda x, i: jaxops.einsum("ii->i", x[:4]), lambda x: jnp.diag(x[:4])),
    "gather": (
        lambda x, i: jaxops.gather(x, i + 3, fill_value=7),
        lambda x: jnp.pad(x, 1, constant_values=7)[IDS + 4, 1:-1],
    ),
    "clip": (lambda x, i: jaxops.gather(x, i + 3, mode="clip"), lambda x: x[np.minimum(IDS + 3, 4)]),
    "raise": (lambda x, i: jaxops.gather(x, i, mode="raise"), lambda x: x[IDS]),
    "ds": (lambda x, i: jaxops.at(x)[jax.ds(i[0], 2)].add(x[:2]), lambda x: x.at[2:4].add(x[:2])),
    "update": (lambda x, i: jaxops.scatter(x, i, x), lambda x: x[np.array([1, 4, 2, 3, 4])]),
    "sum": (lambda x, i: jaxops.segment_sum(x, i, 3), lambda x: HOT.T @ x),
    "mean": (lambda x, i: jaxops.segment_mean(x, i, 3), lambda x: (HOT / HOT.sum(0)).T @ x),
    "prod": (
        lambda x, i: jaxops.segment_prod(x, i, 3),
        lambda x: jnp.stack([x[1], x[3] * x[4], x[0] * x[2]]),
    ),
    "max": (lambda x, i: jaxops.segment_max(x, i, 3), lambda x: by_segment(x, -99).max(0)),
    "argmax": (
        lambda x, i: x[0] * jaxops.segment_argmax(x, i, 3),
        lambda x: x[0] * by_segment(x, -99).argmax(0),
    ),
    "logsumexp": (lambda x, i: jaxops.segment_logsumexp(x, i, 3), lambda x: jnp.log(HOT.T @ jnp.exp(x))),
    "softmax": (
        lambda x, i: jaxops.segment_softmax(x, i, 3),
        lambda x: jnp.exp(x) / (HOT @ HOT.T @ jnp.exp(x)),
    ),
    "var": (
        lambda x, i: jaxops.segment_var(x, i, 3),
        lambda x: (HOT / HOT.sum(0)).T @ x**2 - ((HOT / HOT.sum(0)).T @ x) ** 2,
    ),
    "one_hot": (
        lambda x, i: jaxops.einsum("ed,ef,ef->df", jaxops.one_hot(i, 3), x, x),
        lambda x: HOT.T @ x**2,
    ),
    "csr": (
        lambda x, i: jaxops.matmul(BCSR((x[:, 0], i, POINTERS + 0 * i[0]), shape=(3, 5)), x),
        lambda x: ROWS.T @ (x[:, :1] * x[IDS]),
    ),
    "max_of_sums": (
        lambda x, i: jaxops.einsum("ik,jk->ij", x, x, combine="add", reduction="max"),
        lambda x: (x[:, None] + x).max(-1),
    ),
    "min_of_products": (
        lambda x, i: jaxops.einsum("ik,jk->ij", x, x, reduction="min"),
        lambda x: (x[:, None] * x).min(-1),
    ),
    "logsumexp_of_sums": (
        lambda x, i: jaxops.einsum("ik,jk->ij", x, x, combine="add", reduction="logsumexp"),
        lambda x: jnp.log(jnp.exp(x[:, None] + x).sum(-1)),
    ),
    "max_of_neighbours": (
        lambda x, i: jaxops.einsum("ed,ef->df", jaxops.one_hot(i, 3), x, reduction="max"),
        lambda x: by_segment(x, -99).max(0),
    ),
}


def derivatives(function, path):
    def along(t):
        return function(sum(term * t**k / math.factorial(k) for k, term in enumerate(path)))

    orders = [along]
    for _ in path[1:]:
        orders.append(jax.jacfwd(orders[-1]))
    return [order(0.0) for order in orders]


def series(function, path):
    return jet.jet(function, [path[0]], [list(path[1:])])


@pytest.mark.sample(12)
@pytest.mark.parametrize("name", CALLS)
def test_series(rng, name):
    ours, plain = CALLS[name]
    path = normal(rng, (4, 5, 4)) / 2

    # Through an inner jit the ids get a series too, of zeros.
    def found(path, ids):
        return series(lambda x: jax.jit(ours)(x, ids), path)

    with jax.default_matmul_precision("highest"):
        assert_close(jax.jit(found)(path, IDS), jax.jit(functools.partial(derivatives, plain))(path))


def test_the_gradient_of_a_series(rng):
    def gradient(expand, function):
        return jax.jit(jax.grad(lambda path: jnp.sin(jax.tree.leaves(expand(function, path))[-1]).sum()))

    path = normal(rng, (3, 5, 4)) / 2
    with jax.default_matmul_precision("highest"):
        found = gradient(series, lambda x: jaxops.matmul(jaxops.segment_logsumexp(x, IDS, 3), x.T))(path)
        assert_close(found, gradient(derivatives, lambda x: CALLS["logsumexp"][1](x) @ x.T)(path))


def derivatives_along(fn, x, direction):
    """The first three, by nested JVPs."""
    found, along = [], lambda t: fn(x + t * direction)
    for _ in range(3):
        along = functools.partial(lambda inner, t: jax.jvp(inner, (t,), (1.0,))[1], along)
        found.append(along(0.0))
    return found


@pytest.mark.parametrize(("combine", "reduction"), [("mul", "add"), ("add", "max"), ("add", "logsumexp")])
@pytest.mark.slow
def test_a_sliced_plan(rng, combine, reduction):
    def ring(a, **limit):
        path = [(0, 1), (0, 2), (0, 1)]
        return jaxops.einsum(
            "ik,jk,il,jl->", *[a] * 4, optimize=path, combine=combine, reduction=reduction, **limit
        )

    a, direction = normal(rng, (2, 12, 2))
    sliced = functools.partial(ring, memory_limit=200)
    assert "scan" in str(jax.make_jaxpr(sliced)(a))
    found = jax.jit(lambda a, d: jet.jet(sliced, (a,), ([d, 0 * d, 0 * d],))[1])(a, direction)
    assert_close(
        jnp.stack(found), np.stack(jax.jit(functools.partial(derivatives_along, ring))(a, direction)), 1e-4
    )


def test_a_large_operand_that_needs_a_mask(rng):
    x, w, src = normal(rng, (1024, 256)), normal(rng, (256, 4)), rng.integers(1024, size=20_000)

    def layer(x):
        return jaxops.einsum("es,si,io->eo", jaxops.one_hot(src, 1024), x, w)

    assert_close(jet.jet(layer, (x,), ([x],))[1], [(widened(x) @ w)[src]])


def test_a_logsumexp_scatter_that_includes_the_old_value(rng):
    def into(x):
        return jaxops.scatter(x[:3], [0, 2, 2, 0], x[3:], reduction="logsumexp")

    def plain(x):
        return jnp.stack([jax.nn.logsumexp(x[np.array(some)]) for some in ([0, 3, 6], [1], [2, 4, 5])])

    x, d = normal(rng, (2, 7))
    assert_close(
        jnp.stack(jet.jet(into, (x,), ([d, 0 * d, 0 * d],))[1]), np.stack(derivatives_along(plain, x, d))
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_floats_that_are_moved_as_bits(dtype):
    def update(x, start):
        return jaxops.at(jaxops.at(x)[[0, 0]].mean(x[1:3]))[jax.ds(start, 1)].set(x[:1])

    x, direction = jnp.ones(4, dtype), jnp.array([1, 2, 3, 4], dtype)
    _, (first,) = jet.jet(lambda x: update(x, jnp.int32(3)), (x,), ([direction],))
    np.testing.assert_array_equal(widened(first), [2, 2, 3, 1])


@pytest.mark.slow
def test_the_gradient_of_a_product():
    gradient = jax.grad(lambda x: jaxops.segment_prod(x, [0, 0, 0], 1)[0])
    found = jet.jet(gradient, (jnp.float32([0, 2, 3]),), ([jnp.ones(3), jnp.zeros(3)],))
    assert_close(found, (np.array([6, 0, 0]), np.array([5, 3, 2]), np.full(3, 2)))
