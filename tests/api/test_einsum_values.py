import functools

import jax
import jax.numpy as jnp
import numpy as np
import opt_einsum
import pytest

import jaxops
from tests.support.backends import DENSE, assert_close, normal, operands_of, shapes_of, widened
from tests.support.contractions import random_contraction

pytestmark = pytest.mark.backends(*DENSE)

GRAMMAR = [
    ("ij,jk", [(3, 4), (4, 5)]),
    (" i j , j k -> k i ", [(3, 4), (4, 5)]),
    ("aB,Bc", [(3, 4), (4, 5)]),
    ("ba,AB", [(2, 3), (4, 5)]),
    ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
    ("i...j,j...->...i", [(2, 3, 4), (4, 5, 1)]),
    ("ij,ij->ij", [(1, 4), (3, 1)]),
    ("ij,jk->ik", [(3, 1), (4, 5)]),
    ("ii->i", [(4, 4)]),
    ("ii", [(4, 4)]),
    ("iji,jkk->ij", [(3, 2, 3), (2, 4, 4)]),
    ("iii->i", [(3, 3, 3)]),
    ("ijk,kl->i", [(2, 3, 4), (4, 5)]),
    (",ij->ji", [(), (2, 3)]),
    (",", [(), ()]),
    ("", [()]),
    ("ij,jk", [(3, 0), (0, 2)]),
    ("ij,jk", [(0, 3), (3, 2)]),
    ("ii->i", [(0, 0)]),
    ("ij,ij->ij", [(1, 2), (0, 2)]),
    ("ab,bc,cd,da", [(2, 3), (3, 4), (4, 5), (5, 2)]),
    ("i,i,i->i", [(3,), (3,), (3,)]),
]


def has_kernel_step(backend, equation, operands):
    """Only the CPU has kernels for one operand, which must then have something done to it."""
    if len(operands) > 1:
        return all(operand.size for operand in operands)
    term, _, output = equation.partition("->")
    return backend.name == "llvm" and operands[0].size > 0 and term != output


@pytest.mark.sample(triton=8, llvm=11)
@pytest.mark.parametrize(("equation", "shapes"), GRAMMAR)
def test_grammar(backend, rng, equation, shapes):
    operands = [normal(rng, shape) for shape in shapes]
    found = backend.run(
        functools.partial(jaxops.einsum, equation),
        *operands,
        reaches_kernel=has_kernel_step(backend, equation, operands),
    )
    assert_close(found, np.einsum(equation, *map(widened, operands)))


def test_forms_that_numpy_spells_otherwise(rng):
    a, b = normal(rng, (3, 4)), normal(rng, (4, 5))
    product = widened(a) @ widened(b)
    with jax.default_matmul_precision("highest"):
        assert_close(jaxops.einsum("αβ,βγ→γα", a, b), product.T)
        assert_close(jaxops.einsum("…j,jk->k", a, b), product.sum(0))
        assert_close(jaxops.einsum(a, [0, 1], b, [1, 2], [2, 0]), product.T)
        assert_close(jaxops.einsum(a, [10, 1], b, np.array([1, 9])), product.T)
        assert_close(jaxops.einsum(a, [..., 1], b, (1, 2), [..., 2]), product)
        assert_close(jaxops.einsum("i->ii", a[0]), np.diag(a[0]))
        assert_close(jaxops.einsum("ij,jk->iki", a, b), np.einsum("ik,il->ikl", product, np.eye(3)))
    np.testing.assert_array_equal(jaxops.einsum("i->ii", np.array([np.nan, 1])), [[np.nan, 0], [0, 1]])


def random_equation(rng, operands, extents):
    labels = list("abcdef"[: rng.integers(1, 7)])
    terms = ["".join(rng.choice(labels, rng.integers(0, 5))) for _ in range(operands)]
    used = sorted(set("".join(terms)))
    output = "".join(rng.permutation(used)[: rng.integers(0, len(used) + 1)])
    return f"{','.join(terms)}->{output}", {label: int(rng.choice(extents)) for label in labels}


@pytest.mark.sample(15, triton=6, llvm=10)
@pytest.mark.parametrize("seed", range(30))
def test_random_equations(backend, seed):
    rng = np.random.default_rng(seed)
    equation, sizes = random_equation(rng, rng.integers(1, 5), [1, 2, 3, 4, 5])
    operands = operands_of(rng, equation, sizes)
    found = backend.run(
        functools.partial(jaxops.einsum, equation),
        *operands,
        reaches_kernel=has_kernel_step(backend, equation, operands),
    )
    assert_close(found, np.einsum(equation, *map(widened, operands)))


@pytest.mark.sample(8)
@pytest.mark.parametrize("seed", range(32))
def test_random_layouts(backend, x64, seed):
    rng = np.random.default_rng(seed)
    equation, sizes = random_contraction(rng)
    operands = operands_of(rng, equation, sizes, ("float32", "bfloat16", "float16", "float64")[seed % 4])
    found = backend.run(functools.partial(jaxops.einsum, equation), *operands)
    assert found.dtype == operands[0].dtype
    assert_close(found, np.einsum(equation, *map(widened, operands), optimize=True))


