"""Each notebook runs on the CPU, and its install cell hands pip the right source."""

import json
import os
import pathlib
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
WHEEL = "jaxops-0.1.0-py3-none-any.whl"


def code_cells(path):
    return [cell for cell in json.loads(path.read_text("utf-8"))["cells"] if cell["cell_type"] == "code"]


def install_cell(path):
    return "".join(code_cells(path)[0]["source"])


@pytest.mark.sample(1)
@pytest.mark.notebook
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_quietly_names_its_backend_and_plots(path, tmp_path):
    nbclient, nbformat, *_ = map(
        pytest.importorskip, ["nbclient", "nbformat", "ipykernel", "optax", "matplotlib.font_manager"]
    )  # the last builds the font cache, which the kernel would announce on stderr
    notebook = nbformat.read(path, as_version=4)
    client = nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}})
    env = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT), "IPYTHONDIR": str(tmp_path)}
    env.pop("MPLBACKEND", None)
    client.execute(env=env)

    install, *others = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    outputs = [output for cell in others for output in cell]
    assert install == []
    complaints = "".join(output.text for output in outputs if output.get("name") == "stderr")
    assert re.sub(r"tuning: +\d+%[^\r]*", "", complaints).strip() == ""  # autotune's progress bar is none
    printed = "".join(output.get("text", "") for output in outputs)
    assert re.search(r"Backend on cpu: (xla|llvm) \(.+\)", printed)
    assert any("image/png" in output.get("data", {}) for output in outputs)


def test_they_are_stored_without_outputs_and_share_one_install_cell():
    assert not any(cell["outputs"] or cell["execution_count"] for p in NOTEBOOKS for cell in code_cells(p))
    assert len(set(map(install_cell, NOTEBOOKS))) == 1


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_keeps_to_the_public_api(path):
    code = "".join(line for cell in code_cells(path) for line in cell["source"])
    assert not re.search(r"jaxops\._|benchmarks", code)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Runs the cell in the empty folder `content` as if jaxops were missing, and returns pip's packages."""
    (tmp_path / "content").mkdir()
    monkeypatch.chdir(tmp_path / "content")

    def run_cell(source="", gpu=False, pip_status=0):
        commands = []

        def run(command, capture_output, text=False):
            commands.append(command)
            return subprocess.CompletedProcess(command, pip_status if "pip" in command else 1, "", "no room")

        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "run", run)
            patch.setattr(shutil, "which", lambda name: gpu)
            exec(install_cell(NOTEBOOKS[0]).replace('SOURCE = ""', f"SOURCE = {source!r}"), {})
        assert commands[-1][:4] == [sys.executable, "-m", "pip", "install"]
        return commands[-1][4:]

    return run_cell


def make(name):
    """An empty wheel or checkout."""
    path = pathlib.Path(name).resolve()
    for file in [path] if path.suffix == ".whl" else [path / "pyproject.toml", path / "jaxops/__init__.py"]:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    return str(path)


@pytest.mark.parametrize("name", [".", "..", "jaxops", WHEEL, f"dist/{WHEEL}"])
def test_install_finds_a_checkout_or_wheel(install, name):
    make("another-1.0-py3-none-any.whl")
    path = make(name)
    assert install() == [path, "matplotlib", "optax"]


@pytest.mark.parametrize("name", ["jaxops", "far/a b; c", f"far/{WHEEL}"])
def test_install_makes_a_given_path_one_absolute_argument(install, name):
    path = make(name)
    assert install(name)[0] == path


@pytest.mark.parametrize("prefix", ["", "git+"])
def test_install_takes_a_git_url_and_adds_cuda_on_a_gpu(install, prefix):
    source, *_, plugin = install(f"{prefix}file:///repository@main", gpu=True)
    assert source == "git+file:///repository@main"
    assert plugin.startswith("jax[cuda")


@pytest.mark.parametrize("source", ["", "jaxops", "--upgrade", WHEEL])
def test_install_never_falls_back_on_pypi(install, source):
    with pytest.raises(FileNotFoundError, match=r"Found no jaxops .* set SOURCE"):
        install(source)


def test_install_shows_why_pip_failed(install):
    with pytest.raises(RuntimeError, match="no room"):
        install(make(WHEEL), pip_status=1)
