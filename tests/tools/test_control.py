"""Options, explain, and what happens where kernels cannot run."""

import functools
import subprocess
import sys
import types

import jax
import numpy as np
import pytest

import jaxops
from benchmarks.cross_compile import cross_compile, gpu_mesh
from jaxops._backends.triton import toolchain
from jaxops._core import devices, dispatch
from jaxops._core.options import Options, current_options
from tests.support.backends import abstract, has_gpu

mode_product = functools.partial(jaxops.einsum, "abcd,cm->dmba")
LARGE = (abstract((64, 64, 32, 64)), abstract((32, 16)))
ONES = np.ones((2, 2), "float32")


def test_options_nest_and_unwind():
    with jaxops.options(backend="triton", deterministic=True):
        with pytest.raises(KeyError), jaxops.options(interpret=True):
            assert current_options() == Options("triton", True, True)
            raise KeyError
        assert current_options() == Options("triton", False, True)
    assert current_options() == Options()


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="backend must be one of 'auto'"), jaxops.options(backend="cuda"):
        pass


def test_options_are_part_of_the_cache_key(triton):
    square = jax.jit(lambda x: jaxops.matmul(x, x))
    before = square.lower(ONES).as_text()
    with triton.options():
        assert "dot_general" not in square.lower(ONES).as_text()
    assert "dot_general" in before and square.lower(ONES).as_text() == before


def test_options_set_inside_jit_reach_the_gradient(triton):
    def total(x):
        with triton.options():
            return jaxops.matmul(x, x).sum()

    assert [op.backend for op in jaxops.explain(jax.grad(total), ONES).operations] == ["triton"] * 2


def test_a_named_backend_never_falls_back(triton):
    with triton.options(), pytest.raises(ValueError, match=r'backend="triton" cannot run .* not complex64'):
        jaxops.matmul(ONES * 1j, ONES)


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")
def test_a_named_backend_needs_a_gpu_or_the_interpreter():
    with jaxops.options(backend="triton"), pytest.raises(ValueError, match=r"NVIDIA GPU.*interpret=True"):
        jaxops.matmul(ONES, ONES)


@pytest.mark.parametrize(
    ("device", "expected"),
    [("H100", "triton"), ("a100", "triton"), ("Tesla T4", "xla"), ("cpu", "llvm"), ("tpu", "xla")],
)
def test_explain_for_a_named_device(device, expected):
    record = jaxops.explain(mode_product, *LARGE, device=device)
    (operation,) = record.operations
    assert (operation.backend, operation.tiles is None) == (expected, expected == "xla")
    assert all(text in str(record) for text in (operation.plan, operation.reason, 'einsum("abcd,cm->dmba")'))


def test_explain_takes_static_arguments_and_refuses_unknown_devices():
    assert len(jaxops.explain(jaxops.einsum, "ij,jk,kl", ONES, ONES, ONES).operations) == 2
    with pytest.raises(ValueError, match="one of cpu, tpu, T4"):
        jaxops.explain(mode_product, *LARGE, device="abacus")


@pytest.mark.compiled
def test_the_abstract_mesh_sets_the_target():
    with jax.sharding.use_abstract_mesh(gpu_mesh("A100").abstract_mesh):
        record = jaxops.explain(mode_product, *LARGE)
    assert "A100" in record.device and record.operations[0].backend == "triton"


@pytest.mark.compiled
def test_a_broken_toolchain_warns_once_and_uses_xla(monkeypatch):
    def mismatched(*args, **kwargs):
        raise TypeError("a version mismatch")

    monkeypatch.setattr("jax_triton.triton_call", mismatched)
    monkeypatch.setattr(toolchain, "compiler_fault", toolchain.compiler_fault.__wrapped__)
    dispatch.warn_of_fallback.cache_clear()
    with pytest.warns(RuntimeWarning, match="a version mismatch.*pip install") as caught:
        for _ in range(2):
            assert not cross_compile(lambda *x: mode_product(*x), *LARGE).kernels
    assert len(caught) == 1
    with jaxops.options(backend="triton"), pytest.raises(ValueError, match="pip install"):
        cross_compile(lambda *x: mode_product(*x), *LARGE)