@pytest.mark.parametrize(
    "optimize",
    [
        True,
        False,
        "greedy",
        "optimal",
        "dp",
        [(1, 2), (0, 1)],
        [(0, 1, 2)],
        opt_einsum.DynamicProgramming(),
        "numpy",
    ],
    ids=lambda optimize: str(optimize).split(" object")[0],
)
def test_every_order_gives_the_product(rng, optimize):
    operands = operands_of(rng, "ab,bc,cd", {"a": 2, "b": 3, "c": 4, "d": 5})
    if optimize == "numpy":
        optimize = np.einsum_path("ab,bc,cd->ad", *operands)[0]
    found = jaxops.einsum("ab,bc,cd->ad", *operands, optimize=optimize, precision="highest")
    assert_close(found, np.linalg.multi_dot(list(map(widened, operands))))


def test_an_explicit_path_is_followed():
    operands = [np.ones(shape, "float32") for shape in ((2, 3), (3, 4), (4, 5))]
    record = jaxops.explain(lambda *x: jaxops.einsum("ab,bc,cd", *x, optimize=[(1, 2), (0, 1)]), *operands)
    assert [op.plan.split()[0] for op in record.operations] == ["bc,cd->bd", "ab,bd->ad"]


def test_a_chain_of_300_operands():
    turn = np.array([[0, 1], [-1, 0]], "float32")
    arguments = [item for i in range(300) for item in (turn, [i, i + 1])]
    np.testing.assert_array_equal(jaxops.einsum(*arguments, [0, 300]), np.eye(2))


DTYPES = ["bool", "int8", "uint8", "int32", "uint32", "float16", "bfloat16", "float32", "complex64"]


@pytest.mark.parametrize("equation", ["ij,jk->ik", "ij,jk->k", "ij,jk,kl->l"])
def test_types_are_those_of_jnp(equation):
    def typed(dtype, weak):
        return jax.ShapeDtypeStruct((2, 2), dtype, weak_type=weak)

    kinds = [typed(dtype, False) for dtype in DTYPES] + [
        typed(d, True) for d in ("int32", "float32", "complex64")
    ]
    for first in kinds:
        for second in kinds:
            operands = [first, second, first][: equation.count(",") + 1]
            ours = jax.eval_shape(functools.partial(jaxops.einsum, equation), *operands)
            if first.weak_type != second.weak_type and {first.dtype.kind, second.dtype.kind} <= set("iu"):
                # jnp.einsum refuses some of these, though they promote.
                theirs = jax.eval_shape(jnp.multiply, first, second)
            else:
                theirs = jax.eval_shape(functools.partial(jnp.einsum, equation), *operands)
            assert (ours.dtype, ours.weak_type) == (theirs.dtype, theirs.weak_type), (first, second)


@pytest.mark.parametrize("dtype", [*DTYPES, "int64", "complex128", "float8_e4m3fn"])
def test_every_dtype(rng, x64, dtype):
    a, b = normal(rng, (3, 4, 2), dtype), normal(rng, (4, 5), dtype)
    found = jaxops.einsum("ijs,jk->ki", a, b, precision="highest")
    assert found.dtype == a.dtype
    expected = np.einsum("ijs,jk->ki", widened(a), widened(b))
    assert_close(
        found, expected.astype(bool) if dtype == "bool" else expected, 0.13 if "8_" in dtype else None
    )


@pytest.mark.parametrize(
    ("lhs", "rhs", "preferred"),
    [("bfloat16", "float32", None), ("bfloat16", "bfloat16", "float32"), ("float16", "bfloat16", None),
     ("float32", "float32", "bfloat16"), ("int32", "float32", None), ("float32", "float32", "float64")],
)  # fmt: skip
def test_mixed_dtypes(backend, rng, x64, lhs, rhs, preferred):
    a, b = normal(rng, (17, 20), lhs), normal(rng, (20, 9), rhs)
    found = backend.run(functools.partial(jaxops.einsum, "ij,jk", preferred_element_type=preferred), a, b)
    assert found.dtype == (preferred or "float32")
    assert_close(found, widened(a) @ widened(b), 1e-5 if preferred == "float64" else None)


def test_small_integers_widen_before_they_are_summed():
    hundreds = np.full((3, 4), 100, "int8")
    assert jaxops.einsum("ij,jk->", hundreds, hundreds.T, preferred_element_type="int32") == 360_000


@pytest.mark.sample(triton=1)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("equation", ["i,i->", "i->", "ai,ib->ab"])
def test_16_bit_floats_accumulate_in_float32(backend, dtype, equation):
    ones = [
        np.ones([{"i": 4096}.get(x, 8) for x in term], jnp.dtype(dtype))
        for term in equation.split("->")[0].split(",")
    ]
    assert np.all(
        backend.run(
            functools.partial(jaxops.einsum, equation),
            *ones,
            reaches_kernel=has_kernel_step(backend, equation, ones),
        )
        == 4096
    )


