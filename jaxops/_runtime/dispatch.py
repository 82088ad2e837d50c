"""Choose the backend of one operation. Lowering and `explain` both ask here."""

import dataclasses
import functools
import warnings
from typing import Any

import jax

from jaxops._runtime.device import GPUS, Gpu, Target
from jaxops._runtime.operation import Operation, Problem
from jaxops._runtime.options import Options
from jaxops._runtime.toolchain import compiler_fault, interpreter_fault


@dataclasses.dataclass(frozen=True)
class Choice:
    backend: str
    reason: str
    tiles: Any = None
    gpu: Gpu | None = None


def _obstacle(problem: Problem, target: Target) -> str | None:
    """What keeps every kernel out, whatever the operation."""
    if any(jax.export.is_symbolic_dim(size) for size in problem.sizes.values()):
        return "kernels need fixed shapes, and these are symbolic"
    if target.gpu is None:
        return f"kernels need an NVIDIA GPU or interpret=True, and the target is {target.kind}"
    if target.gpu.compute_capability < 80:
        return (
            f"kernels need compute capability 8.0, and {target.kind} has {target.gpu.compute_capability / 10}"
        )
    return None


def _toolchain_fault(backend: str, options: Options, target: Target) -> str | None:
    if backend != "triton" or target.hypothetical:
        return None
    return interpreter_fault() if options.interpret else compiler_fault(target.gpu)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"jaxops is using XLA in place of its kernels: {message}", RuntimeWarning, stacklevel=2)


def _choose_automatically(operation: Operation, problem: Problem, options: Options, target: Target) -> Choice:
    assert target.gpu is not None
    reasons = []
    for backend, kernel in operation.kernels.items():
        refusal = kernel.declines(problem, target.gpu)
        wins, reason = (False, refusal) if refusal else kernel.verdict(problem, target.gpu)
        if wins and (fault := _toolchain_fault(backend, options, target)):
            _warn_once(fault)
            reason = fault
        elif wins:
            return Choice(backend, reason, kernel.tilings(problem, target.gpu)[0], target.gpu)
        reasons.append(f"not {backend}: {reason}")
    return Choice("xla", "; ".join(reasons))


def choose(
    operation: Operation, problem: Problem, options: Options, target: Target, obstacle: str | None = None
) -> Choice:
    """The backend for `problem`. `obstacle` is a reason, known to the caller, why no kernel can run."""
    backend = options.backend
    if backend == "xla":
        return Choice("xla", 'options(backend="xla") asks for it')
    if any(isinstance(size, int) and size == 0 for size in problem.sizes.values()):
        return Choice("xla", "an array is empty")
    if options.interpret and target.gpu is None:
        target = dataclasses.replace(target, gpu=GPUS["H100"])
    obstacle = obstacle or _obstacle(problem, target)
    if backend == "auto":
        return (
            Choice("xla", obstacle)
            if obstacle
            else _choose_automatically(operation, problem, options, target)
        )

    if backend not in operation.kernels:
        obstacle = "it has no kernel for this operation"
    if not (obstacle := obstacle or _toolchain_fault(backend, options, target)):
        assert target.gpu is not None
        kernel = operation.kernels[backend]
        if not (obstacle := kernel.declines(problem, target.gpu)):
            tiles = kernel.tilings(problem, target.gpu)[0]
            return Choice(backend, f'options(backend="{backend}") asks for it', tiles, target.gpu)
    raise ValueError(
        f'backend="{backend}" cannot run {operation.name} {problem}: {obstacle}. backend="auto" always works.'
    )