def fails_to_lower(monkeypatch):
    def crash(*args, **kwargs):
        raise RuntimeError("Illegal shared layout")

    assert toolchain.compiler_fault(devices.GPUS["H100"]) is None  # kept, so only the kernel fails
    monkeypatch.setattr("jax_triton.triton_call", crash)
    return "Illegal shared layout"


def does_not_fit(monkeypatch):
    monkeypatch.setattr("jaxops._backends.triton.dense.tiles.ContractionTiles.stages", 16)
    monkeypatch.setattr("jaxops._backends.triton.dense.tiles.ContractionTiles.shared_memory", 1 << 14)
    return "bytes of shared memory"


@pytest.mark.compiled
@pytest.mark.parametrize(("spoil", "length"), [(fails_to_lower, 33), (does_not_fit, 35)])
@pytest.mark.sample(1)
def test_a_kernel_that_does_not_compile_warns_once_and_leaves_it_to_xla(monkeypatch, spoil, length):
    message, arrays = spoil(monkeypatch), (abstract((length, 64, 128, 64)), abstract((128, 16)))
    with pytest.warns(RuntimeWarning, match=f"did not compile.*{message}") as caught:
        for _ in range(2):
            compiled = cross_compile(lambda *x: mode_product(*x), *arrays)
            assert not compiled.kernels and compiled.launches
    assert len(caught) == 1
    with jaxops.options(backend="triton"), pytest.raises(Exception, match=message):
        cross_compile(lambda *x: mode_product(*x), *arrays)


@pytest.mark.parametrize(
    ("kind", "capability", "relative"),
    [
        ("NVIDIA GB300", "10.3", "B300"),
        ("NVIDIA RTX PRO 6000 Blackwell", "12.0", "RTX5090"),
        ("NVIDIA GB10", "12.1", "RTX5090"),
        ("NVIDIA GeForce RTX 4090", "8.9", "L4"),
    ],
)
def test_an_unlisted_gpu_borrows_the_rates_of_its_own_generation(kind, capability, relative):
    listed = devices.GPUS[relative]
    limits = {"core_count": 2 * listed.cores, "shared_memory_per_block_optin": listed.shared_memory}
    gpu = devices._attached(types.SimpleNamespace(device_kind=kind, compute_capability=capability, **limits))
    assert (gpu.half_flops, gpu.double_flops) == (2 * listed.half_flops, 2 * listed.double_flops)


@pytest.mark.compiled
def test_the_t4_takes_kernels_for_deterministic_sums_alone():
    def call(dtype, **settings):
        total = functools.partial(jaxops.segment_sum, num_segments=16, **settings)
        return total, abstract((512, 1 << 14), dtype), abstract((512,), "int32")

    repeatable = cross_compile(*call("float32", deterministic=True), gpu="T4")
    assert repeatable.kernels and repeatable.temporary_bytes < 4 << 20
    assert all(".target sm_75" in each.ptx and not each.spilled_bytes for each in repeatable.kernels)
    for other in (call("float32", indices_are_sorted=True), call("bfloat16", deterministic=True)):
        assert jaxops.explain(*other, device="T4").operations[0].backend == "xla"


def test_import_is_light_and_works_without_triton():
    program = """
import sys
sys.modules["triton"] = sys.modules["jax_triton"] = None
import jaxops
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
assert not [name for name in sys.modules if "pallas" in name and name.startswith("jax.")]
print(jaxops.einsum(",", 2, 3))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "6\n"


@pytest.mark.parametrize("device", ["cpu", "T4", "A100", "H100"])
def test_every_backend_can_be_asked_about_single_elements(device):
    def program(x, ids):
        hot = jaxops.one_hot(ids, 1)
        products = jaxops.einsum(",->", x.sum(), x.sum()) + jaxops.einsum("ij,jk->ik", x, x)
        return jaxops.scatter(
            products, ids, jaxops.einsum("es,ed,sf->df", hot, hot, jaxops.gather(x, ids))
        ).sum()

    explanation = jaxops.explain(jax.grad(program), abstract((1, 1)), abstract((1,), "int32"), device=device)
    assert {operation.backend for operation in explanation.operations} == {"xla"}
