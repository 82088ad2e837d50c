"""The checks that other tests rely on must be able to fail."""

import shutil
import subprocess
import sys
import types

import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import conftest
from tests.support import ROOT, sampling
from tests.support.backends import assert_close


@pytest.mark.parametrize(("dtype", "size"), [(jnp.bfloat16, 0.01), (jnp.float32, 1e-6)])
def test_zeros_are_not_close_to_small_values(dtype, size):
    expected = np.full(3, size)
    assert_close(expected.astype(dtype), expected)
    with pytest.raises(AssertionError):
        assert_close(np.zeros(3, dtype), expected)


def test_a_scale_stands_for_terms_that_cancel():
    assert_close(np.float32([1e-7]), np.zeros(1), scale=1)
    for scale in (None, 1e-3):
        with pytest.raises(AssertionError):
            assert_close(np.float32([1e-7]), np.zeros(1), scale=scale)


@pytest.mark.backends("llvm", "triton")
def test_only_an_empty_step_may_leave_the_backend(backend):
    def one_step_on_xla(a, b):
        with jaxops.options(backend="xla"):
            other = jaxops.matmul(b, a)
        return jaxops.matmul(a, a), other

    square = np.ones((2, 2), "float32")
    backend.run(one_step_on_xla, square, square[:0])
    with pytest.raises(AssertionError, match="ran on xla"):
        backend.run(one_step_on_xla, square, square)


class Case:
    """As much of a pytest item as sampling reads."""

    def __init__(self, number):
        self.nodeid = f"test_many.py::test[{number}]"
        self.callspec = types.SimpleNamespace(params={"number": number})

    def get_closest_marker(self, name):
        return pytest.mark.sample(2).mark


@pytest.mark.parametrize("choice", ["sample", "one"])
def test_seeds_repeat_and_together_take_every_case(choice):
    cases = [Case(number) for number in range(8)]

    def samples():
        return [set(cases) - set(sampling.left_out(cases, choice, str(seed))) for seed in range(100)]

    assert samples() == samples()
    assert set().union(*samples()) == set(cases)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_seed_follows_the_commit(tmp_path, monkeypatch):
    for name in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"):  # which a git hook would set
        monkeypatch.delenv(name, raising=False)

    def seed_after(*command):
        settings = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        subprocess.run(["git", *settings, *command], cwd=tmp_path, check=True, capture_output=True)
        return sampling.default_seed(tmp_path)

    assert sampling.default_seed(tmp_path) == seed_after("init") == "0"
    first, second = (seed_after("commit", "--allow-empty", "-m", name) for name in "ab")
    assert "0" != first != second == sampling.default_seed(tmp_path)
    (exported := tmp_path / "exported").mkdir()
    assert sampling.default_seed(exported) == "0"


def test_a_worker_takes_the_seed_of_its_controller(monkeypatch):
    controller, worker = (types.SimpleNamespace(option=types.SimpleNamespace(cases_seed=None)) for _ in "cw")
    monkeypatch.setattr(sampling, "default_seed", iter(["a commit", "a later one"]).__next__)
    worker.workerinput = {}
    conftest.pytest_configure(controller)
    conftest.pytest_configure_node(types.SimpleNamespace(config=controller, workerinput=worker.workerinput))
    conftest.pytest_configure(worker)
    assert controller.option.cases_seed == worker.option.cases_seed == "a commit"


@pytest.mark.slow
def test_a_quiet_run_follows_its_seed_and_says_how_to_repeat_it(tmp_path):
    (tmp_path / "test_many.py").write_text(
        "import pytest\n@pytest.mark.parametrize('number', range(500))\ndef test(number): pass\n"
    )
    options = ["--cases", "one", "--cases-seed", "abc"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "tests.conftest",
        "-qrp",
        "--rootdir",
        tmp_path,
        tmp_path,
    ]
    output = subprocess.run([*command, *options], cwd=ROOT, check=True, capture_output=True, text=True).stdout
    cases = [Case(number) for number in range(500)]
    (taken,) = set(cases) - set(sampling.left_out(cases, "one", "abc"))
    assert taken.nodeid in output
    assert f"To repeat this sample of cases: {' '.join(options)}" in output
