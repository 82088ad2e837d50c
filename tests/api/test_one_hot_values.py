import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import one_hot
from tests.support.backends import Backend, assert_close, normal, widened
from tests.support.one_hot_oracle import EXAMPLES, Example, random_example

# Enough entries for several pieces and chunks, in extents that no tile divides.
SIZES = {
    "sparse_times_dense": {"e": 150, "d": 11, "s": 13, "f": 20},
    "edge_scores": {"e": 150, "d": 11, "s": 13, "h": 3, "f": 6},
    "edge_types": {"e": 150, "d": 70, "s": 90, "r": 3, "i": 20, "o": 18},
    "experts": {"t": 70, "k": 2, "e": 5, "i": 20, "o": 18},
    "embedding_bag": {"b": 9, "l": 7, "v": 50, "d": 12},
    "finite_elements": {"e": 30, "i": 3, "j": 3, "n": 17, "m": 17},
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("jaxops._backends.xla.sparse.CPU_CHUNK_ELEMENTS", 2048)


def named(rng, name, dtype="float32", **changes):
    return Example.make(rng, *EXAMPLES[name], SIZES[name] | changes, dtype)


def as_one_step(example):
    return [tuple(range(len(example.classes)))]


def check(backend, example, tolerance=None, keywords=None, **options):
    expected = example.expected(example.indices, example.data)
    cotangent = normal(np.random.default_rng(1), expected.shape, example.data[0].dtype)
    run = functools.partial(example.value_and_gradients, **keywords or {})
    found = backend.run(run, example.indices, example.data, cotangent, **options)
    assert_close(found, (expected, example.expected_gradients(cotangent)), tolerance)


@pytest.mark.sample(xla=6, triton=2, llvm=6)
@pytest.mark.parametrize("seed", range(40))
def test_random_equations(backend, seed):
    example = random_example(seed)
    # Every other one is forced through a single step, whatever the planner would make of it.
    check(backend, example, keywords={"optimize": as_one_step(example)} if seed % 2 else None)


@pytest.mark.sample(4, triton=2)
@pytest.mark.parametrize("seed", range(100, 116))
def test_random_equations_under_vmap(backend, seed):
    example, rng = random_example(seed), np.random.default_rng(seed)
    arrays = [*example.indices, *example.data]
    axes = [rng.integers(array.ndim + 1).item() if rng.random() < 0.5 else None for array in arrays]
    axes[rng.integers(len(axes))] = 0
    members = [
        [x if axis is None else rng.permuted(x, axis=None) if x.ndim else x for x, axis in zip(arrays, axes)]
        for _ in "ab"
    ]
    stacked = [pair[0] if axis is None else np.stack(pair, axis) for pair, axis in zip(zip(*members), axes)]
    split = len(example.indices)
    found = backend.run(jax.vmap(lambda *xs: example.ours(xs[:split], xs[split:]), axes), *stacked)
    assert_close(found, np.stack([example.expected(xs[:split], xs[split:]) for xs in members]))


@pytest.mark.sample(2, llvm=4)
@pytest.mark.parametrize("way", ["plain", "deterministic", "prepared", "sorted"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_examples(backend, rng, name, way):
    example = named(rng, name)
    makers = {
        "prepared": lambda *args: one_hot(*args).prepare(),
        "sorted": functools.partial(one_hot, indices_are_sorted=True),
    }
    if way == "sorted":
        example.indices = [np.sort(array, None).reshape(array.shape) for array in example.indices]
        example.indices[0].reshape(-1)[-2:] = -1
    check(
        backend, example, keywords={"one_hot": makers.get(way, one_hot)}, deterministic=way == "deterministic"
    )


@pytest.mark.sample(1, llvm=2)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
@pytest.mark.parametrize("name", ["sparse_times_dense", "experts"])
def test_float_dtypes(backend, rng, x64, name, dtype):
    check(backend, named(rng, name, dtype))


@pytest.mark.sample(2, triton=1)
@pytest.mark.parametrize("dtype", ["int32", "int8", "bool"])
@pytest.mark.parametrize("name", ["sparse_times_dense", "edge_types"])
def test_exact_dtypes(backend, rng, name, dtype):
    example = named(rng, name, dtype, s=4, d=3, i=9, o=2)
    found = backend.run(example.ours, example.indices, example.data)
    assert found.dtype == dtype
    assert_close(found, example.expected(example.indices, example.data).astype(np.int64).astype(dtype))


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["sparse_times_dense", "experts"])
def test_complex_with_conj_alpha_and_addend(rng, name):
    example = named(rng, name, "complex64")
    example.data[0] = example.data[0].real
    keywords = {"conj": True, "alpha": 2j, "addend": 1.0, "beta": 3}

    def loss(data, one_hot):
        return jnp.abs(example.ours(example.indices, data, one_hot, **keywords)).sum()

    expected = 2j * example.expected(example.indices, [x.conj() for x in example.data]) + 3
    assert_close(example.ours(example.indices, example.data, **keywords), expected)
    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    assert_close(gradient(example.data, one_hot), gradient(example.data, jax.nn.one_hot))


@pytest.mark.sample(1, llvm=2)
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("equation", "kinds"),
    [
        ("er,ehi,rhio->eho", "1--"),  # a matrix for each head
        ("er,ed,ebi,roi->bdo", "11--"),  # a label that the matrix lacks
        ("er,eq,eh,e,ehi,rqhio->ho", "11----"),  # two indices choose, and two factors scale
        ("es,ed,si,io->do", "11--"),  # one matrix for all
        ("ber,bei,brio->beo", "1--"),  # each batch has its own matrices
    ],
)
def test_matrix_work_of_any_structure(backend, rng, equation, kinds, deterministic):
    sizes = {"e": 40, "r": 3, "q": 2, "h": 2, "b": 2, "i": 9, "o": 8, "d": 5, "s": 6}
    example = Example.make(rng, equation, kinds, sizes)
    check(backend, example, keywords={"optimize": as_one_step(example)}, deterministic=deterministic)


@pytest.mark.sample(1)
@pytest.mark.parametrize("counts", [(0, 0, 300, 0, 0), (1, 0, 280, 0, 19), (0,) * 5])
def test_empty_and_uneven_groups(backend, rng, counts):
    example = named(rng, "experts", t=150)
    chosen = np.repeat(range(5), counts)
    example.indices = [
        rng.permutation(np.pad(chosen, (0, 300 - len(chosen)), constant_values=5)).reshape(150, 2)
    ]
    check(backend, example)


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", EXAMPLES)
def test_chunks_join_up(rng, name, monkeypatch):
    monkeypatch.setattr("jaxops._backends.xla.sparse.CPU_CHUNK_ELEMENTS", 7)
    jax.clear_caches()
    example = named(rng, name, **{"b": 2, "l": 40} if name == "embedding_bag" else {})
    check(Backend("xla"), example)


def test_slabs_join_up(triton, rng, monkeypatch):
    monkeypatch.setattr("jaxops._backends.triton.sparse.grouped_launches.SLAB_ELEMENTS", 1000)
    check(triton, named(rng, "edge_types", e=151), deterministic=True)


PLANS = [
    ("e,ed,es,sf->df", "-11-", "auto"),
    ("e,ed,es,sf->df", "-11-", [(2, 3), (0, 2), (0, 1)]),
    ("ed,es,si,io->do", "11--", [(2, 3), (0, 1, 2)]),
    ("ed,ei,io->do", "1--", [(1, 2), (0, 1)]),
    ("e,er,ei,rio->eo", "-1--", "auto"),
    ("es,ed,ef,sf->e", "11--", "auto"),
    ("es,ed,si,di->", "11--", "auto"),
    ("es,si,io->eo", "1--", [(0, 1), (0, 1)]),
]


@pytest.mark.sample(3, triton=2)
@pytest.mark.parametrize(("equation", "kinds", "optimize"), PLANS)
def test_nan_on_padding_reaches_nothing(backend, rng, equation, kinds, optimize):
    sizes = {"e": 40, "d": 5, "s": 6, "r": 3, "f": 4, "i": 9, "o": 8}
    example = Example.make(rng, equation, kinds, sizes, padding=0)
    terms = equation.split("->")[0].split(",")
    # The first five entries are padding by their first index, and alone read position 0 of the others.
    for array in example.indices:
        array[array == 0], array[:5] = 1, 0
    example.indices[0][:5] = [-1, -7, 99, 2**31 - 1, -(2**31)]
    cotangent = normal(rng, example.expected(example.indices, example.data).shape)
    expected = example.expected(example.indices, example.data), example.expected_gradients(cotangent)
    for array, term in zip(example.data, (term for term, kind in zip(terms, kinds) if kind == "-")):
        if term[0] in "esdr":
            array[: 5 if term[0] == "e" else 1] = np.nan
    if "->e" in equation:
        cotangent[:5] = np.nan
    run = functools.partial(example.value_and_gradients, optimize=optimize)
    assert_close(backend.run(run, example.indices, example.data, cotangent), expected)


def test_nan_under_a_padded_scalar_index(backend, rng):
    x, weights = normal(rng, (3, 4)), normal(rng, (4, 2))
    expected = np.broadcast_to(x[::2].sum(0)[:, None], weights.shape)
    x[1] = np.nan

    def total(weights, ids, x):
        def each(index, row):
            return jaxops.einsum("i,io,c->co", row, weights, one_hot(index, 2), optimize=[(0, 1), (0, 1)])

        return jax.vmap(each)(ids, x).sum()

    assert_close(backend.run(jax.grad(total), weights, np.array([0, -1, 1]), x), expected)


def test_more_one_hots_than_a_kernel_takes(backend, rng):
    example = Example.make(rng, "ea,eb,ec,ed,ef,e->abcdf", "11111-", dict.fromkeys("abcdf", 2) | {"e": 60})
    assert_close(
        backend.run(example.ours, example.indices, example.data),
        example.expected(example.indices, example.data),
    )


@pytest.mark.sample(triton=6)
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ec->c", [(7, 4)]),
        ("ec->ce", [(7, 4)]),
        ("ec->", [(7, 4)]),
        ("c,cf->f", [(4,), (4, 3)]),
        ("ii->i", [(4, 4)]),
        ("ec->ecc", [(3, 2)]),
        ("...c,cf->...f", [(2, 3, 4), (4, 5)]),
        ("e...,e...->...", [(6, 4), (6, 4)]),
        ("ec,ec->e", [(6, 1), (6, 4)]),
        ("bec,bef->bcf", [(1, 6, 4), (3, 6, 2)]),
        ("ec,cf", [(0, 4), (4, 3)]),
        ("ec,cf", [(3, 0), (0, 3)]),
    ],
)
def test_grammar(backend, rng, equation, shapes):
    indices, data = rng.integers(-1, shapes[0][-1] + 1, shapes[0][:-1]), [normal(rng, s) for s in shapes[1:]]
    found = backend.run(
        lambda i, *xs: jaxops.einsum(equation, one_hot(i, shapes[0][-1]), *xs),
        indices,
        *data,
        reaches_kernel=all(map(all, shapes)),
    )
    dense = np.float64(indices[..., None] == np.arange(shapes[0][-1]))
    expected = (
        dense[..., None] * np.eye(2)
        if equation == "ec->ecc"
        else np.einsum(equation, dense, *map(widened, data))
    )
    assert found.dtype == jnp.float32
    assert_close(found, expected)