@pytest.mark.sample(6, triton=1)
@pytest.mark.parametrize("addend_shape", [(), (9,), (5, 1, 1), (5, 17, 9)])
@pytest.mark.parametrize("summed", [3, 20, 2100])
def test_alpha_beta_and_addend(backend, rng, addend_shape, summed):
    a, b, c = normal(rng, (17, summed, 5)), normal(rng, (9, summed)), normal(rng, addend_shape)
    found = backend.run(
        lambda s, *x: jaxops.einsum("ijb,kj->bik", *x[:2], alpha=s, addend=x[2], beta=-2), 0.5, a, b, c
    )
    assert_close(found, 0.5 * np.einsum("ijb,kj->bik", widened(a), widened(b)) - 2 * c)


def test_alpha_applies_before_rounding(backend):
    big = np.full((16, 16), 256, "float16")
    assert np.all(backend.run(lambda x: jaxops.einsum("ij,jk", x, x, alpha=2.0**-10), big) == 1024)


@pytest.mark.parametrize("equation", ["ij,jk->ik", "ij->ij", "ij,ji->ii"])
@pytest.mark.parametrize("zero", [0, 0.0, np.float32(0)], ids=repr)
def test_a_literal_zero_beta_ignores_the_addend(backend, equation, zero):
    operands = [np.eye(2, dtype="float32")] * (equation.count(",") + 1)
    nans = np.full((2, 2), np.nan, "float32")
    found = backend.run(
        lambda c, *x: jaxops.einsum(equation, *x, addend=c, beta=zero),
        nans,
        *operands,
        reaches_kernel=has_kernel_step(backend, equation, operands),
    )
    np.testing.assert_array_equal(found, np.eye(2))


def test_the_epilogue_promotes_like_its_formula(rng):
    counts, reals = normal(rng, (3, 3), "int32"), normal(rng, (3, 3))
    assert_close(jaxops.einsum("ij,jk", counts, counts, alpha=0.5), 0.5 * (counts @ counts))
    assert_close(
        jaxops.einsum("ij,jk", counts, counts, alpha=2, addend=counts), 2 * (counts @ counts) + counts
    )
    found = jaxops.einsum("ij,jk", reals, reals, alpha=1j, addend=counts, beta=2, precision="highest")
    assert_close(found, 1j * (widened(reals) @ reals) + 2 * counts)
    assert jaxops.einsum("ij,jk", *[reals.astype(jnp.bfloat16)] * 2, alpha=0.1).dtype == jnp.bfloat16


@pytest.mark.parametrize("conj", [True, (True, False), [False, True]])
def test_conj(rng, conj):
    operands = [normal(rng, (3, 3), "complex64") for _ in range(2)]
    a, b = (widened(x.conj() if flag else x) for x, flag in zip(operands, np.broadcast_to(conj, 2)))
    assert_close(jaxops.einsum("ij,jk", *operands, conj=conj, precision="highest"), a @ b)


@pytest.mark.sample(triton=5)
@pytest.mark.parametrize(
    "shapes",
    [((4,), (4,)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,)), ((2, 1, 3, 4), (5, 4, 2)), ((3, 4), (2, 4, 5))],
)
@pytest.mark.parametrize("flags", [(False, False), (True, False), (True, True)])
def test_matmul(backend, rng, shapes, flags):
    a, b = (normal(rng, shape) for shape in shapes)
    given = [x.mT if flag and x.ndim > 1 else x for x, flag in zip((a, b), flags)]
    found = backend.run(functools.partial(jaxops.matmul, transpose_a=flags[0], transpose_b=flags[1]), *given)
    assert_close(found, widened(a) @ widened(b))


@pytest.mark.parametrize(
    ("labels", "shape"),
    [([10, 9], (3, 2)), (["10", "9"], (2, 3)), ([1, "1"], (2, 3)), ([(0, 10), (0, 9)], (3, 2))],
)
def test_interleaved_labels_keep_their_identity_and_order(labels, shape):
    assert jaxops.einsum(np.ones((2, 3)), labels).shape == shape


@pytest.mark.parametrize(
    ("equation", "alpha"), [("ij->i", 1e-3), ("ij,ij->ii", 1e-4), ("ij,i->i", 1e-5), ("ij,ij->i", 1e-4j)]
)
def test_alpha_scales_a_sum_before_it_is_rounded(backend, equation, alpha):
    operands = [np.full(shape, 100, np.float16) for shape in shapes_of(equation, {"i": 2, "j": 1000})]
    found = backend.run(
        lambda *xs: jaxops.einsum(equation, *xs, alpha=alpha),
        *operands,
        reaches_kernel=has_kernel_step(backend, equation, operands),
    )
    totals = np.einsum(equation.replace("->ii", "->i"), *map(np.float64, operands))
    assert_close(found, alpha * (np.diag(totals) if equation.endswith("ii") else totals), 2e-3)
