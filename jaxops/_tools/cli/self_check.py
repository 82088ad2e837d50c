"""A short check of each operation under jit, vmap and grad, against NumPy."""

import dataclasses
import platform
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxops
from jaxops._backends.llvm import toolchain as llvm
from jaxops._backends.triton.toolchain import compiler_fault, interpreter_fault
from jaxops._compat.versions import installed_version
from jaxops._tools.cli.speed_check import speed_check
from jaxops._tools.explain import target_of
from jaxops._tools.measure import relative_error

PACKAGES = ("jax", "jaxlib", "jax-triton", "triton", "llvmlite", "numpy")
TOLERANCE = 1e-5


@dataclasses.dataclass(frozen=True)
class _Check:
    """A function that is linear in its argument, so that NumPy can check its gradient too."""

    name: str
    shape: tuple[int, ...]
    ours: Callable[[Any], Any]
    reference: Callable[[np.ndarray], np.ndarray]


def _checks(random: np.random.Generator) -> Iterator[_Check]:
    w = random.standard_normal((12, 10), np.float32)
    equation = "acd,cm->amd"
    yield _Check(
        "einsum", (3, 12, 16), lambda x: jaxops.einsum(equation, x, w), lambda x: np.einsum(equation, x, w)
    )
    yield _Check("matmul", (9, 12), lambda x: jaxops.matmul(x, w), lambda x: x @ w)
    ids = np.array([0, 0, 2, 3, 3, 3])
    rows = np.eye(4)[ids]
    yield _Check("gather", (4, 5), lambda x: jaxops.gather(x, ids), lambda x: rows @ x)
    zeros = np.zeros((4, 5), np.float32)
    yield _Check("scatter", (6, 5), lambda x: jaxops.scatter(zeros, ids, x, 0, "add"), lambda x: rows.T @ x)
    means = rows.T / np.maximum(rows.sum(0), 1)[:, None]
    yield _Check("segment_mean", (6, 5), lambda x: jaxops.segment_mean(x, ids, 4, True), lambda x: means @ x)
    hot = jaxops.one_hot(ids, 4)
    yield _Check(
        "one_hot", (4, 5), lambda x: jaxops.einsum("ed,es,sf->df", hot, hot, x), lambda x: rows.T @ rows @ x
    )


def _errors(check: _Check, random: np.random.Generator) -> dict[str, float]:
    batch = random.standard_normal((2, *check.shape), np.float32)
    expected = np.stack([check.reference(x.astype(np.float64)) for x in batch])
    # Along x itself, the derivative of |f(x)|^2 / 2 is |f(x)|^2.
    gradient = jax.jit(jax.grad(lambda x: (check.ours(x) ** 2).sum() / 2))(batch[0])
    return {
        "jit": relative_error(jax.jit(check.ours)(batch[0]), expected[0]),
        "vmap": relative_error(jax.jit(jax.vmap(check.ours))(batch), expected),
        "grad": relative_error(np.vdot(gradient, batch[0]), np.sum(expected[0] ** 2)),
    }


def _backends() -> tuple[dict[str, dict[str, Any]], str | None]:
    """The options to check under, by heading, and what keeps this machine from kernels that it should have.

    Says what "auto" does here.
    """
    target = target_of(None)
    print(f"device:  {target.kind}")
    backends: dict[str, dict[str, Any]] = {"xla": {"backend": "xla"}}
    fault, choice = None, "xla (kernels need a CPU, or an NVIDIA GPU from Ampere on)"
    if target.gpu and target.gpu.compute_capability >= 80:
        if not (fault := compiler_fault(target.gpu)):
            choice, backends["triton"] = "triton where it is expected to win, else xla", {"backend": "triton"}
    elif target.platform == "cpu":
        if not (fault := llvm.toolchain_fault()):
            where = "where it is expected to win" if llvm.is_tested_platform() else "where it is named"
            choice = f"llvm, with {llvm.processor().vectors.name} vectors, {where}, else xla"
            backends["llvm"] = {"backend": "llvm"}
        if not interpreter_fault():
            backends["triton, interpreted"] = {"backend": "triton", "interpret": True}
    print(f"backend: xla ({fault})" if fault else f"backend: {choice}")
    return backends, fault if target.gpu or llvm.is_tested_platform() else None


def self_check() -> bool:
    versions = ", ".join(f"{package} {installed_version(package)}" for package in PACKAGES)
    print(f"jaxops {jaxops.__version__} on Python {platform.python_version()}, {versions}")
    passed = True
    backends, fault = _backends()
    for heading, settings in backends.items():
        print(f"\n{heading}")
        random = np.random.default_rng(0)
        with jaxops.options(**settings), jax.default_matmul_precision("highest"):
            for check in _checks(random):
                errors = _errors(check, random)
                passed &= all(error < TOLERANCE for error in errors.values())
                marks = (
                    f"{how} {'ok' if e < TOLERANCE else f'WRONG by {e:.0e}'}" for how, e in errors.items()
                )
                print(f"  {check.name:16}{'   '.join(marks)}", flush=True)
    if "llvm" in backends:
        with jaxops.options(backend="llvm"):
            passed &= speed_check(TOLERANCE)
    if fault:
        print(f"\nFAILED: this machine should have kernels, and has none: {fault}")
        return False
    print("\nAll checks passed." if passed else "\nSome checks FAILED.")
    return passed