def test_sums_of_bfloat16_do_not_stall(backend):
    ones, ids = np.ones((1024, 2), jnp.bfloat16), np.zeros(1024, int)
    found = backend.run(lambda x: jaxops.einsum("e,ed,ef->df", x[:, 0], one_hot(ids, 1), x), ones)
    assert found.dtype == jnp.bfloat16
    assert found.tolist() == [[1024, 1024]]


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["embedding_bag", "experts"])
def test_8_bit_float_tables(backend, rng, name):
    example = named(rng, name, "float8_e4m3fn")
    run = functools.partial(example.ours, preferred_element_type="float32")
    expected = example.expected(example.indices, example.data)
    narrow, wide = backend.run(lambda *args: (example.ours(*args), run(*args)), example.indices, example.data)
    assert narrow.dtype == "float8_e4m3fn"
    assert_close(narrow, expected, 2**-4)
    assert_close(wide, expected)


@pytest.mark.parametrize("equation", ["ae,eb->ab", "ae,eb->aeb", "ae,eb->"])
def test_a_one_hot_of_no_classes_selects_from_another(equation):
    found = jaxops.einsum(equation, one_hot(np.zeros(3, int), 0), one_hot(np.zeros(0, int), 2))
    assert_close(found, np.einsum(equation, np.zeros((3, 0)), np.zeros((0, 2))))


