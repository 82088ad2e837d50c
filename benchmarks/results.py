"""The results files: one for each device, updated a row at a time."""

import contextlib
import functools
import importlib.metadata
import json
import os
import pathlib
import platform
import re
import subprocess
from collections.abc import Iterator
from typing import Any

import jax

from benchmarks import ROOT
from benchmarks.backends import NAMED_BACKENDS
from benchmarks.case import Case
from benchmarks.cpu_ceilings import cores
from jaxops._backends.llvm.toolchain import processor

RESULTS = ROOT / "benchmarks" / "results"
_PACKAGES = (
    "jax",
    "jaxlib",
    "jax-triton",
    "triton",
    "numpy",
    "llvmlite",
    "scipy",
    "pytblis",
    "torch",
    "cupy",
    "cupy-cuda12x",
    "cupy-cuda13x",
)

Row = dict[str, Any]


def new_row(case: Case) -> Row:
    names = {"suite": case.suite, "case": case.name, "description": case.description}
    names |= {} if case.seed is None else {"seed": case.seed}
    return names | {"backend": None, "accepted": [], "declined": {}, "failed": {}}


@contextlib.contextmanager
def recording_failure(row: Row, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever one implementation does, the others still get their turn
        row["failed"].setdefault(name, f"{type(error).__name__}: {' '.join(str(error).split())[:500]}")


def has_fault(row: Row) -> bool:
    """Whether jaxops failed or could not be checked. A baseline's failure is no fault of ours."""
    return any(name in row["failed"] for name in ("jaxops", "case", *NAMED_BACKENDS))


def significant(value: float) -> float:
    return float(f"{value:.4g}")


def _git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, capture_output=True, text=True).stdout


@functools.cache
def commit() -> str:
    try:
        is_dirty = bool(_git("status", "--porcelain", "--", "jaxops"))
        return _git("rev-parse", "--short=12", "HEAD").strip() + "-dirty" * is_dirty
    except (OSError, subprocess.CalledProcessError):
        return os.environ.get("JAXOPS_COMMIT", "unknown")


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def cpu_name() -> str:
    """LLVM's name for the kind of core, with AMD's spelled as AMD does."""
    return processor().model.replace("znver", "zen").replace("unknown", "cpu")


def read_results(path: pathlib.Path) -> dict[str, Any]:
    try:
        results = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is not a results file ({error}); move it away") from None
    if not isinstance(results, dict) or not {"device", "mode", "rows"} <= results.keys():
        raise ValueError(f"{path} is not a results file; move it away")
    refusals = results.pop("refusals", [])
    for row in results["rows"]:
        row.setdefault("commit", results.get("commit"))
        row["declined"] = {name: refusals[why] if refusals else why for name, why in row["declined"].items()}
    return results


def _compact(results: dict[str, Any]) -> dict[str, Any]:
    """Each refusal is written once, and a row names its commit only if that is not the file's."""
    refusals = list(dict.fromkeys(why for row in results["rows"] for why in row["declined"].values()))
    rows = [
        {name: value for name, value in row.items() if (name, value) != ("commit", results["commit"])}
        | {"declined": {name: refusals.index(why) for name, why in row["declined"].items()}}
        for row in results["rows"]
    ]
    return {name: value for name, value in results.items() if name != "rows"} | {
        "refusals": refusals,
        "rows": rows,
    }


def write_atomically(path: pathlib.Path, content: dict[str, Any]) -> None:
    """As JSON, with a line for each field, and for each item of a list."""

    def lines(value: Any) -> str:
        is_long = isinstance(value, list) and value
        return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]" if is_long else json.dumps(value)

    fields = ",\n".join(f" {json.dumps(name)}: {lines(value)}" for name, value in content.items())
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(f"{{\n{fields}\n}}\n", encoding="utf-8")
    partial.replace(path)


class ResultsFile:
    """`out` is a folder, or a .json file. `compiled_for` names the GPU of a compile-only run."""

    def __init__(self, out: pathlib.Path, compiled_for: str | None = None) -> None:
        device = compiled_for or jax.devices()[0].device_kind
        self.header = {"device": device, "mode": "compiled" if compiled_for else "measured"}
        if device == "cpu":
            device = cpu_name()
            self.header["processor"] = f"{cores()} cores of {device}"
        stem = re.sub(r"[^a-z0-9]+", "-", device.lower()) + "-compiled" * bool(compiled_for)
        self.path = out if out.suffix == ".json" else out / f"{stem}.json"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._stored()  # Refuse a wrong file before any work is done.

    def _stored(self) -> dict[str, Any]:
        if not self.path.exists():
            return {"rows": []}
        stored = read_results(self.path)
        if any(stored.get(field) != value for field, value in self.header.items()):
            device = stored.get("processor", stored["device"])
            raise ValueError(f"{self.path} holds figures {stored['mode']} for {device}; change --out")
        return stored

    def ceilings(self) -> dict[str, float]:
        """Those stored at this commit, so that the parts of a split run share them."""
        stored = self._stored()
        return stored["ceilings"] if stored.get("commit") == commit() else {}

    def finished(self, scale: float) -> set[str]:
        """The cases that ran without a fault at this commit and scale."""
        rows = (row for row in self._stored()["rows"] if (row["commit"], row["scale"]) == (commit(), scale))
        return {f"{row['suite']}/{row['case']}" for row in rows if not has_fault(row)}

    def add(self, row: Row, scale: float, ceilings: dict[str, float]) -> Row:
        """Replaces the row of the same case and scale, so that a rehearsal never costs a full-size figure."""
        stored, row = self._stored(), row | {"scale": scale, "commit": commit()}
        rows = {(old["suite"], old["case"], old["scale"]): old for old in (*stored["rows"], row)}
        rates = self.ceilings() | {name: significant(rate) for name, rate in ceilings.items()}
        run = {"commit": commit(), "versions": _versions(), "ceilings": rates}
        write_atomically(self.path, _compact(self.header | run | {"rows": list(rows.values())}))
        return row
