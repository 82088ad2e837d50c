import os
import shutil

# Without a GPU the CUDA plugin serves only to cross-compile.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import pytest

from benchmarks import cross_compile
from tests.backends import Backend

jax.config.update("jax_num_cpu_devices", 8)


def pytest_collection_modifyitems(items):
    for item in items:
        if {"backend", "triton", "pallas"} & set(item.fixturenames):
            item.add_marker(pytest.mark.values)
        if item.get_closest_marker("compiled") and not cross_compile.is_available():
            item.add_marker(pytest.mark.skip(reason="needs jax-triton and JAX's CUDA plugin"))


@pytest.fixture(params=["xla", "triton", "pallas"])
def backend(request):
    return Backend.or_skip(request.param)


@pytest.fixture
def triton():
    return Backend.or_skip("triton")


@pytest.fixture
def pallas():
    return Backend.or_skip("pallas")


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """No test reads or writes the user's own tuning results."""
    folder = tmp_path_factory.getbasetemp() / "untuned"
    monkeypatch.setenv("JAXOPS_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    # Not the context manager: that holds in one thread, and interpreted kernels run in another.
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)
