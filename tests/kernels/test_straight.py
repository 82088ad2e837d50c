"""The Triton kernels for constant tables, and for cotangents that share a walk."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jaxops
from benchmarks.cross_compile import cross_compile
from jaxops._backends.triton.straight import layout
from jaxops._ir import patterns
from tests.support.backends import abstract, assert_close, normal, widened

NODES, EDGES, WIDTH = 5, 27, 5
# The third entry is padding, and none has k = 1.
TABLE = {"i": ([0, 1, 1, 0], 2), "j": ([1, 0, -1, 0], 2), "k": ([2, 0, 0, 3], 4)}
CONVOLUTION = "zi,zj,zk,es,ed,z,siu,ej->dku"


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(patterns, "FEWEST_USES", 1)
    monkeypatch.setattr(layout, "MOST_RESULTS", 2)


def edges_of(rng):
    """Place 1 has a run that spans chunks, and place 2 has none. Edges 3 and -1 are padding."""
    src, dst = rng.integers(NODES, size=EDGES), np.repeat([0, 1, 3, 4, NODES], [2, 17, 1, 6, 1])
    src[3] = -1
    return src, dst


def hot(ids, classes=NODES):
    return np.float64(np.asarray(ids)[:, None] == np.arange(classes))


def convolution(table, src, dst, *data, nodes=NODES, **keywords):
    hots = [jaxops.one_hot(np.array(ids), classes) for ids, classes in table.values()]
    ends = jaxops.one_hot(src, nodes), jaxops.one_hot(dst, nodes, indices_are_sorted=True)
    keywords = keywords or {"optimize": [tuple(range(8))]}  # a function is one step in any case
    return jaxops.einsum(CONVOLUTION, *hots, *ends, *data, **keywords)


def gated(src, dst, a, b, h):
    ends = jaxops.one_hot(src, len(h)), jaxops.one_hot(dst, len(h), indices_are_sorted=True)
    return jaxops.einsum(
        "es,ed,sf,df,sf->df", *ends, a, b, h, combine=lambda a, b, h: jax.nn.sigmoid(a + b) * abs(h)
    )


def cotangents(function, positions):
    """Of the arguments after the first, which is the result's cotangent."""
    return jax.grad(lambda g, *xs: (function(*xs) * g).sum(), [at + 1 for at in positions])


def straight_steps(function, *arguments, **options):
    with jaxops.options(**options):
        steps = jaxops.explain(function, *arguments, device="H100").operations
    return ["straight" in str(step.tiles) for step in steps if step.name == "sparse_einsum"]


@pytest.mark.sample(4)
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("output", ["dku", "z", "siu", "ej"])
def test_a_table_and_its_cotangents(triton, rng, small_limits, output, deterministic):
    (src, dst), shapes = edges_of(rng), [(4,), (NODES, 2, WIDTH), (EDGES, 2), (NODES, 4, WIDTH)]
    data = dict(zip(("z", "siu", "ej", "dku"), (normal(rng, shape) for shape in shapes)))
    others = {term: widened(x) for term, x in data.items() if term != output}
    hots = [*(hot(*each) for each in TABLE.values()), hot(src), hot(dst)]
    expected = np.einsum(
        f"zi,zj,zk,es,ed,{','.join(others)}->{output}", *hots, *others.values(), optimize=True
    )
    data["ej"][[3, -1]] = data["z"][2] = np.nan
    *data, cotangent = data.values()
    function, arguments = functools.partial(convolution, TABLE), (src, dst, *data)
    if output != "dku":
        function, arguments = (
            cotangents(function, [2 + ["z", "siu", "ej"].index(output)]),
            (cotangent, *arguments),
        )
    assert all(straight_steps(function, *arguments, backend="triton"))
    assert_close(triton.run(function, *arguments, deterministic=deterministic), expected)


def test_the_highest_of_a_function_over_a_table(triton, rng, small_limits):
    (src, dst), data = edges_of(rng), [normal(rng, x) for x in ((4,), (NODES, 2, WIDTH), (EDGES, 2))]
    function = functools.partial(convolution, TABLE, combine=lambda c, x, y: c * abs(x - y), reduction="max")
    expected, (c, x, y) = np.full((NODES, 4, WIDTH), -np.inf), map(widened, data)
    live = (src >= 0) & (dst < NODES)
    for z, (i, j, k) in enumerate(zip(*(ids for ids, _ in TABLE.values()))):
        if j >= 0:
            np.maximum.at(expected[:, k], dst[live], (c[z] * abs(x[src, i] - y[:, j, None]))[live])
    assert straight_steps(function, src, dst, *data, backend="triton") == [True]
    assert_close(triton.run(function, src, dst, *data), expected)


