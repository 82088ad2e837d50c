"""What the process of a batch of cases does. It records each outcome in the journal."""

import concurrent.futures
import contextlib
import faulthandler
import fcntl
import json
import os
import pathlib
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from benchmarks.accuracy import Checker, WrongResult
from benchmarks.backends import on_backend
from benchmarks.case import Case, Implementation, Setting, compiled_untuned
from benchmarks.gpu_check.journal import JOURNAL, Journal
from benchmarks.gpu_check.kernel_cases import KERNEL_CASES
from benchmarks.libraries import on_gpu
from benchmarks.measure import Measurement, lowered
from benchmarks.results import ResultsFile, has_fault, write_atomically
from benchmarks.roofline import Ceilings
from benchmarks.selection import available_cases
from benchmarks.timing import device_schedule
from jaxops._backends.triton.toolchain import compiler_fault, interpreter_fault
from jaxops._core.devices import device_target

CEILINGS = "ceilings.txt"  # JSON, but not to be taken for a results file
AUTOTUNING_THREADS = 8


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


class Batch:
    """Cases that share a process. One that this process never settles is run again on its own."""

    def __init__(self, stage: str, out: str, seconds: float, records_passes: bool = True) -> None:
        self.records_passes = records_passes
        self.stage, self.folder, self.seconds = stage, pathlib.Path(out), seconds
        self.journal = Journal(self.folder / JOURNAL)
        # The lock is on the folder. It is never closed, so it holds until this process has left the device.
        self._lock = os.open(self.folder, os.O_RDONLY)

    def take_device(self, mode: int) -> None:
        fcntl.flock(self._lock, mode)

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        faulthandler.dump_traceback_later(self.seconds, exit=True)
        try:
            yield
        except Exception:
            self.journal.record(self.stage, name, "failed", detail=(detail := traceback.format_exc()))
            if "CUDA_ERROR" in detail:  # every later case in this process would fail too
                sys.exit(detail)
        finally:
            faulthandler.cancel_dump_traceback_later()

    def prepare(self, names: Sequence[str], prepare: Callable[[str], Any]) -> dict[str, Any]:
        prepared = {}
        for name in names:
            with self.step(name):
                prepared[name] = prepare(name)
        return prepared

    def settle(self, prepared: Mapping[str, Any], check: Callable[[Any], str]) -> None:
        for name, case in prepared.items():
            with self.step(name):
                started = time.monotonic()
                detail = check(case)
                if self.records_passes:
                    self.journal.record(self.stage, name, "passed", time.monotonic() - started, detail)


def _bits(result: object) -> list[bytes]:
    return [np.asarray(array).tobytes() for array in jax.tree.leaves(result)]


class KernelCheck:
    """The kernel's result is right, and the same in every run."""

    def __init__(self, name: str, elements: int) -> None:
        kernel = KERNEL_CASES[name]
        self.case = case = kernel.build(elements if on_gpu() else min(elements, kernel.most_rehearsed))
        way = on_backend(case, kernel.backend, interpret=not on_gpu(), deterministic=kernel.deterministic)
        self.compiled = compiled_untuned(lambda *arrays: way.run(*way.prepare(*arrays)), *case.types)
        self.checker = Checker(case)

    def run(self, runs: int) -> str:
        arguments = self.checker.arguments()
        first = jax.block_until_ready(self.compiled(*arguments))
        error = self.checker.error(first, self.checker.expected(*arguments))
        for number in range(2, runs + 1):
            if _bits(self.compiled(*arguments)) != _bits(first):
                raise WrongResult(f"run {number} differs from run 1")
        return f"{self.case.description}: error {error:.2g}"


def check_kernels(names: Sequence[str], elements: int, runs: int, alone: bool, **batch: Any) -> None:
    cases = Batch(**batch)
    prepared = cases.prepare(names, lambda name: KernelCheck(name, elements))
    if alone:
        cases.take_device(fcntl.LOCK_EX)
    cases.settle(prepared, lambda check: check.run(runs))


def _cases(files: Sequence[str], data: str | None, scale: float) -> dict[str, Case]:
    setting = Setting(scale, pathlib.Path(data) if data else None)
    return {str(case): case for case in available_cases(list(map(pathlib.Path, files)), setting)}


def autotune_baselines(names: Sequence[str], selection: Mapping[str, Any], **batch: Any) -> None:
    """Fill JAX's compilation cache. In one process XLA times a candidate only while the device is idle."""
    Batch(**batch).take_device(fcntl.LOCK_EX)

    def compile_one(case: Case, way: Implementation) -> None:
        lowered(case, way).compile(dict(way.compiler_options))

    cases = _cases(**selection)
    # What fails here fails again in its case's own process, which reports it.
    with concurrent.futures.ThreadPoolExecutor(AUTOTUNING_THREADS) as pool:
        for case in (cases[name] for name in names):
            for way in (*case.baselines.values(), on_backend(case, "xla")):
                if way.library == "jax":
                    pool.submit(compile_one, case, way)


def check_benchmarks(names: Sequence[str], selection: Mapping[str, Any], **batch: Any) -> None:
    """Compiles beside other processes, then waits for the device to be its own."""
    cases, known = Batch(**batch), _cases(**selection)

    def traced(name: str) -> Measurement:
        with known[name].enabling_dtypes():
            return Measurement(known[name], interpret=not on_gpu())

    prepared = cases.prepare(names, traced)
    cases.take_device(fcntl.LOCK_SH)
    cases.prepare(list(prepared), lambda name: prepared[name].compile())
    cases.take_device(fcntl.LOCK_EX)
    stored = cases.folder / CEILINGS
    ceilings = Ceilings(json.loads(stored.read_text()) if stored.exists() else {})

    def measure(measurement: Measurement) -> str:
        with measurement.case.enabling_dtypes():
            row = measurement.run(device_schedule(None if on_gpu() else 1))
        row |= ceilings.floor_fields(measurement.case)
        write_atomically(stored, ceilings.rates)
        ResultsFile(cases.folder).add(row, selection["scale"], ceilings.rates)
        if has_fault(row):
            raise WrongResult(json.dumps(row["failed"], indent=1))
        return str(row["ms"])

    cases.settle(prepared, measure)


if __name__ == "__main__":
    faulthandler.enable()
    checks = (check_machine, check_kernels, autotune_baselines, check_benchmarks)
    {check.__name__: check for check in checks}[sys.argv[1]](**json.loads(sys.argv[2]))
    sys.stdout.flush()
    os._exit(0)  # others wait for the device, and an orderly shutdown takes seconds
