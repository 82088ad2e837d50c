"""Aligned, wide cases, which every backend must serve."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.backends import ALIGNED, assert_close, normal, operands_of, widened
from tests.support.contractions import sized

pytestmark = pytest.mark.backends(*ALIGNED)
# TF32 keeps as many bits as float16.
TF32 = 2e-3


def random_aligned_contraction(rng):
    """Labels in any order, with those of a matrix product where the copy engine needs them."""
    sizes = {label: 16 * int(rng.integers(1, 7)) for label in "mnk"}
    sizes |= {label: int(rng.integers(1, 4)) for label in "bijl"}
    terms = []
    for matrix, others in (("mk", "bil"), ("kn", "bjl"), ("mn", "bij")):
        first, last = rng.permutation(list(matrix))
        terms.append("".join(rng.permutation([first, *others])) + last)
    return "{},{}->{}".format(*terms), sizes


@pytest.mark.sample(2, triton=1, pallas=1)
@pytest.mark.parametrize(
    ("equation", "sizes", "dtype"),
    [
        ("mhk,khn->hmn", "m=128 h=2 k=192 n=256", "bfloat16"),
        ("bqhd,bkhd->bhqk", "b=2 q=72 k=48 h=2 d=32", "float16"),
        ("km,nk->nm", "m=48 k=80 n=24", "float16"),
        ("kbm,kbn->bmn", "m=136 b=2 k=72 n=40", "float32"),
    ],
)
def test_contractions(backend, rng, equation, sizes, dtype):
    operands = operands_of(rng, equation, sized(sizes), dtype)
    found = backend.run(functools.partial(jaxops.einsum, equation), *operands, precision="default")
    assert_close(found, np.einsum(equation, *map(widened, operands)), TF32 if dtype == "float32" else None)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sample(1)
def test_random_contractions(backend, seed):
    rng = np.random.default_rng(seed)
    equation, sizes = random_aligned_contraction(rng)
    operands = operands_of(rng, equation, sizes, ("bfloat16", "float16", "float32")[seed % 3])
    einsum = functools.partial(jaxops.einsum, equation, preferred_element_type="float32")
    expected = np.einsum(equation, *map(widened, operands), optimize=True)
    assert_close(
        backend.run(einsum, *operands, precision="default"), expected, TF32 if seed % 3 == 2 else None
    )


@pytest.mark.sample(2, triton=1, pallas=1)
@pytest.mark.parametrize("shape", [(), (80,), (72, 1), (2, 1, 1), (2, 72, 80)])
def test_the_epilogue(backend, rng, shape):
    a, b, c = (normal(rng, each, "bfloat16") for each in ((72, 2, 32), (2, 32, 80), shape))
    einsum = functools.partial(jaxops.einsum, "mbk,bkn->bmn", beta=-3)
    found = backend.run(lambda a, b, c, alpha: einsum(a, b, alpha=alpha, addend=c), a, b, c, 0.5)
    assert_close(found, 0.5 * np.einsum("mbk,bkn->bmn", widened(a), widened(b)) - 3 * widened(c))


def test_contraction_under_vmap_and_grad(backend, rng):
    q, k, seed = (normal(rng, shape, "float16") for shape in ((48, 2, 32), (64, 32), (2, 48, 64)))
    scores = jax.vmap(functools.partial(jaxops.einsum, "qd,kd->qk"), (1, None))
    found = backend.run(jax.grad(lambda q, k: (scores(q, k) * seed).sum(), (0, 1)), q, k)
    q, k, seed = map(widened, (q, k, seed))
    assert_close(found, (np.einsum("hqk,kd->qhd", seed, k), np.einsum("hqk,qhd->kd", seed, q)))


@pytest.mark.parametrize(
    ("count", "width", "dtype", "mode"),
    [(50, 512, "float32", "fill"), (3, 192, "bfloat16", "clip"), (37, 1120, "int32", "fill")],
)
@pytest.mark.sample(1)
def test_gather_rows(backend, rng, count, width, dtype, mode):
    x, indices = normal(rng, (20, width), dtype), rng.integers(-24, 24, count)
    found = backend.run(lambda x, i: jaxops.gather(x, i, mode=mode, fill_value=7), x, indices)
    wrapped = np.where(indices < 0, indices + 20, indices)
    expected = x[wrapped.clip(0, 19)]
    expected[(wrapped != wrapped.clip(0, 19)) & (mode == "fill")] = 7
    np.testing.assert_array_equal(found, expected)


@pytest.mark.sample(triton=2, pallas=2)
@pytest.mark.parametrize(
    ("reduction", "dtype", "targets"),
    [("update", "float32", 0), ("update", "float16", 9), ("add", "float32", 9), ("add", "int32", 9)],
)
def test_scatter_rows(backend, rng, reduction, dtype, targets):
    x, updates = normal(rng, (60, 512), dtype), normal(rng, (50, 512), dtype)
    indices = rng.integers(55, 55 + targets, 50) if targets else rng.permutation(64)[:50]
    scatter = functools.partial(jaxops.scatter, reduction=reduction, unique_indices=not targets)
    expected = widened(x)
    for index, row in zip(indices[indices < 60], updates[indices < 60]):
        expected[index] = row + expected[index] * (reduction == "add")
    assert_close(backend.run(scatter, x, indices, updates), expected)


def test_rows_behind_slices_and_batches(backend, rng):
    x, indices = normal(rng, (5, 3, 6, 2, 32)), rng.integers(0, 5, (3, 4))
    read = jax.vmap(lambda x, i: jaxops.getitem(x, (i, slice(None, None, -2))), (1, 0))
    expected = np.stack([x[:, batch][indices[batch], ::-2] for batch in range(3)])
    np.testing.assert_array_equal(backend.run(read, x, indices), expected)


@pytest.mark.sample(1)
def test_a_row_read_many_times_has_the_whole_gradient(backend):
    table, indices = jnp.zeros((2, 128), "bfloat16"), np.ones(300, int)
    found = backend.run(jax.grad(lambda x: jaxops.gather(x, indices).sum()), table)
    np.testing.assert_array_equal(found, np.broadcast_to([[0], [300]], (2, 128)))


def test_the_gradient_of_a_write(backend, rng):
    x, updates, seed, indices = (
        normal(rng, (6, 64)),
        normal(rng, (2, 64)),
        normal(rng, (6, 64)),
        np.array([4, 1]),
    )
    write = functools.partial(jaxops.scatter, unique_indices=True)
    found = backend.run(jax.grad(lambda x, u: (write(x, indices, u) * seed).sum(), (0, 1)), x, updates)
    assert_close(found, (np.where(np.isin(np.arange(6), indices)[:, None], 0, seed), seed[indices]))
