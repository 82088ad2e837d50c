"""Choose the backend of one operation. Lowering and `explain` both ask here."""

import dataclasses
import functools
import warnings
from typing import Any

import jax

from jaxops._backends.triton.toolchain import compiler_fault, interpreter_fault
from jaxops._core.devices import GPUS, Gpu, Target
from jaxops._core.operation import Kernel, Operation, Problem
from jaxops._core.options import Options
from jaxops._core.tuning_cache import Tuned, key_of, tuning_cache


@dataclasses.dataclass(frozen=True)
class Choice:
    backend: str
    reason: str
    tiles: Any = None
    gpu: Gpu | None = None  # set wherever kernels were in the running


def device_obstacle(target: Target) -> str | None:
    if target.gpu is None:
        return f"kernels need an NVIDIA GPU, and the target is {target.kind}"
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


def _tiles(kernel: Kernel, problem: Problem, gpu: Gpu, printed: str | None) -> Any:
    """The tiles that print as `printed`, or else the most promising. Stored text never becomes tiles."""
    tilings = kernel.tilings(problem, gpu)
    return next((tiles for tiles in tilings if printed and str(tiles) == printed), tilings[0])


def _tuned(operation: Operation, problem: Problem, gpu: Gpu) -> Tuned | None:
    return tuning_cache().entries.get(key_of(operation.name, problem, gpu))


def _choose_automatically(operation: Operation, problem: Problem, options: Options, target: Target) -> Choice:
    assert target.gpu is not None
    reasons, tuned = [], _tuned(operation, problem, target.gpu)
    if tuned and tuned.winner == "xla":
        return Choice("xla", f"autotune chose it ({tuned})", gpu=target.gpu)
    for backend, kernel in operation.kernels.items():
        if refusal := kernel.declines(problem, target.gpu):
            wins, reason = False, refusal
        elif tuned:
            wins, reason = tuned.winner == backend, f"autotune chose {tuned.winner} ({tuned})"
        else:
            wins, reason = kernel.verdict(problem, target.gpu)
        if wins and (fault := _toolchain_fault(backend, options, target)):
            _warn_once(fault)
            reason = fault
        elif wins:
            tiles = _tiles(kernel, problem, target.gpu, tuned.tiles.get(backend) if tuned else None)
            return Choice(backend, reason, tiles, target.gpu)
        reasons.append(f"not {backend}: {reason}")
    return Choice("xla", "; ".join(reasons), gpu=target.gpu)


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
    if any(jax.export.is_symbolic_dim(size) for size in problem.sizes.values()):
        obstacle = obstacle or "kernels need fixed shapes, and these are symbolic"
    obstacle = obstacle or device_obstacle(target)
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
            tuned = _tuned(operation, problem, target.gpu)
            tiles = _tiles(
                kernel, problem, target.gpu, options.tiles or (tuned.tiles.get(backend) if tuned else None)
            )
            return Choice(backend, f'options(backend="{backend}") asks for it', tiles, target.gpu)
    advice = 'backend="auto" always works' + ", and interpret=True runs kernels on the CPU" * (not target.gpu)
    raise ValueError(f'backend="{backend}" cannot run {operation.name} {problem}: {obstacle}. {advice}.')
