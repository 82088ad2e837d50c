"""Options, explain, and what happens where kernels cannot run."""

import functools
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxops
from benchmarks.cross_compile import cross_compile, gpu_mesh
from jaxops._backends.triton import toolchain
from jaxops._core import dispatch
from jaxops._core.options import Options, current_options
from tests.backends import abstract, has_gpu

mode_product = functools.partial(jaxops.einsum, "abcd,cm->abmd")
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
    ("device", "backend"),
    [("H100", "triton"), ("a100", "triton"), ("Tesla T4", "xla"), ("cpu", "xla"), ("tpu", "xla")],
)
def test_explain_for_a_named_device(device, backend):
    record = jaxops.explain(mode_product, *LARGE, device=device)
    (operation,) = record.operations
    assert (operation.backend, operation.tiles is None) == (backend, backend == "xla")
    assert all(text in str(record) for text in (operation.plan, operation.reason, 'einsum("abcd,cm->abmd")'))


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
    dispatch._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="a version mismatch.*pip install") as caught:
        for _ in range(2):
            assert not cross_compile(lambda *x: mode_product(*x), *LARGE).kernels
    assert len(caught) == 1
    with jaxops.options(backend="triton"), pytest.raises(ValueError, match="pip install"):
        cross_compile(lambda *x: mode_product(*x), *LARGE)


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
