"""What the process of one case does. It passes by exiting with status 0."""

import contextlib
import faulthandler
import fcntl
import json
import os
import pathlib
import sys
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from benchmarks.accuracy import WrongResult, checked_error, expected_result
from benchmarks.backends import on_backend
from benchmarks.case import Setting
from benchmarks.gpu_check.kernel_cases import KERNEL_CASES
from benchmarks.libraries import on_gpu
from benchmarks.measure import ROUNDS, Measurement
from benchmarks.results import ResultsFile, has_fault, write_atomically
from benchmarks.roofline import Ceilings
from benchmarks.selection import available_cases
from jaxops._backends.triton.toolchain import compiler_fault, interpreter_fault
from jaxops._core.devices import device_target

CEILINGS = "ceilings.txt"  # JSON, but not to be taken for a results file


def check_machine(rehearse: bool) -> None:
    """Under "auto" a missing GPU or a broken toolchain would pass every stage on XLA."""
    if rehearse:
        fault = interpreter_fault()
    elif gpu := device_target(jax.devices()[0]).gpu:
        fault = compiler_fault(gpu)
    else:
        fault = "JAX finds no NVIDIA GPU. --rehearse runs the stages on the CPU."
    if fault:
        sys.exit(fault)
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")


def _bits(result: object) -> list[bytes]:
    return [np.asarray(array).tobytes() for array in jax.tree.leaves(result)]


def check_kernel(name: str, elements: int, runs: int = 1) -> None:
    """The kernel's result is right, and the same in every run."""
    kernel = KERNEL_CASES[name]
    case = kernel.build(elements)
    way = on_backend(case, kernel.backend, interpret=not on_gpu(), deterministic=kernel.deterministic)
    run, arguments = jax.jit(way.run), case.arguments()
    prepared = way.prepare(*arguments)
    first = jax.block_until_ready(run(*prepared))
    print(f"{case.description}: error {checked_error(case, first, expected_result(case, arguments)):.2g}")
    for number in range(2, runs + 1):
        if _bits(run(*prepared)) != _bits(first):
            raise WrongResult(f"run {number} differs from run 1")


@contextlib.contextmanager
def _limited(seconds: float) -> Iterator[None]:
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def check_benchmark(
    name: str, files: Sequence[str], data: str | None, scale: float, out: str, seconds: float
) -> None:
    """Imports and compiles kernels beside other processes, then waits for the device to be its own."""
    folder = pathlib.Path(out)
    with _limited(seconds):
        setting = Setting(scale, pathlib.Path(data) if data else None)
        cases = {str(case): case for case in available_cases(list(map(pathlib.Path, files)), setting)}
        measurement = Measurement(cases[name], interpret=not on_gpu())
    # The lock is on the folder. It is never closed, so it holds until this process has left the device.
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    with _limited(seconds):
        known = folder / CEILINGS
        ceilings = Ceilings(json.loads(known.read_text()) if known.exists() else {})
        row = measurement.run(ceilings, ROUNDS if on_gpu() else 1)
        write_atomically(known, ceilings.rates)
        ResultsFile(folder).add(row, scale, ceilings.rates)
    print(row["ms"])
    if has_fault(row):
        sys.exit(json.dumps(row["failed"], indent=1))


if __name__ == "__main__":
    faulthandler.enable()
    checks = {check.__name__: check for check in (check_machine, check_kernel, check_benchmark)}
    checks[sys.argv[1]](**json.loads(sys.argv[2]))
