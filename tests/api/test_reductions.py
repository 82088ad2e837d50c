"""einsum's `combine`, `reduction` and `fill_value`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.special

import jaxops
from jaxops import einsum, one_hot
from tests.support import term_oracle
from tests.support.backends import Backend, abstract, assert_close, normal, operands_of, shapes_of, widened
from tests.support.one_hot_oracle import Example, random_example

COMPARING = ["max", "min", "logsumexp"]
ALGEBRAS = [(combine, reduction) for combine in ("add", "mul") for reduction in (*COMPARING, "mean", "add")]
NAMED = {
    "product": ("bik,bkj->bij", "--"),
    "vector": ("ij,j->i", "--"),
    "chain": ("a,ab,bc,cd->", "----"),
    "triangle": ("abx,bcx,acx->abc", "---"),
    "pooling": ("ed,es,sf->df", "11-"),
    "weighted_pooling": ("e,ed,es,sf->df", "-11-"),
    "bag": ("blv,vd->bd", "1-"),
    "two_hops": ("e,ed,es,s,g,gd,gk->k", "-11--11"),
}
SIZES = dict(zip("abcdefgijklsvx", [3, 2, 4, 3, 5, 6, 4, 5, 9, 3, 4, 4, 5, 2]))
tropical = functools.partial(einsum, combine="add")


def case(name, dtype="float32"):
    """A named equation, or a seeded random one."""
    if name in NAMED:
        return Example.make(np.random.default_rng(0), *NAMED[name], SIZES, dtype)
    example = random_example(name, dtype)
    if name % 3:
        return example
    kinds = "-" * len(example.classes)  # the same equation, with no one-hot
    inputs, output = example.equation.split("->")
    equation = f"{','.join(''.join(dict.fromkeys(term)) for term in inputs.split(','))}->{output}"
    return Example.make(np.random.default_rng(name), equation, kinds, SIZES, dtype)


def run(backend, function, *arguments):
    """Some equations need no kernel. That is checked."""
    with backend.options():
        operations = jaxops.explain(function, *arguments).operations
    return backend.run(function, *arguments, reaches_kernel=bool(operations))


def check(backend, example, combine, reduction, **keywords):
    expected = term_oracle.reduced(example, combine, reduction, keywords.get("fill_value"))
    cotangent = normal(np.random.default_rng(1), expected.shape)
    function = functools.partial(
        example.value_and_gradients, combine=combine, reduction=reduction, **keywords
    )
    value, gradients = run(backend, function, example.indices, example.data, cotangent)
    assert_close(value, expected)
    assert_close(gradients, term_oracle.gradients(example, combine, reduction, cotangent))


@pytest.mark.sample(10, triton=4)
@pytest.mark.parametrize("algebra", ALGEBRAS, ids="-".join)
@pytest.mark.parametrize("name", [*NAMED, *range(12)])
def test_values_and_gradients(backend, name, algebra):
    check(backend, case(name), *algebra, **{"fill_value": -7.5} if name in (1, 5, "bag", "two_hops") else {})


@pytest.mark.sample(5, triton=2)
@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("algebra", ALGEBRAS[:3] + ALGEBRAS[5:8], ids="-".join)
@pytest.mark.parametrize("name", [*NAMED, *range(16, 24)])
def test_infinities_and_nans(backend, rng, name, algebra, special):
    example = case(name)
    example.data = [np.where(rng.random(x.shape) < 0.15, np.float32(special), x) for x in example.data]
    function = functools.partial(example.ours, combine=algebra[0], reduction=algebra[1])
    assert_close(
        run(backend, function, example.indices, example.data), term_oracle.reduced(example, *algebra)
    )


@pytest.mark.sample(4, triton=2)
@pytest.mark.parametrize("dtype", ["int32", "int8", "bfloat16", "float16"])
@pytest.mark.parametrize("algebra", [(c, r) for c in ("add", "mul") for r in ("max", "min")], ids="-".join)
@pytest.mark.parametrize("name", ["product", "chain", "weighted_pooling", "two_hops"])
def test_other_dtypes(backend, name, algebra, dtype):
    example = case(name, dtype)
    function = functools.partial(example.ours, combine=algebra[0], reduction=algebra[1])
    found, expected = (
        backend.run(function, example.indices, example.data),
        term_oracle.reduced(example, *algebra),
    )
    if "int" in dtype:
        expected = np.clip(expected, np.iinfo(dtype).min, np.iinfo(dtype).max)
    assert found.dtype == dtype
    assert_close(found, expected)


@pytest.mark.sample(2, triton=1)
@pytest.mark.parametrize("combine", ["add", "mul"])
@pytest.mark.parametrize("name", ["product", "vector", "weighted_pooling"])
def test_terms_that_tie_in_one_step_share_equally(backend, name, combine):
    example = case(name)
    check(backend, dataclasses.replace(example, data=[x.round() for x in example.data]), combine, "max")


def test_the_gradient_of_a_best_path_has_one_share_for_each_position(rng):
    scores = [x.round() for x in operands_of(rng, "ab,bc,cd->", dict.fromkeys("abcd", 4))]
    best, marks = jax.value_and_grad(lambda x: tropical("ab,bc,cd->", *x, reduction="max"))(scores)
    assert_close([mark.sum() for mark in marks], [1, 1, 1])
    assert_close(sum((mark * score).sum() for mark, score in zip(marks, scores)), best)
    assert any(0 < share < 1 for mark in marks for share in mark.ravel())


@pytest.mark.sample(3, triton=1)
@pytest.mark.parametrize("reduction", ["logsumexp", "max", "mean"])
@pytest.mark.parametrize("equation", ["e,ed,es,sf,fg->dg", "ed,es,sf,df,e->f"])
def test_what_only_padding_reaches_is_ignored(backend, rng, equation, reduction):
    kinds = "".join("1" if term in ("ed", "es") else "-" for term in equation.split("->")[0].split(","))
    example = Example.make(rng, equation, kinds, SIZES)
    example.indices = [np.int32([0, 0, 1, -1, 2]), np.int32([0, 1, 1, 2, 9])]
    for x, term in zip(
        example.data, (t for t in equation.split("->")[0].split(",") if t not in ("ed", "es"))
    ):
        x[{"e": slice(3, 5), "sf": slice(2, 4), "df": slice(2, 3)}.get(term, slice(0))] = np.nan
    check(backend, example, "add", reduction)


@pytest.mark.sample(2, triton=1)
@pytest.mark.parametrize("combine", ["add", "mul"])
@pytest.mark.parametrize("name", ["product", "weighted_pooling"])
def test_second_derivatives_of_logsumexp_under_vmap(backend, rng, name, combine):
    example = case(name)
    weights = normal(rng, term_oracle.reduced(example, combine, "logsumexp").shape)
    directions = [normal(rng, (2, *x.shape)) for x in example.data]

    def loss(data):
        return (
            example.ours(example.indices, data, combine=combine, reduction="logsumexp", fill_value=0)
            * weights
        ).sum()

    def expected(at, step=1e-5):
        moved = ([widened(x) + h * d[at] for x, d in zip(example.data, directions)] for h in (step, -step))
        up, down = (
            term_oracle.gradients(dataclasses.replace(example, data=x), combine, "logsumexp", weights)
            for x in moved
        )
        return [(a - b) / (2 * step) for a, b in zip(up, down)]

    curvature = jax.vmap(lambda direction: jax.jvp(jax.grad(loss), [example.data], [direction])[1])
    assert_close(backend.run(curvature, directions), list(map(np.stack, zip(expected(0), expected(1)))))


@pytest.mark.backends("xla", "llvm")
@pytest.mark.sample(3)
@pytest.mark.parametrize("data", ["mild", "spread", "far", "masked", "void", "opposed", "infinite"])
def test_a_large_logsumexp_is_right_at_any_spread(backend, rng, data):
    a, b, cotangent = operands_of(rng, "ik,kj,ij->", {"i": 50, "k": 60, "j": 45})
    if data in ("spread", "far"):  # whole numbers, which add without rounding
        a, b = ((x * 100).round() if data == "spread" else (x * 2).round() + 2**20 for x in (a, b))
    a[3] = {"void": -np.inf, "opposed": -1000 * (np.arange(60) % 2)}.get(data, a[3])
    b[:, 5] = -1000 * (1 - np.arange(60) % 2) if data == "opposed" else b[:, 5]
    a[7, :30] = {"masked": -1e9, "infinite": np.inf}.get(data, a[7, :30])

    def with_gradients(a, b):
        value, pull_back = jax.vjp(functools.partial(tropical, "ik,kj->ij", reduction="logsumexp"), a, b)
        return value, pull_back(cotangent)

    value, gradients = backend.run(with_gradients, a, b)
    terms = widened(a)[:, :, None] + b
    np.testing.assert_allclose(value, scipy.special.logsumexp(terms, 1), rtol=1e-6, atol=2e-6)
    with np.errstate(invalid="ignore"):
        weights = np.nan_to_num(scipy.special.softmax(np.minimum(terms, 1e300), 1)) * cotangent[:, None]
    assert_close(gradients, [weights.sum(2), weights.sum(0)])


def test_a_large_logsumexp_keeps_terms_whose_exponentials_would_underflow():
    a, b = np.full((50, 60), -89, "float32"), np.zeros((60, 45), "float32")
    a[:, 0], b[0] = 0, -86
    found = Backend("xla").run(functools.partial(tropical, "ik,kj->ij", reduction="logsumexp"), a, b)
    assert_close(found, np.full((50, 45), np.logaddexp(-86, np.log(59) - 89)))


@pytest.mark.parametrize(("dtype", "last"), [("float32", np.inf), ("float32", np.nan), ("int32", -5)])
def test_what_one_step_leaves_empty_is_no_term_of_the_next(dtype, last):
    x, y = np.array([1, 2], dtype), np.array([10, 20, last], dtype)
    ends, path = (one_hot([0, 1], 3), one_hot([1, 0], 2)), [(0, 1, 2), (0, 1)]
    assert tropical("ed,es,s,d->", *ends, x, y, reduction="max", optimize=path) == 21
    by_node = tropical("ed,es,s,d->d", *ends, x, y, reduction="max", optimize=path)
    assert by_node.tolist() == [12, 21, -np.inf if dtype == "float32" else -(2**31)]


def test_each_row_of_a_large_logsumexps_jacobian_sums_to_one_far_from_zero(rng):
    a, b, cotangents = operands_of(rng, "ik,kj,nij->", {"i": 50, "k": 60, "j": 45, "n": 2})

    def row_sums(a):
        _, pull_back = jax.vjp(lambda a: tropical("ik,kj->ij", a, b, reduction="logsumexp"), a)
        return jax.vmap(pull_back)(cotangents)[0].sum(2)

    assert_close(Backend("xla").run(row_sums, a - np.float32(1e6)), widened(cotangents).sum(2))


def test_logsumexp_at_the_extremes():
    def function(a, b):
        return tropical("i,i->", a, b, reduction="logsumexp")

    assert_close(function(jnp.array([0.0, -1000]), jnp.array([-1000.0, 0])), np.log(2) - 1000)
    assert_close(jax.value_and_grad(function)(jnp.full(2, -np.inf), jnp.ones(2)), (-np.inf, np.zeros(2)))
    assert_close(jax.grad(function)(jnp.full(2, -1e9), jnp.zeros(2)), np.full(2, 0.5))


def test_what_is_absent_is_no_term():
    stored = (np.float32([0, -2, -1, -1]), ([0, 0, 2, 2], [0, 1, 1, 1]))  # a zero, and an entry twice
    matrix, x = jaxops.coo(*stored, (3, 2)), np.float32([5, 3])
    assert_close(einsum("ij,j->i", matrix, x, reduction="max"), np.array([0, -np.inf, -3]))
    assert_close(einsum("ij,j->i", matrix, x, reduction="mean", fill_value=9), np.array([-3, 9, -3]))
    assert_close(einsum("ij,j->i", matrix, x, fill_value=9, alpha=2, addend=1), np.array([-11, 19, -11]))
    csr = scipy.sparse.csr_array(stored, (3, 2))  # which adds the repeated entries
    assert_close(tropical("ij,j->i", csr, x, reduction="min"), np.array([1, np.inf, 1]))


@pytest.mark.parametrize("reduction", term_oracle.EMPTY)
def test_an_empty_label_and_a_diagonal_have_no_terms(reduction):
    empty = term_oracle.EMPTY[reduction]
    assert_close(
        tropical("ik,kj->ij", jnp.ones((2, 0)), jnp.ones((0, 3)), reduction=reduction), np.full((2, 3), empty)
    )
    assert_close(einsum("ik->i", jnp.ones((2, 0)), reduction=reduction, fill_value=4), np.full(2, 4))
    assert_close(einsum("i->ii", jnp.ones(2), reduction=reduction), np.where(np.eye(2), 1, empty))
    assert_close(einsum("ii->i", jnp.eye(2) * 3, reduction=reduction), np.full(2, 3))


def test_dtypes():
    table, bag = np.int32([[1], [2]]), one_hot([[0, 1], [-1, -1]], 2)
    assert_close(einsum("blv,vd->bd", bag, table, reduction="mean"), np.array([[1.5], [0]]))
    assert einsum("vd->d", table, reduction="logsumexp").dtype == "float32"
    assert einsum("blv,vd->bd", bag, table > 1, reduction="max").tolist() == [[True], [False]]
    assert einsum("blv,vd->bd", bag, table > 1, reduction="min").tolist() == [[False], [True]]
    narrow = einsum("blv,vd->bd", bag, table.astype(jnp.float8_e4m3fn), reduction="max")
    assert narrow.astype("float32").tolist() == [[2], [-448]]
    assert_close(tropical("i,j->", np.complex64([1j, 2]), np.float32([1, 2, 3]), reduction="mean"), 3 + 0.5j)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"reduction": "amax"}, ValueError, "reduction must be one of 'add', .*not 'amax'"),
        ({"combine": "sub"}, ValueError, "'min', 'max', or a function, not 'sub'"),
        ({"reduction": jnp.max}, ValueError, "reduction must be one of"),
        (
            {"reduction": "max", "preferred_element_type": "complex64"},
            TypeError,
            "complex numbers have no order",
        ),
        ({"fill_value": 2.5}, ValueError, "fill_value 2.5 does not fit the result's dtype, int32"),
        ({"fill_value": np.ones(2)}, ValueError, "fill_value must be a scalar"),
    ],
)
def test_errors(keywords, error, message):
    with pytest.raises(error, match=message):
        einsum("i,i->", jnp.ones(2, int), jnp.ones(2, int), **keywords)


@pytest.mark.parametrize("algebra", [("mul", "max"), ("add", "mean")], ids="-".join)
def test_a_path_that_is_of_no_use_is_still_checked(algebra):
    with pytest.raises(ValueError, match=r"the path step \(0, 7\) does not fit"):
        einsum("i,i,i->", *np.ones((3, 2)), combine=algebra[0], reduction=algebra[1], optimize=[(0, 7)])


def test_a_complex_mean_under_strict_promotion():
    with jax.numpy_dtype_promotion("strict"):
        mean = einsum("blv,v->b", one_hot([[0, 1], [-1, -1]], 2), np.complex64([1j, 3]), reduction="mean")
    assert_close(mean, np.array([1.5 + 0.5j, 0]))


def steps_of(equation, sizes, **keywords):
    shapes = [abstract([sizes[x] for x in term]) for term in equation.split("->")[0].split(",")]
    return jaxops.explain(functools.partial(einsum, equation, **keywords), *shapes).operations


def test_a_chain_is_split_only_where_the_algebra_allows():
    sizes = dict.fromkeys("abcdx", 9)
    assert len(steps_of("ab,bc,cd->ad", sizes, combine="add", reduction="max")) == 2
    assert len(steps_of("ab,bc,cd->ad", sizes, reduction="max")) == 1
    assert len(steps_of("abx,bcx,acx->abc", sizes, combine="add", reduction="max")) == 1


@pytest.mark.sample(2)
@pytest.mark.parametrize("reduction", [*COMPARING, "mean"])
@pytest.mark.parametrize(("name", "limit"), [("ring", 32), ("two_hops", 8)])
@pytest.mark.slow
def test_a_plan_in_slices(rng, name, limit, reduction):
    sizes = {"i": 9, "j": 3, "k": 3, "l": 3}
    example = case(name) if name in NAMED else Example.make(rng, "ik,jk,il,jl->", "----", sizes)
    function = functools.partial(example.ours, combine="add", reduction=reduction, memory_limit=limit)
    assert reduction == "mean" or "scan" in str(jax.make_jaxpr(function)(example.indices, example.data))
    check(Backend("xla"), example, "add", reduction, memory_limit=limit)


def test_slices_of_a_label_that_a_one_hot_repeats(rng):
    ids, x = rng.integers(0, 3, (3, 3, 6)), normal(rng, (3, 3, 6))
    found = einsum("bbe,bbeb->b", x, one_hot(ids, 3), memory_limit=64)
    assert_close(found, np.array([widened(x)[b, b][ids[b, b] == b].sum() for b in range(3)]))


def test_an_infinite_term_takes_the_gradient_of_a_logsumexp_in_slices():
    def total(x):
        return tropical("ik,jk,il,jl->", x, *np.zeros((3, 2, 2), "f"), reduction="logsumexp", memory_limit=8)

    assert_close(jax.jit(jax.grad(total))(np.float32([[0, np.inf], [0, 0]])), np.array([[0, 1], [0, 0]]))


@pytest.mark.backends("xla", "llvm")
@pytest.mark.sample(2)
@pytest.mark.parametrize(
    "algebra", [("add", "max"), ("add", "logsumexp"), ("mul", "logsumexp")], ids="-".join
)
@pytest.mark.parametrize("name", ["product", "pooling"])
def test_no_gradient_holds_all_terms(backend, rng, name, algebra):
    sizes = {"b": 2, "i": 384, "j": 384, "k": 384, "e": 100_000, "d": 5000, "s": 5000, "f": 128}
    example = Example.make(rng, *NAMED[name], sizes)
    function = functools.partial(example.value_and_gradients, combine=algebra[0], reduction=algebra[1])
    result = jax.eval_shape(example.ours, example.indices, example.data)
    with backend.options():
        compiled = jax.jit(function).lower(example.indices, example.data, result).compile()
    given = sum(4 * x.size for x in (*example.indices, *example.data, result))
    assert compiled.memory_analysis().temp_size_in_bytes <= 4 * given


@pytest.mark.parametrize(
    ("reduction", "combine", "dtype"),
    [("min", "add", "int32"), ("max", "add", "int8"), ("min", "mul", "uint16")],
)
def test_an_empty_integer_extreme_absorbs(backend, reduction, combine, dtype):
    """The path 0 -> 1 -> 2, and an edge to 1 from a node 3 that nothing reaches."""
    limits, weight = np.iinfo(dtype), -3 if reduction == "max" else 3
    empty, edges = limits.min if reduction == "max" else limits.max, np.array([[1, 2, 1], [0, 1, 3]])

    def two_steps(weights, start):
        step = functools.partial(jaxops.einsum, "ij,j->i", combine=combine, reduction=reduction)
        lengths = jaxops.coo(weights, tuple(edges), (4, 4))
        dense = jnp.full((4, 4), empty, dtype).at[tuple(edges)].set(weights)
        return step(lengths, step(lengths, start)), step(dense, step(dense, start))

    found = backend.run(two_steps, np.full(3, weight, dtype), np.array([1, empty, empty, empty], dtype))
    reached = 9 if combine == "mul" else 1 + 2 * weight
    assert_close(found, [np.array([empty, empty, reached, empty])] * 2)


@pytest.mark.parametrize("wider", ["int32", "float32"])
@pytest.mark.parametrize("reduction", ["min", "max"])
def test_an_empty_extreme_stays_empty_in_a_wider_dtype(reduction, wider):
    end = (np.iinfo("int16").max, np.iinfo("int32").max, np.inf)
    own, *ends = end if reduction == "min" else (-end[0] - 1, -end[1] - 1, -np.inf)
    distance, lengths = np.int16([[own, own], [own, 5]]), np.array([3, -2], wider)
    step = functools.partial(jaxops.einsum, combine="add", reduction=reduction)
    found = jax.jit(
        lambda distance, lengths: [
            step("ij,j->i", distance, lengths),
            step("ij,j->i", distance, lengths.astype("int16"), preferred_element_type=wider),
            step("ij->i", distance, addend=lengths),
        ]
    )(distance, lengths)
    assert [x.tolist() for x in found] == [[ends[wider == "float32"], 3]] * 3


@pytest.mark.parametrize(
    ("equation", "others"), [("ik,k->i", {"i": 1}), ("ki,k->i", {"i": 8}), ("ik,kj->ij", {"i": 24, "j": 24})]
)
def test_a_long_logsumexp_keeps_its_small_terms(backend, equation, others):
    """One score of 17 comes first. In float32, a running sum would lose all that follow."""
    if backend.interpreted and len(others) > 1:
        pytest.skip("the interpreter takes a minute over this tile's loop")
    count = 2**13 if backend.interpreted else 2**20 if len(others) == 1 else 2**17
    x, y = (np.zeros(shape, "float32") for shape in shapes_of(equation, others | {"k": count}))
    y[0] = 17

    def with_weights(x, y):
        total = functools.partial(jaxops.einsum, equation, x, combine="add", reduction="logsumexp")
        value, pull_back = jax.vjp(total, y)
        return value, pull_back(jnp.ones_like(value))[0]

    value, weights = backend.run(with_weights, x, y)
    assert_close(value, np.full(value.shape, np.log(np.exp(17) + count - 1)))
    np.testing.assert_allclose(widened(weights).sum(), value.size, 1e-4)


@pytest.mark.parametrize(("alpha", "expected"), [(1, [6, 2**31 - 1]), (-2, [-9, -(2**31)]), (0, [1, 1])])
def test_an_empty_integer_extreme_outlasts_alpha_and_an_addend(alpha, expected):
    operands = jaxops.one_hot([0], 2), jnp.array([5])
    assert jaxops.einsum("ed,e->d", *operands, reduction="min", alpha=alpha, addend=1).tolist() == expected
