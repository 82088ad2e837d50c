"""Choose the backend of one operation. Lowering and `explain` both ask here."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax

from jaxops._core.backend import FALLBACK, Backend, Family, backends_for
from jaxops._core.devices import GPUS, Device, Gpu, Target, default_device
from jaxops._core.operation import Operation, Problem
from jaxops._core.options import Options
from jaxops._core.tuning_cache import Tuned, key_of, tuning_cache

# Each says why a backend's family of kernels fails on a `jax.Device`, interpreted or not, or gives None.
# They call the public functions, so they are added from above.
trials: list[Callable[[str, Family, Any, bool], str | None]] = []


@dataclasses.dataclass(frozen=True)
class Choice:
    backend: str
    reason: str
    tiles: Any = None
    device: Device | None = None  # set wherever kernels were in the running


def device_for(backends: Collection[Backend], target: Target, interpret: bool = False) -> Device | str:
    """The device for which some of `backends` would make kernels, or why there is none."""
    device = target.device
    if interpret and target.gpu is None and any(backend.runs_on is Gpu for backend in backends):
        device = GPUS["H100"]
    refusals = [backend.device_refusal(device) for backend in backends if isinstance(device, backend.runs_on)]
    if device is None or not refusals:
        wanted = " or ".join(dict.fromkeys(backend.runs_on.noun for backend in backends))
        return f"kernels need {wanted}, and the target is {target.kind}"
    return device if None in refusals else str(refusals[0])


def tilings_by_backend(operation: Operation, problem: Problem, device: Device) -> dict[str, Iterable | str]:
    """For each backend that runs on this device, its tilings or its reason for none."""
    return {
        name: backend.kernels[operation.work].tilings(problem, device)
        for name, backend in backends_for(operation).items()
        if isinstance(device, backend.runs_on) and not backend.device_refusal(device)
    }


def _toolchain_fault(backend: Backend, device: Device, options: Options, target: Target) -> str | None:
    return None if target.hypothetical else backend.toolchain_fault(device, options.interpret)


def _trial_fault(name: str, family: Family | None, options: Options, target: Target) -> str | None:
    runs_on = default_device() if options.interpret and not target.hypothetical else target.attached
    faults = (trial(name, family, runs_on, options.interpret) for trial in trials if family and runs_on)
    return next(filter(None, faults), None)


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


@functools.cache
def warn_of_fallback(message: str) -> None:
    """Once for each message."""
    warnings.warn(f"jaxops is using XLA in place of its kernels: {message}", RuntimeWarning, stacklevel=2)


def _tiles(tilings: Iterable, printed: str | None) -> Any:
    """The tiles that print as `printed`, or else the most promising. Stored text never becomes tiles."""
    tilings = list(tilings)
    return next((tiles for tiles in tilings if printed and str(tiles) == printed), tilings[0])


def _tuned(operation: Operation, problem: Problem, device: Device) -> Tuned | None:
    return tuning_cache().entries.get(key_of(operation.name, problem, device))


def _choose_automatically(
    operation: Operation, problem: Problem, options: Options, target: Target, device: Device
) -> Choice:
    reasons, tuned, backends = [], _tuned(operation, problem, device), backends_for(operation)
    if tuned and tuned.winner == FALLBACK:
        return Choice(FALLBACK, f"autotune chose it ({tuned})", device=device)
    for name, tilings in tilings_by_backend(operation, problem, device).items():
        kernel = backends[name].kernels[operation.work]
        if isinstance(tilings, str):
            wins, reason = False, tilings
        elif tuned:
            wins, reason = tuned.winner == name, f"autotune chose {tuned.winner} ({tuned})"
        else:
            wins, reason = kernel.verdict(problem, device)
        if wins:
            tiles = _tiles(tilings, tuned.tiles.get(name) if tuned else None)
            fault = _toolchain_fault(backends[name], device, options, target)
            if not (fault := fault or _trial_fault(name, kernel.family(problem, tiles), options, target)):
                return Choice(name, reason, tiles, device)
            warn_of_fallback(reason := fault)
        reasons.append(f"not {name}: {reason}")
    return Choice(FALLBACK, "; ".join(reasons), device=device)


def _choose_as_named(
    operation: Operation, problem: Problem, options: Options, target: Target, obstacle: str | None
) -> Choice | str:
    name = options.backend
    if not (backend := backends_for(operation).get(name)):
        reason = "has no kernel for this operation"
        return Choice(FALLBACK, f"{name} {reason}") if operation.is_optional else f"it {reason}"
    if isinstance(device := obstacle or device_for([backend], target, options.interpret), str):
        can_interpret = backend.runs_on is Gpu and not (target.gpu or options.interpret or obstacle)
        return device + "; interpret=True runs kernels on the CPU" * can_interpret
    fault = _toolchain_fault(backend, device, options, target)
    if isinstance(tilings := fault or backend.kernels[operation.work].tilings(problem, device), str):
        return tilings
    tuned = _tuned(operation, problem, device)
    tiles = _tiles(tilings, options.tiles or (tuned.tiles.get(name) if tuned else None))
    return Choice(name, f'options(backend="{name}") asks for it', tiles, device)


def choose(
    operation: Operation, problem: Problem, options: Options, target: Target, obstacle: str | None = None
) -> Choice:
    """The backend for `problem`. `obstacle` is a reason, known to the caller, why no kernel can run."""
    if options.backend == FALLBACK:
        return Choice(FALLBACK, f'options(backend="{FALLBACK}") asks for it')
    if any(isinstance(size, int) and size == 0 for size in problem.sizes.values()):
        return Choice(FALLBACK, "an array is empty")
    if any(jax.export.is_symbolic_dim(size) for size in problem.sizes.values()):
        obstacle = obstacle or "kernels need fixed shapes, and these are symbolic"
    if options.backend == "auto":
        backends = backends_for(operation).values()
        if target.gpu and not any(backend.runs_on is Gpu for backend in backends):
            return Choice(FALLBACK, "it has no GPU kernel")
        device = obstacle or device_for(backends, target, options.interpret)
        if isinstance(device, str):
            return Choice(FALLBACK, device)
        return _choose_automatically(operation, problem, options, target, device)
    if isinstance(choice := _choose_as_named(operation, problem, options, target, obstacle), str):
        raise ValueError(
            f'backend="{options.backend}" cannot run {operation.name} {problem}: {choice}. '
            'backend="auto" always works.'
        )
    return choice