def test_a_large_int64_index_is_padding():
    found = jaxops.einsum("ec,c->e", one_hot(np.array([1, 2**32 + 1]), 3), np.array([5, 6, 7]))
    assert found.tolist() == [6, 0]


def test_second_derivatives(backend, rng, x64):
    example = Example.make(rng, "e,ed,es,sf->df", "-11-", {"e": 5, "d": 2, "s": 3, "f": 2}, "float64")

    def loss(data, one_hot):
        return jnp.sin(example.ours(example.indices, data, one_hot)).sum()

    def reference(data):
        return jnp.sin(
            jnp.einsum(example.equation, *example.operands(jax.nn.one_hot, example.indices, data))
        ).sum()

    found = backend.run(jax.hessian(functools.partial(loss, one_hot=one_hot)), example.data)
    assert_close(found, jax.jit(jax.hessian(reference))(example.data))


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["sparse_times_dense", "experts"])
@pytest.mark.parametrize("shared", [False, True])
def test_prepared_under_vmap_and_grad(backend, rng, name, shared):
    members = [named(rng, name) for _ in "ab"]
    example = members[0]
    for member in members[1:] if shared else []:
        member.data = example.data
    indices, data = (
        jax.tree.map(lambda *xs: np.stack(xs), *(getattr(m, key) for m in members))
        for key in ("indices", "data")
    )

    def total(data):
        ours = functools.partial(example.ours, one_hot=lambda *args: one_hot(*args).prepare())
        return jax.vmap(ours, (0, None if shared else 0))(indices, data).sum()

    ones = np.ones(example.expected(example.indices, example.data).shape)
    each = [member.expected_gradients(ones) for member in members]
    expected = jax.tree.map(lambda *xs: sum(xs) if shared else np.stack(xs), *each)
    assert_close(backend.run(jax.grad(total), example.data if shared else data), expected)


