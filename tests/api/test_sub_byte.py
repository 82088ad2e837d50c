"""Contractions of dtypes that are narrower than a byte, against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from benchmarks.cross_compile import cross_compile
from tests.support.backends import abstract, widened

DTYPES = ["int2", "uint2", "int4", "uint4", "float4_e2m1fn"]
IDS = np.array([1, 0, -1, 1, 1])
HOT = IDS[:, None] == np.arange(2)


def einsum(equation, *picks):
    """A case in which "a" and "b" pick the operands, and "h" the one-hot."""

    def ours(a, b, **dtype):
        operands = {"a": a, "b": b, "h": jaxops.one_hot(IDS, 2)}
        return jaxops.einsum(equation, *map(operands.get, picks), **dtype)

    return ours, lambda a, b: np.einsum(equation, *map({"a": a, "b": b, "h": HOT}.get, picks))


def by_rows(a, b, **dtype):
    return jax.vmap(functools.partial(jaxops.matmul, **dtype), (0, None))(a, b)


CASES = {
    "matmul": (jaxops.matmul, np.matmul),
    "dot_general": (functools.partial(jaxops.dot_general, dimension_numbers=((1, 0), ((), ()))), np.matmul),
    "tensordot": (jaxops.tensordot, np.tensordot),
    "vmap": (by_rows, np.matmul),
    "one operand": einsum("ij->j", *"a"),
    "trace": einsum("ii->", *"a"),
    "nothing summed": einsum("ij,ji->ij", *"ab"),
    "one side summed": einsum("ij,jk->k", *"ab"),
    "three operands": einsum("ij,jk,kl->il", *"aba"),
    "scatter": einsum("in,ij->nj", *"ha"),
    "scatter and product": einsum("in,ij,jk->nk", *"hab"),
    "outer products by class": einsum("in,ij,ik->njk", *"hab"),
    "gathered": einsum("in,jn,jk,ik->i", *"hhab"),
}


def whole_range(rng, dtype):
    limits = (jnp.finfo if "float" in dtype else jnp.iinfo)(dtype)
    return rng.uniform(float(limits.min) - 0.9, float(limits.max) + 0.9, (5, 5)).astype(dtype)


def assert_cases(names, a, b, preferred):
    """Every sum is exact in float32, so a result is rounded, or wraps around, just once."""
    cases = {name: CASES[name] for name in names}

    @jax.jit
    def results(a, b):
        return {name: ours(a, b, preferred_element_type=preferred) for name, (ours, _) in cases.items()}

    for name, found in results(a, b).items():
        exact = np.asarray(cases[name][1](widened(a), widened(b)))
        if jnp.issubdtype(found.dtype, jnp.integer):
            if jnp.issubdtype(a.dtype, jnp.floating):  # JAX's conversion saturates
                exact = exact.clip(jnp.iinfo(found.dtype).min, jnp.iinfo(found.dtype).max)
            exact = np.asarray(exact, np.int64)
        assert found.dtype == (preferred or a.dtype), name
        np.testing.assert_array_equal(widened(found), widened(exact.astype(found.dtype)), name)


def test_a_product_outgrows_its_factors():
    seven = np.array([[7]], jnp.int4)
    assert jaxops.matmul(seven, seven, preferred_element_type="int32").tolist() == [[49]]


@pytest.mark.values
@pytest.mark.sample(6)
@pytest.mark.parametrize("preferred", [None, "int8", "int32", "bfloat16", "float32"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_spelling(rng, dtype, preferred):
    # lax refuses some changes of kind, and so does dot_general.
    keeps_kind = preferred is None or ("float" in dtype) == ("float" in preferred)
    names = [name for name in CASES if keeps_kind or name != "dot_general"]
    assert_cases(names, whole_range(rng, dtype), whole_range(rng, dtype), preferred)


@pytest.mark.values
@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("lhs", "rhs", "preferred"),
    [("int4", "uint4", "int32"), ("int2", "int8", "int32"), ("int4", "bfloat16", "float32"),
     ("float4_e2m1fn", "bfloat16", "float32"), ("int2", "int2", "int4"), ("int8", "int8", "int4"),
     ("uint4", "uint4", "uint32"), ("uint4", "uint8", "uint8"), ("int4", "int4", "uint4")],
)  # fmt: skip
def test_unlike_dtypes(rng, lhs, rhs, preferred):
    a, b = (
        whole_range(rng, "int4" if x == "bfloat16" else x).astype(np.float32).astype(x) for x in (lhs, rhs)
    )
    assert_cases(["matmul", "nothing summed", "three operands", "scatter and product"], a, b, preferred)


@pytest.mark.parametrize("dtype", ["float4_e2m1fn", "float8_e4m3fn"])
def test_narrow_floats_widen_where_nothing_is_summed(rng, dtype):
    a = whole_range(rng, "float4_e2m1fn").astype(np.float32).astype(dtype)
    assert_cases(["nothing summed"], a, a, "float32")


@pytest.mark.parametrize("name", ["matmul", "scatter and product"])
def test_gradients_of_narrow_floats(rng, name):
    a, b = (rng.integers(-1, 2, (5, 5)).astype(np.float32) for _ in "ab")
    gradient = jax.jit(jax.grad(lambda a, b: CASES[name][0](a, b, preferred_element_type="float32").sum()))
    found = gradient(a.astype(jnp.float4_e2m1fn), b.astype(jnp.float4_e2m1fn))
    rows = np.ones(5) if name == "matmul" else HOT.sum(1)
    np.testing.assert_array_equal(widened(found), widened(np.outer(rows, b.sum(1)).astype(found.dtype)))


@pytest.mark.compiled
@pytest.mark.sample(1)
@pytest.mark.parametrize("preferred", [None, "float32"])
@pytest.mark.parametrize("dtype", ["int2", "uint4", "float4_e2m1fn"])
def test_they_compile_for_a_gpu(dtype, preferred):
    functions = [CASES[name][0] for name in ("three operands", "outer products by class")]
    square = abstract((5, 5), dtype)
    cross_compile(lambda a, b: [f(a, b, preferred_element_type=preferred) for f in functions], square, square)


@pytest.mark.skipif(not hasattr(jnp, "float6_e2m3fn"), reason="this jax has no 6-bit floats")
def test_a_dtype_on_which_xla_would_end_the_process_is_refused():
    with pytest.raises(TypeError, match="cannot take float6_e2m3fn"):
        jax.eval_shape(
            lambda x: jaxops.gather(x, jnp.array([0])), jax.ShapeDtypeStruct((4,), jnp.float6_e2m3fn)
        )
