"""The Pallas kernels' own paths, interpreted and compiled, and what they decline."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jaxops
from benchmarks.cross_compile import cross_compile
from jaxops._backends.pallas import dense as pallas_backend
from jaxops._core.devices import GPUS
from tests.support.backends import abstract, assert_close, has_gpu, normal, operands_of, widened
from tests.support.contractions import call_of, nearest_tf32, sized

pytestmark = pytest.mark.usefixtures("pallas")
ROWS = (abstract((1000, 512)), abstract((50,), "int32"), abstract((50, 512)))


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("equation", "sizes", "dtype", "shape"),
    [
        ("mk,kn->mn", "m=264 k=320 n=272", "bfloat16", (128, 256)),
        ("km,nk->mn", "m=528 k=64 n=144", "float16", (256, 128)),
        ("km,kn->mn", "m=264 k=104 n=72", "float32", (128, 64)),
        ("mk,nk->mn", "m=264 k=104 n=136", "float32", (128, 128)),
    ],
)
def test_large_tiles_one_after_another(pallas, rng, monkeypatch, equation, sizes, dtype, shape):
    """With two multiprocessors each program takes several tiles, and its ring wraps round between them."""
    ranked = pallas_backend.ranked_tiles

    def of_shape(frame, gpu):
        tilings = ranked(frame, dataclasses.replace(gpu, cores=2))
        return [tiles for tiles in tilings if (tiles.rows, tiles.columns) == shape]

    monkeypatch.setattr(pallas_backend, "ranked_tiles", of_shape)
    operands = operands_of(rng, equation, sized(sizes), dtype)
    found = pallas.run(functools.partial(jaxops.einsum, equation), *operands, precision="default")
    assert_close(found, np.einsum(equation, *map(nearest_tf32, operands)))


@pytest.mark.sample(1)
@pytest.mark.filterwarnings("ignore:invalid value encountered in matmul")  # infinity meets a tile's padding
@pytest.mark.parametrize("equation", ["mk,kn->mn", "km,nk->mn", "mk,nk->mn", "km,kn->mn"])
def test_float32_is_rounded_to_tf32_not_truncated(pallas, rng, equation):
    a, b = rng.uniform(1, 2, (2, 16, 16)).astype("float32")
    a[0, 0], b[1, 1] = np.inf, np.array(0x7FFFFFFF, "uint32").view("float32")
    found = pallas.run(functools.partial(jaxops.einsum, equation), a, b, precision="default")
    assert_close(found, np.einsum(equation, nearest_tf32(a), nearest_tf32(b)))


def test_64_bit_mode_changes_nothing(pallas, rng, x64):
    x, indices = normal(rng, (16, 128), "float16"), np.array([3, 1, 3] * 8)
    found = pallas.run(lambda x, i: jaxops.matmul(jaxops.gather(x, i), x, transpose_b=True), x, indices)
    assert_close(found, widened(x)[indices] @ widened(x).T)


@pytest.mark.skipif(has_gpu(), reason="only the interpreter detects races")
def test_the_interpreter_reports_a_race_and_recovers(pallas):
    x, updates = np.zeros((40, 64), "float32"), np.ones((40, 64), "float32")
    write = functools.partial(jaxops.scatter, unique_indices=True)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?i)race"):
        pallas.run(write, x, np.arange(40) % 39, updates)
    np.testing.assert_array_equal(pallas.run(write, x, np.arange(40), updates), updates)


@pytest.mark.skipif(not has_gpu(90), reason="the interpreter lacks the reducing store")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_reducing_stores_that_collide_lose_nothing(pallas, dtype):
    indices = np.arange(1 << 14) % 4
    add = functools.partial(jaxops.scatter, reduction="add")
    found = pallas.run(add, np.zeros((4, 256), dtype), indices, np.ones((len(indices), 256), dtype))
    assert np.all(found == 1 << 12)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (
            call_of("mk,kn->mn", "m=64 k=60 n=64", "bfloat16"),
            "k has stride 1, so its size must be a multiple of 16",
        ),
        (call_of("mk,kn->mn", "m=60 k=64 n=64"), "size of m must be a multiple of 8"),
        (call_of("mkb,knb->mnb", "m=64 k=64 n=64 b=64"), "batch label b has stride 1"),
        (call_of("mjk,nkj->mn", "m=64 k=64 j=64 n=64"), "cannot span both j and k"),
        (call_of("mk,nk->mn", f"m=8 k={2**31 + 64} n=16", "bfloat16"), "64 GiB"),
        (
            call_of("mk,nk->mn", f"m=8 k={2**31 + 64} n=8", "float16", preferred_element_type="float32"),
            "axis is longer",
        ),
        (call_of("mk,k->m", "m=64 k=64"), "no matrix product"),
        (call_of("mk,kn->mn", "m=64 k=64 n=64", "int8"), "not int8"),
        (call_of("mk,kn->mn", "m=64 k=64 n=64", precision="highest"), "TF32, which this precision rules out"),
        ((jaxops.gather, abstract((9, 100)), ROWS[1]), "multiples of 128, and these have 400"),
        ((functools.partial(jaxops.gather, axis=1), *ROWS[:2]), "these have 4"),
        ((functools.partial(jaxops.scatter, reduction="max"), *ROWS), 'not "max"'),
        ((functools.partial(jaxops.scatter, reduction="add", deterministic=True), *ROWS), "no fixed order"),
    ],
)
def test_it_declines_with_a_reason(call, reason):
    with jaxops.options(backend="pallas"), pytest.raises(ValueError, match=reason):
        jaxops.explain(*call, device="H100")


def test_explain_says_why_auto_passes_it_over(monkeypatch):
    def reason(device):
        return jaxops.explain(jaxops.gather, *ROWS[:2], device=device).operations[0].reason

    assert "not pallas: it has no measured win" in reason("H100")
    assert "pallas" not in reason("A100") and "not triton" in reason("A100")
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert "pallas" not in reason("H100")


def only_kernel(fn, *args, **options):
    from jaxops._backends.pallas.dense_kernels import COPYING_REGISTERS, MULTIPLYING_REGISTERS

    with jaxops.options(backend="pallas"):
        program = cross_compile(fn, *args, **options)
    (kernel,) = program.kernels
    assert kernel.spilled_bytes == 0
    # A warpgroup that asks for more registers than the launch has would wait for ever.
    assert (
        "setmaxnreg" not in kernel.ptx
        or 3 * kernel.registers >= COPYING_REGISTERS + 2 * MULTIPLYING_REGISTERS
    )
    assert 0 < kernel.shared_memory <= GPUS["H100"].shared_memory - 1024
    return program, kernel


@pytest.mark.sample(2)
@pytest.mark.compiled
@pytest.mark.parametrize(
    "call",
    [
        call_of("mhk,khn->hmn", "m=128 h=2 k=192 n=256", "bfloat16"),
        call_of("bqhd,bkhd->bhqk", "b=16 q=4096 k=4096 h=16 d=128", "bfloat16"),  # over 2^31 elements
        call_of("bhqk,bqhd->bkhd", "b=4 q=2048 k=2048 h=16 d=128", "float16"),
        call_of("aibk,jbkc->ajic", "a=72 i=72 b=72 k=72 c=72 j=72"),
        call_of("km,kn->mn", "m=4096 k=4096 n=4096"),
        call_of("mk,nk->mn", "m=4096 k=4096 n=4096"),
        call_of("mk,kn->mn", "m=8 k=8 n=8"),
    ],
)
def test_a_contraction_is_one_kernel_of_tensor_copies_and_wgmma(call):
    program, kernel = only_kernel(*call)
    assert len(program.launches) == 1 and program.temporary_bytes == 0
    assert "wgmma.mma_async" in kernel.ptx
    # Only tensor copies stop at an array's edge.
    assert len(kernel.bulk_copies) >= 2 and all(".tensor." in copy for copy in kernel.bulk_copies)


@pytest.mark.compiled
def test_the_epilogue_fits_beside_the_largest_tiles():
    square = abstract((8192, 8192), "bfloat16")
    einsum = functools.partial(jaxops.einsum, "mk,nk->mn", alpha=2, preferred_element_type="float32")
    program, _ = only_kernel(lambda a, b, c: einsum(a, b, addend=c), square, square, abstract((8192,)))
    assert program.temporary_bytes < 4 << 20


@pytest.mark.compiled
def test_rows_move_by_bulk_copies():
    x, indices, updates = abstract((5_000_000, 512)), *ROWS[1:]  # over 2^31 elements
    _, kernel = only_kernel(jaxops.gather, x, indices)
    assert any(".tensor." in copy for copy in kernel.bulk_copies) and not kernel.store_widths
    for reduction in ("update", "add"):
        write = functools.partial(jaxops.scatter, reduction=reduction, unique_indices=reduction == "update")
        program, kernel = only_kernel(write, x, indices, updates, donate_argnums=0)
        assert program.temporary_bytes < 1 << 16 and not kernel.store_widths
        assert any(copy.startswith("cp.reduce") and ".add." in copy for copy in kernel.bulk_copies) == (
            reduction == "add"
        )