def test_slices_and_stacks_of_an_ordered_one_hot(backend, rng):
    ids, x = rng.integers(0, 4, (3, 50)), normal(rng, (50, 2))
    expected = np.einsum("bec,ef->bcf", np.eye(4)[ids], x)
    each = jax.vmap(lambda hot: jaxops.einsum("e,ec,ef->cf", jnp.ones(50), hot, x))
    assert_close(backend.run(each, one_hot(ids, 4).prepare()), expected)
    stacked = jax.vmap(lambda i: one_hot(jnp.sort(i), 4, indices_are_sorted=True))(ids)
    found = backend.run(lambda hot: jaxops.einsum("bec,ef->cf", hot, x), stacked)
    assert_close(found, np.einsum("bec,ef->cf", np.eye(4)[np.sort(ids)], x))


@pytest.mark.parametrize("label", "eso")
def test_sharded_along_any_label(rng, label):
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    example = Example.make(rng, "es,si,io->eo", "1--", {"e": 8, "s": 6, "i": 3, "o": 4})
    expected = example.expected(example.indices, example.data)

    def split(array, term):
        return jax.device_put(array, jax.P(*("x" if x == label else None for x in term)))

    run = functools.partial(
        example.value_and_gradients, one_hot=lambda *args: one_hot(*args).prepare(), optimize=[(0, 1), (0, 1)]
    )
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))):
        data, cotangent = list(map(split, example.data, ("si", "io"))), split(np.float32(expected), "eo")
        found = jax.jit(run)([split(example.indices[0], "e")], data, cotangent)
    assert_close(found, (expected, example.expected_gradients(expected)))
