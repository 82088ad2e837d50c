import fractions
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.backends import assert_close, normal
from tests.support.index_oracle import (
    REDUCTIONS,
    numerical_gradient,
    positions_of,
    read_at,
    take_positions,
    write_at,
)

INDICES = np.array([2, 0, 2, 9, -1, 2, -7])


@pytest.mark.parametrize("mode", ["fill", "clip"])
def test_gather_and_scatter_add_are_adjoint(backend, rng, mode):
    x, y = normal(rng, (3, 4, 2)), normal(rng, (3, 7, 2))

    def sides(x, y):
        gathered = jaxops.gather(x, INDICES, 1, mode=mode, fill_value=0)
        scattered = jaxops.scatter(0 * x, INDICES, y, 1, "add", mode=mode)
        transposed = jax.linear_transpose(lambda x: jaxops.gather(x, INDICES, 1, mode=mode, fill_value=0), x)(
            y
        )
        return (gathered * y).sum(), (x * scattered).sum(), (x * transposed[0]).sum()

    expected = (read_at(x, take_positions(x, INDICES, 1, mode), 0).astype(float) * y).sum()
    assert_close(backend.run(sides, x, y), [expected] * 3)


@pytest.mark.sample(2, triton=1)
@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_first_and_second_derivatives(backend, rng, x64, reduction, include_self):
    packed = normal(rng, 11, "float64")
    if reduction == "mul":  # one, two and three zeros at a place
        packed[[2, 4, 5, 3, 8] if include_self else [4, 5, 6]] = 0
    positions = take_positions(packed[:4], INDICES)

    def ours(v):
        return jnp.sin(
            jaxops.scatter(v[:4], INDICES, v[4:], 0, reduction, include_self=include_self) + 1
        ).sum()

    def oracle(v):
        return np.sin(write_at(v[:4], positions, v[4:], reduction, include_self) + 1).sum()

    gradient = functools.partial(numerical_gradient, oracle)
    found = backend.run(lambda v: (jax.grad(ours)(v), jax.jacfwd(ours)(v), jax.hessian(ours)(v)), packed)
    assert_close(found[:2], [gradient(packed)] * 2, 1e-8)
    assert_close(found[2], numerical_gradient(gradient, packed, 1e-4), 1e-5)


@pytest.mark.sample(2, triton=1)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_gradients_through_slices_and_broadcast_updates(backend, rng, x64, reduction):
    key, packed = np.s_[::-2, [1, 1, 0], 1:], normal(rng, 21, "float64")

    def split(v):
        return v[:18].reshape(3, 2, 3), v[18:, None]

    def oracle(v):
        x, updates = split(v)
        return (write_at(x, positions_of(x)[key], updates, reduction, False) ** 2).sum()

    def ours(v):
        x, updates = split(v)
        return (jaxops.setitem(x, key, updates, reduction, include_self=False) ** 2).sum()

    assert_close(backend.run(jax.grad(ours), packed), numerical_gradient(oracle, packed), 1e-8)


@pytest.mark.sample(2)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_many_reads_of_a_16_bit_row_all_count(backend, dtype, deterministic):
    reads = 1024 if dtype == "bfloat16" else 4096
    total = jax.grad(lambda x: jaxops.gather(x, np.ones(reads, int), deterministic=deterministic).sum())
    assert backend.run(total, jnp.ones((2, 3), dtype)).tolist() == [[0] * 3, [reads] * 3]


def test_the_product_of_4_0_3(backend):
    gradient = jax.grad(lambda x: jaxops.segment_prod(x, np.zeros(3, int), 1)[0])
    assert backend.run(gradient, np.array([4.0, 0, 3])).tolist() == [0, 12, 0]


@pytest.mark.sample(triton=1, llvm=1)
@pytest.mark.parametrize(
    ("include_self", "expected"), [(True, [1, 3, 1, 1, 0]), (False, [0, 3, 1.5, 1.5, 0])]
)
def test_ties_share_the_gradient(backend, include_self, expected):
    def total(v):
        return 3 * jaxops.scatter(v[:2], [0, 0, 0], v[2:], 0, "max", include_self=include_self).sum()

    assert_close(backend.run(jax.grad(total), np.array([5.0, 0, 5, 5, 1])), np.array(expected))


@pytest.mark.sample(3, triton=1)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_dropped_nan_reaches_no_gradient(backend, reduction):
    total = jax.grad(lambda x, u: jaxops.scatter(x, [0, 5], u, 0, reduction).sum(), (0, 1))
    d_x, d_updates = backend.run(total, np.array([2.0, 3]), np.array([4.0, np.nan]))
    assert np.isfinite(d_x).all() and d_updates[1] == 0


@pytest.mark.sample(6, triton=3)
@pytest.mark.parametrize(
    "axes", [axes for axes in itertools.product([None, 1], [None, 0], [None, 2]) if axes != (None,) * 3]
)
@pytest.mark.parametrize(("reduction", "is_sorted"), [("update", False), ("add", True), ("max", False)])
def test_vmap_keeps_its_members_apart(backend, rng, axes, reduction, is_sorted):
    # 4 would be the next member's first row, and -5 the last of the one before.
    members = [normal(rng, (2, 4, 3)), np.array([[0, 3, 3, 4, 4], [-5, 0, 0, 1, 3]]), normal(rng, (2, 5, 3))]
    args = [batch[0] if axis is None else np.moveaxis(batch, 0, axis) for batch, axis in zip(members, axes)]

    def both(x, indices, updates):
        gathered, back = jax.vjp(
            lambda x: jaxops.gather(x, indices, fill_value=0, indices_are_sorted=is_sorted), x
        )
        return (
            gathered,
            back(updates)[0],
            jaxops.scatter(x, indices, updates, 0, reduction, indices_are_sorted=is_sorted),
        )

    def oracle(x, indices, updates):
        at = take_positions(x, indices)
        return read_at(x, at, 0), write_at(0 * x, at, updates, "add"), write_at(x, at, updates, reduction)

    each = [
        oracle(*(batch[0 if axis is None else i] for batch, axis in zip(members, axes))) for i in range(2)
    ]
    assert_close(backend.run(jax.vmap(both, axes), *args), [np.stack(parts) for parts in zip(*each)])
    assert len(jaxops.explain(jax.vmap(both, axes), *args).operations) == 3


