"""Plans keep to `memory_limit`, by fusing, slicing and joining, and give the values that any plan gives."""

import functools
import math

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from benchmarks.cross_compile import cross_compile
from benchmarks.plan_sweep import largest_array, random_equation
from jaxops import one_hot
from jaxops._plan import costs, search
from jaxops._plan.limits import DEFAULT_BYTES
from tests.support.backends import abstract, assert_close, normal
from tests.support.one_hot_oracle import Example, abstract_example, random_example

CONVOLUTION = "z,zi,zj,zk,zp,es,ed,siu,ej,epu->dku", "-111111---"
PUBMED = {"e": 88_648, "f": 88_648, "g": 88_648, "i": 19_717, "j": 19_717, "k": 19_717}
CLIFFS = {
    "convolution": (
        *CONVOLUTION,
        {"z": 353, "i": 16, "j": 16, "k": 16, "p": 23, "u": 64, "e": 100_000, "s": 5000, "d": 5000},
        2 << 20,
    ),
    "lookup": (
        "ea,eb,ec,ed,ef,eg,abcdfg->e",
        "111111-",
        dict.fromkeys("abcdfg", 12) | {"e": 100_000},
        4 << 20,
    ),
    "join": ("ac,bc->a", "11", {"a": 100_000, "b": 100_000, "c": 1_000_000}, 5 << 20),
    "sparse times sparse": ("e,ei,ej,f,fj,fi->i", "-11-11", PUBMED, 16 << 20),
}


def made_arrays(jaxpr):
    for equation in jaxpr.eqns:
        yield from (result.aval for result in equation.outvars)
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from made_arrays(inner)


def largest_traced(fn, *arguments):
    return max(x.size * x.dtype.itemsize for x in made_arrays(jax.make_jaxpr(fn)(*arguments).jaxpr))


@pytest.mark.parametrize("name", CLIFFS)
def test_ordinary_equations_need_little_memory(name):
    *problem, allowed = CLIFFS[name]
    example = abstract_example(*problem)
    compiled = jax.jit(example.ours).lower(example.indices, example.data).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= (
        allowed if jax.default_backend() == "cpu" else DEFAULT_BYTES
    )


def test_a_lookup_by_many_one_hots_is_one_gather():
    example = abstract_example(*CLIFFS["lookup"][:3])
    assert [x.name for x in jaxops.explain(example.ours, example.indices, example.data).operations] == [
        "gather"
    ]


def test_triangles_are_counted_within_the_default_limit():
    example = abstract_example("e,ei,ej,f,fj,fk,g,gk,gi->", "-11-11-11", PUBMED)
    assert largest_traced(example.value_and_gradients, example.indices, example.data, 1.0) <= DEFAULT_BYTES


@pytest.mark.sample(4)
@pytest.mark.parametrize("seed", range(12))
def test_random_equations_and_their_gradients_keep_to_the_default_limit(seed):
    equation = random_equation(seed)
    assert largest_traced(equation.with_gradients, *equation.types) <= DEFAULT_BYTES


@pytest.mark.sample(1)
@pytest.mark.compiled
@pytest.mark.parametrize("seed", range(3))
def test_so_they_do_compiled_for_a_gpu(seed):
    equation = random_equation(seed)
    assert 0 < largest_array(cross_compile(equation.with_gradients, *equation.types).hlo) <= DEFAULT_BYTES


def assert_right(backend, example, rng, run=None, **keywords):
    expected = example.expected(example.indices, example.data)
    cotangent = normal(rng, expected.shape)
    both = functools.partial(example.value_and_gradients, **keywords)
    found = (run or backend.run)(both, example.indices, example.data, cotangent)
    assert_close(found, (expected, example.expected_gradients(cotangent)), 1e-4)
    return functools.partial(both, example.indices, example.data, cotangent)


@pytest.mark.parametrize(
    ("equation", "kinds"),
    [
        CONVOLUTION,
        ("z,zi,zj,zk,eiu,ej->eku", "-111--"),
        ("z,zi,zj,zk,ei,ej->ke", "-111--"),
        ("zi,es,siu,eu->zu", "11--"),
    ],
)
@pytest.mark.sample(1)
def test_a_tensor_product_in_one_step(backend, rng, equation, kinds):
    sizes = {"z": 11, "i": 4, "j": 3, "k": 5, "p": 2, "u": 9, "e": 70, "s": 6, "d": 7}
    example = Example.make(rng, equation, kinds, sizes)
    assert_right(backend, example, rng, optimize=[tuple(range(len(kinds)))])


@pytest.mark.sample(1)
@pytest.mark.parametrize("output", ["i", "fj", ""])
def test_lists_are_joined_on_their_coordinates(backend, rng, output):
    sizes = {"e": 300, "f": 250, "i": 10**6, "j": 10**3}
    (ei, ej), (fi, fj) = (rng.integers(-1, 9, (2, sizes[x]), "int32") for x in "ef")
    a, b = normal(rng, 300), normal(rng, 250)
    meet = (ei[:, None] == fi) & (ej[:, None] == fj) & ((ei >= 0) & (ej >= 0))[:, None]
    terms, expected = np.where(meet, np.outer(a, b), 0), np.zeros([sizes[x] for x in output])
    if output:
        np.add.at(expected, *{"i": (ei, terms.sum(1)), "fj": ((np.arange(250), fj), terms.sum(0))}[output])
    a[ei < 0] = np.nan

    def product(a, b):
        hots = (one_hot(at, sizes[x]) for at, x in zip((ei, ej, fj, fi), "ijji"))
        return jaxops.einsum(f"ei,ej,fj,fi,e,f->{output}", *hots, a, b, memory_limit=1 << 21)

    if output == "i":
        assert " sort[" in str(jax.make_jaxpr(product)(a, b))
    assert_close(backend.run(product, a, b), expected if output else terms.sum())


