"""What a backend hands to the core, and where the core finds it."""

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Concatenate, Generic, NamedTuple, TypeVar

import jax

from jaxops._core.devices import Cpu, Gpu
from jaxops._core.operation import Operation, Problem, SpecT

FALLBACK = "xla"  # it serves every problem on every device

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
    STRAIGHT_STORED = "straight-line einsums that do not scatter"
    STRAIGHT_BY_ATOMICS = "straight-line einsums that scatter by atomics"
    STRAIGHT_IN_RUNS = "straight-line einsums that scatter in sorted runs"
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
    kernels: Mapping[str, Kernel[Any, Any, DeviceT]]  # by the kind of work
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


class Fallback(NamedTuple):
    """The lowerings that always work. Each takes the problem and the operands."""

    lowerings: Mapping[str, Callable[..., jax.Array]]  # by the kind of work
    # Takes the problem, any lowering of it, the recipes of some masks, the operands and then their sources.
    with_masks: Callable[..., jax.Array]


# `jaxops._backends` fills these, so that nothing below it names or imports a backend.
BACKENDS: dict[str, Backend[Any]] = {}  # in the order in which "auto" asks them
FALLBACKS: dict[str, Fallback] = {}


def backends_for(operation: Operation) -> dict[str, Backend[Any]]:
    """Those that have a kernel for it."""
    return {name: backend for name, backend in BACKENDS.items() if operation.work in backend.kernels}