@pytest.mark.sample(1)
@pytest.mark.parametrize(("dtype", "deterministic"), [("float32", False), ("bfloat16", True)])
def test_cotangents_share_a_scatter(triton, rng, dtype, deterministic):
    (src, dst), data = edges_of(rng), [normal(rng, (NODES, 130), dtype) for _ in range(4)]
    function, (g, a, b, h) = cotangents(gated, [2, 4]), map(widened, data)
    s, d = hot(src), hot(dst)
    gate = scipy.special.expit(s @ a + d @ b)
    expected = s.T @ (d @ g * abs(s @ h) * gate * (1 - gate)), s.T @ (d @ g * gate) * np.sign(h)
    assert straight_steps(function, data[0], src, dst, *data[1:], backend="triton")[-1]
    assert_close(triton.run(function, data[0], src, dst, *data[1:], deterministic=deterministic), expected)


@pytest.mark.sample(1)
@pytest.mark.parametrize(("shape", "shares"), [((3, 1), True), ((8, 8), False)])
def test_dense_cotangents_share_a_walk_unless_tiles_share_more(triton, rng, shape, shares):
    x, g = normal(rng, (140 if shares else 3, shape[1])), normal(rng, (140 if shares else 3, shape[0]))
    y, w = normal(rng, (2, *shape))
    total = functools.partial(jaxops.einsum, "if,jf,jf->ij", combine=lambda x, y, w: jnp.sin(x * w - y))
    slopes = np.cos(widened(x)[:, None] * w - y) * g[..., None]
    function = cotangents(total, [1, 2])
    assert straight_steps(function, g, x, y, w, backend="triton")[-1] == shares
    assert_close(triton.run(function, g, x, y, w), (-slopes.sum(0), (slopes * x[:, None]).sum(0)))


def large_convolution(entries, width):
    """The types are those of the result's cotangent, and then of the arguments."""
    ids = np.random.default_rng(0).integers(16, size=(3, entries))
    function = functools.partial(convolution, {x: (at, 16) for x, at in zip("ijk", ids)}, nodes=1000)
    ends, nodes = [abstract((100_000,), "int32")] * 2, abstract((1000, 16, width))
    return function, [nodes, *ends, abstract((entries,)), nodes, abstract((100_000, 16))]


def large_gated(edges):
    nodes = abstract((20_000, 64))
    return cotangents(gated, [2, 3, 4]), [nodes, *[abstract((edges,), "int32")] * 2, *[nodes] * 3]


def test_what_auto_takes():
    function, types = large_convolution(20, 64)
    assert (
        straight_steps(jax.value_and_grad(lambda *xs: function(*xs).sum(), (3, 4)), *types[1:]) == [True] * 3
    )
    for edges, backend in ((1000, "xla"), (100_000, "triton"), (1_000_000, "triton")):
        function, types = large_gated(edges)
        steps = jaxops.explain(function, *types, device="H100").operations
        assert {x.backend for x in steps if "logistic" in x.plan} == {backend}
    kernel_sum = functools.partial(jaxops.einsum, "i,j->i", combine=lambda x, y: jnp.exp(-abs(x - y)))
    for results, backend in ((16, "xla"), (1 << 14, "triton")):
        (step,) = jaxops.explain(
            kernel_sum, abstract((results,)), abstract((1 << 20,)), device="H100"
        ).operations
        assert step.backend == backend


@pytest.mark.compiled
def test_a_table_is_not_loaded_ahead_of_a_long_sum():
    function, types = large_convolution(260, 256)
    compiled = cross_compile(cotangents(function, [4]), *types)
    (kernel,) = compiled.kernels
    assert kernel.name == "jaxops_straight" and not (kernel.spilled_bytes or kernel.shared_memory)
    assert not compiled.temporary_bytes


@pytest.mark.compiled
@pytest.mark.sample(1)
@pytest.mark.parametrize("deterministic", [False, True])
def test_shared_cotangents_store_no_terms(deterministic):
    edges, (_, types) = 1 << 22, large_gated(1 << 22)
    with jaxops.options(deterministic=deterministic):
        compiled = cross_compile(cotangents(gated, [2, 4]), *types)
    assert sum("straight" in kernel.name for kernel in compiled.kernels) == 1
    assert not any(kernel.spilled_bytes for kernel in compiled.kernels)
    assert any(re.search(r"\b(atom|red)\.global", x.ptx) for x in compiled.kernels) != deterministic
    assert compiled.temporary_bytes < 24 * edges  # keys and their order; an edge's terms take 512 bytes
