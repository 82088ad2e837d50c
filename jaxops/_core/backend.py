"""What a backend hands to the core, and how it is found by name."""

import contextlib
import dataclasses
import enum
import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Concatenate, Generic, NamedTuple, TypeVar

import jax

from jaxops._core.devices import Cpu, Gpu
from jaxops._core.operation import Operation, Problem, SpecT

# Each is a folder of `jaxops._backends`. The fallback serves every problem on every device.
FALLBACK = "xla"
KERNEL_BACKENDS = ("triton", "pallas", "llvm")  # in the order in which "auto" asks them
# Loaded when jaxops is imported: XLA cannot load a serialised executable before it has their handlers.
EAGER_BACKENDS = ("llvm",)

TilesT = TypeVar("TilesT")
DeviceT = TypeVar("DeviceT", Cpu, Gpu)


class Verdict(NamedTuple):
    """Whether "auto" should prefer a kernel to XLA, and why."""

    wins: bool
    reason: str


class Family(enum.StrEnum):
    """GPU kernels that share their code, so that one small case tries them all."""

    CONTRACTION = "dense contractions"
    GATHER = "gathers"
    STORES = "scatters whose rows do not meet"
    ATOMICS = "scatters by atomics"
    RUNS = "scatters in sorted runs"
    RUNS_OF_PAIRS = "logsumexp, argmin and argmax"
    TERMS_STORED = "einsums that do not scatter"
    TERMS_BY_ATOMICS = "einsums that scatter by atomics"
    TERMS_IN_RUNS = "einsums that scatter in sorted runs"
    GROUPED_ROWS = "rows that share matrices"
    GROUPED_MATRICES = "gradients of shared matrices"


@dataclasses.dataclass(frozen=True)
class Kernel(Generic[SpecT, TilesT, DeviceT]):
    """One backend's implementation of an operation."""

    # The ways to tile a problem, most promising first, or the reason why there is none.
    # The rest are called only where there is one.
    tilings: Callable[[Problem[SpecT], DeviceT], Iterable[TilesT] | str]
    verdict: Callable[[Problem[SpecT], DeviceT], Verdict]
    # After the tiles come the backend's launcher and the operands.
    run: Callable[Concatenate[Problem[SpecT], TilesT, ...], jax.Array]
    # Which trial it must pass on a device before "auto" takes it there, if any.
    family: Callable[[Problem[SpecT], TilesT], Family | None] = lambda problem, tiles: None
    # It follows `Problem.wraps`, so XLA need not store a wrapped copy of the indices.
    wraps_indices: bool = False


def tilings_unless(
    declines: Callable[[Problem[SpecT], DeviceT], str | None],
    search: Callable[[Problem[SpecT], DeviceT], Iterable[TilesT]],
) -> Callable[[Problem[SpecT], DeviceT], Iterable[TilesT] | str]:
    """A kernel's `tilings` that searches only once they are read, so not for a problem left to XLA."""

    def lazily(problem: Problem[SpecT], device: DeviceT) -> Iterator[TilesT]:
        yield from search(problem, device)

    return lambda problem, device: declines(problem, device) or lazily(problem, device)


@dataclasses.dataclass(frozen=True)
class Backend(Generic[DeviceT]):
    """The `BACKEND` of a backend's folder. The flag that its functions take is `interpret`."""

    runs_on: type[DeviceT]
    kernels: Mapping[str, Kernel[Any, Any, DeviceT]]  # by the operation's name
    # Why no kernel runs on this device, or None.
    device_refusal: Callable[[DeviceT], str | None]
    # What the kernels' `run` is given to launch with.
    launcher: Callable[[DeviceT, bool], Any]
    # What is wrong with the installed packages, and the cure. Asked only when a kernel would be chosen.
    toolchain_fault: Callable[[DeviceT, bool], str | None] = lambda device, interpret: None
    # Surrounds the lowering of `run`.
    lowering: Callable[[DeviceT, bool], contextlib.AbstractContextManager[Any]] = lambda device, interpret: (
        contextlib.nullcontext()
    )


def _folder(name: str) -> Any:
    return importlib.import_module(f"jaxops._backends.{name}")


def load_backend(name: str) -> Backend[Any]:
    return _folder(name).BACKEND


def load_eager_backends() -> None:
    for name in EAGER_BACKENDS:
        load_backend(name)


def backends_for(operation: Operation) -> dict[str, Backend[Any]]:
    """Those that have a kernel for it."""
    backends = {name: load_backend(name) for name in KERNEL_BACKENDS}
    return {name: backend for name, backend in backends.items() if operation.name in backend.kernels}


def masked_lowering() -> Callable[..., jax.Array]:
    """It takes the problem, its lowering, the terms of the masks, the operands and then the masks."""
    return _folder(FALLBACK).with_masks


def fallback_lowering(operation: Operation) -> Callable[..., jax.Array]:
    """It takes the problem and the operands."""
    return _folder(FALLBACK).LOWERINGS[operation.name]
