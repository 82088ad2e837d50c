"""What GPUs get for einsum's max, min and logsumexp."""

import functools
import re

import jax
import numpy as np
import pytest
import scipy.special

import jaxops
from benchmarks.cross_compile import cross_compile
from jaxops._core.devices import GPUS
from tests.support.backends import abstract, assert_close, normal, operands_of, widened

NODES, EDGES = 50_000, 1_000_000


def product(side=512, dtype="float32", batch=4, **keywords):
    return functools.partial(jaxops.einsum, "bik,bkj->bij", **keywords), [
        abstract((batch, side, side), dtype)
    ] * 2


def pooling(is_sorted=False, **keywords):
    def function(x, targets, sources):
        hot = jaxops.one_hot(targets, NODES, indices_are_sorted=is_sorted), jaxops.one_hot(sources, NODES)
        return jaxops.einsum("ed,es,sf->df", *hot, x, **keywords)

    return function, [abstract((NODES, 128)), *[abstract((EDGES,), "int32")] * 2]


PROBLEMS = {
    "max_plus": product(combine="add", reduction="max"),
    "unaligned": product(515, combine="add", reduction="min"),
    "logsumexp": product(combine="add", reduction="logsumexp"),
    "narrow_products": product(256, "bfloat16", reduction="logsumexp"),
    "max_pooling": pooling(reduction="max"),
    "sorted_pooling": pooling(True, reduction="logsumexp"),
}


def with_gradients(name, gpu="H100", **options):
    """The compiled value and gradients, and the bytes of the operands and the result."""
    function, types = PROBLEMS[name]

    def both(cotangent, *arguments):
        value, pull_back = jax.vjp(function, *arguments)
        return value, [x for x in pull_back(cotangent) if x.dtype != jax.dtypes.float0]

    types = [jax.eval_shape(function, *types), *types]
    with jaxops.options(**options):
        return cross_compile(both, *types, gpu=gpu), sum(4 * x.size for x in types)


@pytest.mark.compiled
@pytest.mark.sample(2)
@pytest.mark.parametrize("gpu", ["A100", "H100"])
@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.slow
def test_kernels_fit(name, gpu):
    compiled, given = with_gradients(name, gpu, backend="triton")
    assert (
        sum(kernel.name.endswith(("products", "computed_rows", "straight")) for kernel in compiled.kernels)
        >= 3
    )
    assert all(k.shared_memory <= GPUS[gpu].shared_memory and not k.spilled_bytes for k in compiled.kernels)
    assert compiled.temporary_bytes <= 4 * given


@pytest.mark.compiled
@pytest.mark.parametrize("name", ["max_plus", "sorted_pooling"])
def test_xla_stores_no_weights(name):
    compiled, given = with_gradients(name, backend="xla")
    assert compiled.temporary_bytes <= 4 * given


@pytest.mark.compiled
def test_a_score_is_rounded_before_its_reference_is_subtracted():
    kernels = with_gradients("narrow_products", backend="triton")[0].kernels
    weighing = [kernel.ptx for kernel in kernels if "ex2" in kernel.ptx]
    # The assembler may fuse an operation that names no rounding.
    assert weighing and not any(re.search(r"\b(fma\.rn|sub|add)\.f32", ptx) for ptx in weighing)


@pytest.mark.compiled
def test_xla_compares_operands_as_they_were_rounded():
    function, types = product(64, combine="add", reduction="max")
    with jaxops.options(backend="xla"):
        compiled = cross_compile(lambda *xs: function(*(x.astype("bfloat16") for x in xs)), *types)
    assert re.search(r"bf16\[4,64,64\]\S* parameter", compiled.hlo)


@pytest.mark.compiled
def test_the_terms_of_a_tile_share_their_loads():
    function, types = PROBLEMS["max_plus"]
    (kernel,) = cross_compile(function, *types).kernels
    loop = re.search(r"^(\$\w+):.*bra\s+\1;", kernel.ptx, re.DOTALL | re.MULTILINE)[0]
    # Triton 3.6 repeats a load for each column, and the assembler keeps one.
    addresses = set(re.findall(r"ld\.global.*(\[.*\])", loop))
    assert 0 < 3 * len(addresses) <= loop.count("max.NaN")
    assert 16 in kernel.load_widths and not kernel.shared_memory


@pytest.mark.parametrize(
    ("problem", "deterministic", "backends"),
    [
        (PROBLEMS["max_plus"], False, ["triton"]),
        (product(64, combine="add", reduction="max"), False, ["xla"]),
        (PROBLEMS["max_pooling"], True, ["xla"]),
        (pooling(reduction="logsumexp"), True, ["xla", "triton"]),
        (PROBLEMS["sorted_pooling"], False, ["triton", "triton"]),
    ],
)
def test_what_auto_takes(problem, deterministic, backends):
    with jaxops.options(deterministic=deterministic):
        steps = jaxops.explain(problem[0], *problem[1], device="H100").operations
    assert [step.backend for step in steps] == backends


@pytest.mark.parametrize(("dtype", "width"), [("float32", 36), ("bfloat16", 9)])
@pytest.mark.parametrize("reduction", ["min", "logsumexp"])
@pytest.mark.sample(1)
def test_tiles_of_rows_by_columns(triton, rng, reduction, dtype, width):
    a, b, cotangent = operands_of(rng, "ibk,jkb,jbi->", {"b": 2, "i": 19, "j": width, "k": 8}, dtype)
    function = functools.partial(jaxops.einsum, "ibk,jkb->jbi", reduction=reduction)

    def both(a, b):
        value, pull_back = jax.vjp(function, a, b)
        return value, *pull_back(cotangent)

    terms = np.einsum("ibk,jkb->jbik", widened(a), widened(b))
    if reduction == "min":
        value = terms.min(-1)
        weights = terms == value[..., None]
    else:
        value = scipy.special.logsumexp(terms, -1)
        weights = np.exp(terms - value[..., None])
    shares = weights / weights.sum(-1, keepdims=True) * widened(cotangent)[..., None]
    gradients = np.einsum("jbik,jkb->ibk", shares, widened(b)), np.einsum("jbik,ibk->jkb", shares, widened(a))
    assert_close(triton.run(both, a, b), (value, *gradients))


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_a_tile_wraps_integers_and_keeps_nans(triton, rng, dtype):
    a, b = normal(rng, (9, 3), dtype) * 50, normal(rng, (3, 10), dtype) * 50
    a[2, 1] = 127 if dtype == "int8" else np.nan
    function = functools.partial(jaxops.einsum, "ik,kj->ij", combine="add", reduction="max")
    assert_close(triton.run(function, a, b), (a[:, :, None] + b).max(1))
