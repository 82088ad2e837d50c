"""Sparse arrays that share an index, against every term listed in NumPy."""

import importlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxops
from jaxops import coo, einsum, one_hot
from tests.support.backends import abstract, assert_close, has_gpu, normal, widened
from tests.support.join_oracle import Example

SIZES = {"i": 33, "j": 34, "k": 35, "l": 32, "f": 11, "g": 2}


def in_one_step(example, values, coordinates=None, **keywords):
    path = [tuple(range(len(values)))]
    return einsum(example.equation, *example.operands(values, coordinates), optimize=path, **keywords)


def joins_in(function, *arguments):
    """The steps in which several indices give one label."""
    plans = (step.plan for step in jaxops.explain(function, *arguments).operations)
    return [plan for plan in plans if re.search(r" (\S+)=(\w+ )?index.* \1=(\w+ )?index", plan)]


@pytest.fixture
def short_chunks(monkeypatch):
    """So that loops make several trips, and rows straddle them."""
    monkeypatch.setattr("jaxops._backends.xla.pairs.CPU_CHUNK", 256)
    monkeypatch.setattr("jaxops._backends.xla.pairs.CHUNK", 256)


@pytest.mark.sample(1, xla=0, triton=0)
@pytest.mark.parametrize(
    ("equation", "reduction"),
    [
        ("IJ,JK,KI->", "add"),
        ("IJ,JK,KI->j", "mean"),
        ("IJ,JK->ik", "add"),
        ("IJ,JK,k->i", "max"),
        ("IJ,JK->k", "logsumexp"),
        ("IJ,JK,kf->if", "min"),
        ("IJ,JK,gkf->gi", "add"),
        ("IJ,JK,KL,LI->", "add"),
        ("IJ,JI->", "max"),
        ("IJJ,JK->ki", "add"),
    ],
)
def test_values_and_gradients(backend, rng, short_chunks, equation, reduction):
    example = Example(rng, equation, SIZES)
    cotangent = normal(rng, example.shape)

    def with_gradients(values, coordinates):
        settings = {"reduction": reduction, "fill_value": None if reduction in ("add", "mean") else 0}
        result, pull_back = jax.vjp(lambda x: in_one_step(example, x, coordinates, **settings), values)
        return result, pull_back(cotangent)

    assert joins_in(with_gradients, example.values, example.coordinates)
    found = backend.run(with_gradients, example.values, example.coordinates)
    assert_close(found, example.evaluate(reduction, cotangent))


def test_pairs_that_take_several_chunks(backend, rng, short_chunks):
    example = Example(rng, "IJ,JK->i", SIZES)
    assert len(example.listed()[0]["i"]) > 256 and joins_in(lambda x: in_one_step(example, x), example.values)
    assert_close(backend.run(lambda x: in_one_step(example, x), example.values), example.evaluate())


@pytest.mark.backends("llvm")
def test_lists_that_outgrow_the_cache(backend, rng, monkeypatch):
    """Their rows are fetched ahead, the order of a sorted one is not read, and probes are hashed."""
    monkeypatch.setattr(importlib.import_module("jaxops._backends.llvm.joins.route"), "CACHED_WORDS", 8)
    example = Example(rng, "IJ,JK,KL,LI->i", SIZES)
    order = np.argsort(example.coordinates[1][0].astype("uint32"))
    example.values[1], example.coordinates[1] = jax.tree.map(
        lambda x: x[order], (example.values[1], example.coordinates[1])
    )
    assert_close(backend.run(lambda x: in_one_step(example, x), example.values), example.evaluate())


@pytest.mark.backends("llvm")
def test_lists_that_are_promised_to_be_sorted(backend, rng):
    example = Example(rng, "IJ,JK,IK->", SIZES)
    for at, (rows, _) in enumerate(example.coordinates):
        rows.sort()
        rows[: 5 * at], rows[-1 - 4 * at :] = 99, -1  # padding of any value at either end
        example.values[at] = np.nan_to_num(example.values[at])

    def triangles(values):
        shapes = ([SIZES[label] for label in term] for term in example.terms)
        operands = (coo(*own, indices_are_sorted=True) for own in zip(values, example.coordinates, shapes))
        return einsum(example.equation, *operands, optimize=[(0, 1, 2)])

    assert joins_in(triangles, example.values)[0].count("sorted") == 3
    assert_close(backend.run(triangles, example.values), example.evaluate())


@pytest.mark.sample(1, xla=0, triton=0)
@pytest.mark.parametrize("equation", ["IJ,JK,KI->", "IJK,KJI->"])
def test_axes_far_longer_than_the_lists(backend, rng, equation):
    example = Example(rng, equation, dict.fromkeys("ijk", 5), spread=400_000_000)
    assert_close(backend.run(lambda x: in_one_step(example, x), example.values), example.evaluate())


@pytest.mark.backends("xla", "llvm")
@pytest.mark.sample(1, xla=0)
@pytest.mark.parametrize("dtype", ["int32", "bfloat16", "complex64"])
def test_dtypes(backend, rng, dtype):
    example = Example(rng, "IJ,JK->ik", SIZES, dtype=dtype)
    found = backend.run(lambda x: in_one_step(example, x), example.values)
    assert found.dtype == dtype
    assert_close(found, example.evaluate())


