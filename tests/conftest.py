import gc
import os
import shlex
import shutil

# Without a GPU the CUDA plugin serves only to cross-compile.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Imports and JAX's caches make millions of objects, which every full collection would walk.
gc.set_threshold(50_000, 50, 100)

import jax
import numpy as np
import pytest

from benchmarks import cross_compile
from tests.support import sampling
from tests.support.backends import GENERAL, Backend, has_gpu

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_traceback_in_locations_limit", 0)


def pytest_addoption(parser):
    meanings = "; ".join(f"{name}: {meaning}" for name, meaning in sampling.CHOICES.items())
    parser.addoption("--cases", choices=sampling.CHOICES, help=meanings)
    parser.addoption("--cases-seed", help="any text, which decides the sample; by default the commit")


def pytest_configure(config):
    # A worker takes the controller's seed, because the commit may have changed since.
    inherited = getattr(config, "workerinput", {}).get("cases_seed")
    config.option.cases_seed = inherited or config.option.cases_seed or sampling.default_seed()


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["cases_seed"] = node.config.option.cases_seed


def pytest_terminal_summary(terminalreporter, config):
    """Unlike the header, this shows under -q."""
    if (choice := config.option.cases or sampling.default_choice()) != "all":
        options = f"--cases {choice} --cases-seed {shlex.quote(config.option.cases_seed)}"
        terminalreporter.write_line(f"To repeat this sample of cases: {options}")


def pytest_collection_modifyitems(config, items):
    choice = config.option.cases or sampling.default_choice()
    dropped = set(sampling.left_out(items, choice, config.option.cases_seed))
    if choice != "all" and "slow" not in config.option.markexpr:
        dropped.update(item for item in items if item.get_closest_marker("slow"))
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
    for item in items:
        if {"backend", "triton", "pallas"} & set(item.fixturenames):
            item.add_marker(pytest.mark.values)
        if item.get_closest_marker("compiled") and not cross_compile.is_available():
            item.add_marker(pytest.mark.skip(reason="needs jax-triton and JAX's CUDA plugin"))


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # else Triton reports leaks at exit


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("backends")
        metafunc.parametrize("backend", mark.args if mark else GENERAL, indirect=True)


@pytest.fixture(autouse=True)
def quick_compiles(request, monkeypatch):
    """Compiling takes most of a small test's time. Code that is made for a GPU is optimised as usual."""
    is_for_gpu = request.node.get_closest_marker("compiled") or has_gpu(0)
    jax.config.update("jax_disable_most_optimizations", not is_for_gpu)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(not is_for_gpu))  # for child processes


@pytest.fixture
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