def test_promises_do_not_survive_a_vmap_that_breaks_them(backend):
    take = functools.partial(jaxops.gather, indices_are_sorted=True, unique_indices=True)
    total = jax.grad(lambda x: jax.vmap(take, (None, 0))(x, np.array([[0, 1], [0, 1]])).sum())
    assert backend.run(total, np.ones(2, "float32")).tolist() == [2, 2]


def test_deterministic_reaches_the_gradient_of_a_gather():
    total = jax.grad(lambda x: jaxops.gather(x, INDICES, deterministic=True).sum())
    (operation,) = jaxops.explain(total, np.ones((4, 2), "float32"), device="H100").operations
    assert operation.name == "scatter" and "sort the indices" in operation.tiles


def others_products(values):
    """By exact fractions, for finite values."""
    whole = math.prod(map(fractions.Fraction, values))
    return np.array([float(whole / fractions.Fraction(value)) for value in values])


@pytest.mark.sample(triton=1, llvm=1)
@pytest.mark.parametrize(
    "factors",
    [
        [1e-30, -1e-30, 1e20],  # the product underflows
        [1e20, 1e20, -1e10, 1e-5],  # it overflows, as does the last gradient
        [1e30, 1e30, 1e-30, 1e-30, 3],  # only on the way
        [1.4] * 300 + [-1 / 1.4] * 301,  # so do the mantissas
    ],
    ids=len,
)
def test_the_gradient_of_a_product_out_of_range(backend, factors):
    data, ids = np.float32(factors), np.zeros(len(factors), int)
    found = backend.run(jax.grad(lambda x: jaxops.segment_prod(x, ids, 1)[0]), data)
    with np.errstate(over="ignore"):
        expected = others_products(data.tolist()).astype("float32")
    np.testing.assert_allclose(found, expected, rtol=1e-6 * len(factors), atol=np.finfo("float32").tiny)


@pytest.mark.sample(triton=1, llvm=1)
@pytest.mark.parametrize("unique", [False, True])
def test_the_gradient_of_a_product_beside_infinities_and_nan(backend, unique):
    def total(x, updates):
        return jaxops.scatter(x, [2, 3, 4, 5], updates, 0, "mul", unique_indices=unique).sum()

    x, updates = np.float32([np.inf, np.nan, 2, -np.inf, 0, np.nan]), np.float32([3, 5, np.inf, 7])
    found = backend.run(jax.grad(total, (0, 1)), x, updates)
    assert_close(found, (np.append([1, 1], updates), x[2:]))


def test_the_gradient_of_a_long_product_whose_mantissas_alone_overflow():
    data = np.tile(np.float32([1.25, 1.25, 0.64]), 3000)
    found = jax.jit(jax.grad(lambda x: jaxops.segment_prod(x, np.zeros(len(x), int), 1)[0]))(data)
    np.testing.assert_allclose(found, data.prod(dtype="float64") / data, rtol=1e-3)


def test_the_gradient_of_a_complex_product(rng):
    data, ids = normal(rng, 6, "complex64"), np.array([0, 0, 0, 1, 1, 1])
    data[4] = 0
    found = jax.jit(jax.jacfwd(lambda x: jaxops.segment_prod(x, ids, 2).sum(), holomorphic=True))(data)
    assert_close(found, np.array([np.prod(data[(ids == ids[at]) & (np.arange(6) != at)]) for at in range(6)]))


@pytest.mark.parametrize(
    ("dtype", "call"),
    [
        ("float32", lambda at, x: at(x)[INDICES[:3]].multiply(np.float32([2, 3, 5]))),
        ("int32", lambda at, x: at(x)[INDICES[:3]].get()),
        ("int32", lambda at, x: at(x)[INDICES[:3]].add(x)),
    ],
    ids=["mul", "gather", "add"],
)
def test_what_is_linear_transposes(backend, dtype, call):
    x, cotangent = np.zeros(3, dtype), np.array([1, 10, 100], dtype)
    matrix = np.stack([call(lambda x: jnp.asarray(x).at, unit) for unit in np.eye(3, dtype=dtype)])
    assert_close(
        backend.run(lambda y: jax.linear_transpose(functools.partial(call, jaxops.at), x)(y), cotangent),
        [matrix @ cotangent],
    )


def test_a_product_transposes_in_unique_updates_and_serves_gmres():
    x = np.float32([2, 3, 4])
    scale = functools.partial(jaxops.scatter, reduction="mul")
    (found,) = jax.linear_transpose(lambda u: scale(x, [2, 0], u, unique_indices=True), x[:2])(10 * x)
    assert found.tolist() == [160, 40]
    with pytest.raises(TypeError, match="not linear"):
        jax.linear_transpose(lambda u: scale(x, [2, 2], u), x[:2])(x)
    solved, _ = jax.scipy.sparse.linalg.gmres(lambda v: scale(v, [0, 0, 2], x), jnp.float32([6, 1, 4]))
    assert_close(solved, np.ones(3), 1e-4)