@pytest.mark.sample(1, xla=0, triton=0)
@pytest.mark.parametrize("mapped", ["values", "one list", "one coordinate", "everything"])
def test_vmap(backend, rng, mapped):
    first, second = (Example(rng, "IJ,JK,KI->i", SIZES) for _ in range(2))
    axes = {
        "values": ([0, None, 0], [(None, None)] * 3),
        "one list": ([None, 0, None], [(None, None), (0, 0), (None, None)]),
        "one coordinate": ([None] * 3, [(None, 0), (None, None), (None, None)]),
        "everything": ([0] * 3, [(0, 0)] * 3),
    }[mapped]
    arguments = [(example.values, example.coordinates) for example in (first, second)]

    def merged(join):
        return jax.tree.map(
            lambda at, x, y: x if at is None else join(x, y), axes, *arguments, is_leaf=_is_none
        )

    stacked, (second.values, second.coordinates) = merged(lambda *xs: np.stack(xs)), merged(lambda x, y: y)
    found = backend.run(jax.vmap(lambda *own: in_one_step(first, *own), axes), *stacked)
    assert_close(found, np.stack([first.evaluate(), second.evaluate()]))


def _is_none(value):
    return value is None


@pytest.mark.backends("llvm")
def test_a_function_and_its_second_derivative(backend, rng):
    example = Example(rng, "IJ,JK->i", SIZES)
    positions, (e, f) = example.listed()
    a, b = (widened(values)[at] for values, at in zip(example.values, (e, f)))

    def total(scale):
        values = [example.values[0] + scale, example.values[1]]
        return einsum("ij,jk->i", *example.operands(values), combine=lambda a, b: jnp.sin(a * b))

    assert joins_in(total, np.float32(0))
    found = backend.run(lambda x: (total(x), jax.jacfwd(jax.jacrev(total))(x)), np.float32(0))
    expected = [np.bincount(positions["i"], x, SIZES["i"]) for x in (np.sin(a * b), -b * b * np.sin(a * b))]
    assert_close(found, expected)


@pytest.mark.backends("llvm")
def test_a_long_sum_keeps_its_last_terms(backend):
    hub, size = np.zeros(5000, "int32"), 10**4

    def pairs_at_the_hub(values):
        matrix = coo(values, (hub, hub), (size, size))
        return einsum("ij,jk->", matrix, matrix, optimize=[(0, 1)])

    assert_close(backend.run(pairs_at_the_hub, np.ones(5000, "float32")), np.float64(5000**2))


@pytest.mark.backends("llvm")
def test_what_only_padding_reaches_stays_out(backend, rng):
    """A later step's one-hot rules out some of the join's terms, whose infinities must not show."""
    example, rows = Example(rng, "IJ,JK->i", SIZES), np.arange(1, 9)
    positions, (e, _) = example.listed()
    expected = example.evaluate(cotangent=np.isin(np.arange(SIZES["i"]), rows))[1][1]
    example.values[0][e[positions["i"] == 0]] = np.inf

    def total(values):
        operands = (*example.operands([example.values[0], values]), one_hot(rows, SIZES["i"]))
        return einsum("ij,jk,ri->", *operands, optimize=[(0, 1), (0, 1)])

    assert_close(backend.run(jax.grad(total), example.values[1]), expected)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("equation", "keywords", "joins"),
    [
        ("ij,jk,ki->", {}, True),
        ("ij,jk,kl,lm,mi->", {}, True),
        ("ij,jk,k->i", {"reduction": "max"}, True),
        ("ij,jk,k->i", {}, False),  # two products with a vector take no longer if every entry meets
    ],
)
def test_the_planner_joins_where_nothing_else_is_linear(equation, keywords, joins):
    size, ids = 10**6, abstract((10**4,), "int32")

    def contract(values, i, j, x):
        terms = equation.split("->")[0].split(",")
        matrix = coo(values, (i, j), (size, size))
        return einsum(equation, *(matrix if len(term) == 2 else x for term in terms), **keywords)

    arguments = abstract(ids.shape), ids, ids, abstract((size,))
    assert bool(joins_in(contract, *arguments)) == joins
    explained = jaxops.explain(contract, *arguments)
    assert explained.peak_bytes < 1 << 25
    assert sum(step.flops * step.repeats for step in explained.operations) < 10 * size


@pytest.mark.skipif(has_gpu(0), reason="runs on virtual CPU devices")
@pytest.mark.sample(1, xla=0, triton=0)
def test_lists_split_over_a_mesh(backend, rng):
    example = Example(rng, "IJ,JK->ik", SIZES)
    example.values[1], example.coordinates[1] = jax.tree.map(
        lambda x: x[:100], (example.values[1], example.coordinates[1])
    )
    with jax.set_mesh(jax.make_mesh((2,), ("d",), devices=jax.devices("cpu")[:2])):
        placed = jax.device_put((example.values, example.coordinates), P("d"))
        found = backend.run(lambda *own: in_one_step(example, *own, nse=400), *placed)
        assert_close(found.to_scipy().toarray(), example.evaluate())
