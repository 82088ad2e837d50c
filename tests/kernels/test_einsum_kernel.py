"""The contraction kernel's own paths, interpreted and compiled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from benchmarks.cross_compile import cross_compile
from benchmarks.sectors import sector_use
from jaxops._core.devices import GPUS
from tests.support.backends import abstract, assert_close, operands_of, shapes_of, widened
from tests.support.contractions import call_of, nearest_tf32, random_contraction, sized


@pytest.mark.parametrize(
    ("equation", "sizes", "tiles"),
    [
        ("bij,bjk->bik", "b=70 i=3 j=3 k=3", "multiply-add"),
        ("ni,ij->nj", "n=300 i=3 j=3", "multiply-add"),
        ("ki,kj->ij", "k=4100 i=9 j=17", "split-K"),
        ("k,k->", "k=70001", "split-K"),
        ("dac,bcd->ba", "a=20 b=9 c=12 d=24", "tensor cores"),
        ("ikb,kjb->ijb", "i=9 j=20 k=33 b=12", "tensor cores"),
        ("abc,bca->cab", "a=9 b=10 c=11", "multiply-add"),
        ("ij,jk->ki", "i=150 j=70 k=90", "tensor cores"),
    ],
)
@pytest.mark.sample(3)
def test_each_path(triton, rng, equation, sizes, tiles):
    operands = operands_of(rng, equation, sized(sizes), "bfloat16")
    einsum = functools.partial(jaxops.einsum, equation, preferred_element_type="float32")
    with triton.options():
        assert tiles in jaxops.explain(einsum, *operands, device="H100").operations[0].tiles
    assert_close(triton.run(einsum, *operands), np.einsum(equation, *map(widened, operands)))


def test_adjacent_labels_are_merged():
    with jaxops.options(backend="triton"):
        record = jaxops.explain(*call_of("abcd,cde->abe", "a=8 b=8 c=8 d=8 e=32"), device="H100")
    assert "(ab:" in record.operations[0].tiles and "K(cd:" in record.operations[0].tiles


BANDWIDTH_BOUND = [
    ("abcd,cm->dmba", "a=128 b=128 c=64 d=128 m=32"),
    ("xky,nk->ynx", "x=320 y=320 k=320 n=96"),  # two stride-1 labels among the rows
    ("pkqr,sktu->utrqsp", "p=24 q=20 r=24 s=20 t=20 u=24 k=24"),  # three different stride-1 labels
    ("kilb,kljb->jib", "i=32 j=32 k=4 l=8 b=16384"),  # the batch label has stride 1
]


@pytest.mark.compiled
@pytest.mark.parametrize(("equation", "sizes"), BANDWIDTH_BOUND)
@pytest.mark.sample(1)
def test_auto_makes_one_kernel_that_uses_whole_sectors(equation, sizes):
    call = call_of(equation, sizes)
    compiled = cross_compile(*call)
    (kernel,) = compiled.kernels
    assert (len(compiled.launches), compiled.temporary_bytes, kernel.spilled_bytes) == (1, 0, 0)
    assert kernel.uses_tensor_cores and 16 in kernel.load_widths and kernel.store_widths == {16}
    assert min(sector_use(*call).values()) >= 0.8


@pytest.mark.sample(2)
@pytest.mark.compiled
@pytest.mark.parametrize(
    ("gpu", "equation", "sizes", "reason"),
    [
        ("H100", "ij,jk->ik", "i=8192 j=8192 k=8192", "plain matmul"),
        ("H100", "aebf,dfce->abcd", "a=80 b=80 c=80 d=80 e=80 f=80", "compute-bound"),
        ("H100", "abcd,cm->abmd", "a=8 b=8 c=8 d=8 m=8", "launches cost more"),
        ("T4", *BANDWIDTH_BOUND[0], "compute capability 8.0"),
    ],
)
def test_auto_leaves_to_xla(gpu, equation, sizes, reason):
    call = call_of(equation, sizes)
    assert reason in jaxops.explain(*call, device=gpu).operations[0].reason
    assert not cross_compile(*call, gpu=gpu).kernels


@pytest.mark.compiled
def test_a_dot_with_fewer_batch_entries_than_warps_does_not_spill():
    call = call_of("gcbfda,bgafe->edbac", "a=2 b=5 c=72 d=24 e=1000 f=72 g=24", "float16")
    with jaxops.options(backend="triton"):
        (kernel,) = cross_compile(*call).kernels
    assert kernel.uses_tensor_cores and kernel.spilled_bytes == 0


@pytest.mark.compiled
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sample(2)
def test_random_layouts_fit_the_device(x64, seed):
    rng = np.random.default_rng(seed)
    equation, sizes = random_contraction(rng, ((3,), (1000,), (72, 24), (21, 35), (64, 64)))
    gpu, dtype = ("H100", "A100", "L4")[seed % 3], ("float32", "bfloat16", "float64", "float16")[seed % 4]
    with jaxops.options(backend="triton"):
        operands = (abstract(shape, dtype) for shape in shapes_of(equation, sizes))
        (kernel,) = cross_compile(functools.partial(jaxops.einsum, equation), *operands, gpu=gpu).kernels
    assert kernel.shared_memory <= GPUS[gpu].shared_memory
    assert kernel.spilled_bytes == 0


@pytest.mark.sample(1)
@pytest.mark.compiled
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_a_permuted_factor_with_a_short_inner_strand_compiles(dtype):
    call = call_of("degc,gfab->abcdef", "a=24 b=20 c=20 d=24 e=20 f=20 g=24", dtype)
    with jaxops.options(backend="triton"):
        assert cross_compile(*call).kernels[0].uses_tensor_cores


@pytest.mark.parametrize("grouped", [False, True])
def test_float32_is_rounded_to_tf32_not_truncated(triton, rng, grouped):
    x, w = (rng.uniform(1, 2, shape).astype("float32") for shape in ((64, 32), (2, 32, 16)))
    x[0, 0], x[1, 0], ids = (
        np.inf,
        np.array(0x7FFFFFFF, "uint32").view("float32"),
        np.arange(64) % 2 * grouped,
    )

    def product(x, w):
        if grouped:
            return jaxops.einsum("te,ti,eio->to", jaxops.one_hot(ids, 2), x, w, optimize=[(0, 1, 2)])
        return jaxops.matmul(x, w[0])

    expected = np.einsum("ti,tio->to", nearest_tf32(x), nearest_tf32(w)[ids])
    assert_close(triton.run(product, x, w, precision="default"), expected)


@pytest.mark.compiled
def test_precision_decides_on_tensor_cores():
    def uses_tensor_cores(**kwargs):
        with jaxops.options(backend="triton"):
            return cross_compile(*call_of("ij,kj", "i=64 j=64 k=64", **kwargs)).kernels[0].uses_tensor_cores

    assert uses_tensor_cores() and uses_tensor_cores(precision="BF16_BF16_F32")
    assert not uses_tensor_cores(precision="highest")
    with jax.default_matmul_precision("highest"):
        assert not uses_tensor_cores()


@pytest.mark.compiled
@pytest.mark.slow
def test_offsets_are_wide_only_past_2_to_the_31():
    def is_wide(rows):
        call = call_of("abc,bm->amc", f"a={rows} b=64 c=1024 m=16", jnp.bfloat16)
        with jaxops.options(backend="triton"):
            assert min(sector_use(*call).values()) >= 0.8  # runs the last programs, with addresses checked
            return "shl.b64" in cross_compile(*call).kernels[0].ptx.split("wgmma")[0]

    assert is_wide(2**15 + 1) and not is_wide(2**14)


WIDENING = [("float16", "float64"), ("float64", "bfloat16")]


@pytest.mark.parametrize("dtypes", WIDENING)
def test_16_bit_factors_widen_to_float64(x64, rng, triton, dtypes):
    operands = [rng.standard_normal((32, 32)).astype(jnp.dtype(dtype)) for dtype in dtypes]
    assert_close(triton.run(jaxops.matmul, *operands), np.matmul(*map(widened, operands)))


@pytest.mark.compiled
@pytest.mark.parametrize("dtypes", WIDENING)
def test_widening_to_float64_compiles(x64, dtypes):
    with jaxops.options(backend="triton"):
        assert cross_compile(jaxops.matmul, *(abstract((32, 32), dtype) for dtype in dtypes)).kernels