@pytest.mark.parametrize("entries", [64, 4096], ids=["compared in pairs", "joined"])
def test_two_lists_on_one_axis_of_a_mesh(rng, entries):
    (i, j), values = rng.integers(0, 9, (2, entries), "int32"), normal(rng, entries)
    dense = np.zeros((9, 9))
    np.add.at(dense, (i, j), values)

    def trace(values, i, j):
        matrix = jaxops.coo(values, (i, j), (10**4, 10**4))
        return jaxops.einsum("ij,ji->", matrix, matrix)

    with jax.set_mesh(jax.make_mesh((2,), ("d",), devices=jax.devices("cpu"))):
        both, split = jax.jit(jax.value_and_grad(trace)), jax.device_put((values, i, j), jax.P("d"))
        assert largest_traced(both, *split) < 1 << 20
        assert_close(both(*split), (np.trace(dense @ dense), 2 * dense[j, i]), 1e-4)


@pytest.mark.sample(4)
@pytest.mark.values
@pytest.mark.parametrize("seed", range(40))
def test_any_equation_can_be_sliced(rng, seed):
    example = random_example(seed)
    assert_right(None, example, rng, lambda fn, *xs: jax.jit(fn)(*xs), memory_limit=4 * (2 + seed % 9))


@pytest.mark.sample(2, triton=1)
@pytest.mark.parametrize(
    ("equation", "kinds", "path"),
    [
        ("ei,ju,ev,jw->iw", "----", [(0, 1), (0, 2), (0, 1)]),
        ("ei,ej,ju,uv->iv", "11--", [(1, 2), (1, 2), (0, 1)]),
        ("ei,ej,ju,iu->", "11--", [(0, 1), (0, 2), (0, 1)]),
    ],
)
def test_a_path_and_its_gradient_keep_to_a_limit(backend, rng, equation, kinds, path):
    example = Example.make(rng, equation, kinds, {"e": 50, "i": 23, "j": 19, "u": 7, "v": 6, "w": 2})
    limit = 4 * 50 * 23 if "1" not in kinds else 4 * 23 * 7
    free = functools.partial(example.ours, example.indices, example.data, optimize=path)
    assert largest_traced(free) > limit
    assert largest_traced(assert_right(backend, example, rng, optimize=path, memory_limit=limit)) <= limit


def test_slices_under_vmap_a_second_derivative_and_an_epilogue(rng):
    a, b = normal(rng, (3, 9, 4)), normal(rng, (4, 8))

    def curvature(einsum, a):
        def total(b):
            return (einsum("ij,jk,lk->il", a, b, a @ b, optimize=[(0, 1), (0, 1)]) ** 2).sum()

        return jax.jvp(jax.grad(total), (b,), (b,))

    def limited(*arguments, **keywords):
        return jaxops.einsum(*arguments, **keywords, memory_limit=120, alpha=2.0, addend=1.0)

    plain = functools.partial(curvature, lambda *xs, **keywords: 2 * jnp.einsum(*xs, **keywords) + 1)
    assert_close(
        jax.jit(jax.vmap(functools.partial(curvature, limited)))(a), jax.jit(jax.vmap(plain))(a), 1e-4
    )


def test_the_slices_of_a_16_bit_gradient_are_summed_in_32_bits():
    def total(b, a):
        return jaxops.einsum("ij,jk,ik->", a, b, a, optimize=[(0, 1), (0, 1)], memory_limit=8)

    a, b = jnp.ones((1024, 2), "bfloat16"), jnp.ones((2, 2), "bfloat16")
    assert_close(jax.jit(jax.grad(total))(b, a), np.full((2, 2), 1024))


def test_a_large_network_is_planned_from_few_prices(monkeypatch, rng):
    priced = []
    monkeypatch.setattr(search, "price", lambda *step: priced.append(step) or costs.price(*step))
    ids, matrices = rng.integers(3, size=5), normal(rng, (199, 3, 3)) / math.sqrt(3)
    operands = [x for at, matrix in enumerate(matrices) for x in (abstract(matrix.shape), [at, at + 1])]
    labels = operands[1::2]

    def chain(*matrices):
        return jaxops.einsum(
            one_hot(ids, 3), ["e", 0], *(x for pair in zip(matrices, labels) for x in pair), ["e", 199]
        )

    assert jax.eval_shape(chain, *operands[::2]).shape == (5, 3)
    assert 200 < len(priced) < 4000


@pytest.mark.parametrize(
    ("limit", "error", "message"),
    [
        (
            2,
            ValueError,
            r"memory_limit of 2 bytes. The step .*->.* needs an array .* of 36 bytes.* Raise memory_limit",
        ),
        (0, ValueError, "more than 0 bytes"),
        (float("nan"), ValueError, "more than 0 bytes"),
        ("1GB", TypeError, "must be a number of bytes"),
    ],
)
def test_errors(limit, error, message):
    with pytest.raises(error, match=message):
        jaxops.einsum("ij,jk,kl->il", *[np.ones((3, 3), "float32")] * 3, memory_limit=limit)
