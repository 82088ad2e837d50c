"""Check and time one case on the device."""

import functools
import pathlib
import re
import time
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.accuracy import Checker
from benchmarks.backends import backend_fields, on_backend
from benchmarks.case import Case, Implementation, total_bytes
from benchmarks.libraries import Library, load_library, on_gpu
from benchmarks.results import Row, new_row, recording_failure, significant
from benchmarks.timing import Calls, Contender, Schedule, copies_of, median_and_spread, time_in_turn


def _check_memory(needed: int) -> None:
    """Linux would grant the memory, and then end the process and with it the case's other figures."""
    if not on_gpu() and (status := pathlib.Path("/proc/meminfo")).exists():
        available = 1024 * int(re.findall(r"MemAvailable:\s*(\d+)", status.read_text())[0])
        if needed > available:
            raise MemoryError(f"it needs {needed / 2**30:.1f} GiB, and {available / 2**30:.1f} are free")


def lowered(case: Case, way: Implementation) -> jax.stages.Lowered:
    return jax.jit(way.run).lower(*case.prepared_types(way))


class Measurement:
    """Making one traces and compiles kernels, which several processes may do at once.

    `compile` runs XLA's compiler, which times candidates on the device. `run` needs the device to itself.
    """

    def __init__(self, case: Case, interpret: bool = False) -> None:
        self.case, self.row = case, new_row(case)
        self.row |= {"ms": {}, "spread": {}, "error": {}, "temporary_bytes": {}, "interpreted": interpret}
        self.row["compile_s"] = {}
        self._ready: dict[str, tuple[Implementation, Library]] = {}
        self._lowered: dict[str, jax.stages.Lowered] = {}
        self._compiled: dict[str, Callable[..., Any]] = {}
        # These come first: a later trace would find JAX's caches warm, and its time would be too low.
        for name, way in {"jaxops": case.jaxops, **case.baselines}.items():
            self._add(name, way)
        with recording_failure(self.row, "jaxops"):
            self.row |= backend_fields(case, interpret=interpret)
        for backend in self.row["accepted"]:
            if backend != self.row["backend"]:
                self._add(backend, on_backend(case, backend, interpret=interpret))
        with recording_failure(self.row, "case"):
            self._checker = Checker(case, on_cpu=not (on_gpu() or interpret))

    def _add(self, name: str, way: Implementation) -> None:
        with recording_failure(self.row, name):
            if way.library == "jax":
                start = time.perf_counter()
                self._lowered[name] = lowered(self.case, way)
                self.row["compile_s"][name] = time.perf_counter() - start
            if library := load_library(way.library):
                self._ready[name] = way, library

    def compile(self) -> None:
        while self._lowered:
            name, program = self._lowered.popitem()
            way, _ = self._ready[name]
            with recording_failure(self.row, name):
                start = time.perf_counter() - self.row["compile_s"][name]
                self._compiled[name] = compiled = program.compile(dict(way.compiler_options))
                self.row["compile_s"][name] = significant(time.perf_counter() - start)
                if memory := compiled.memory_analysis():
                    self.row["temporary_bytes"][name] = memory.temp_size_in_bytes

    def _checked_contenders(self) -> dict[str, Contender]:
        row, arguments = self.row, self._checker.arguments()
        copies = functools.cache(functools.partial(copies_of, arguments))

        def first_call(name: str) -> tuple[Contender, Any]:
            way, library = self._ready[name]
            _check_memory(row["temporary_bytes"].get(name, 0) + total_bytes(self.case.result))
            prepared = [way.prepare(*copy) for copy in copies(library)]
            calls = Calls(self._compiled.get(name, way.run), prepared, library)
            seconds, result = calls.first()
            return Contender(calls.batch, seconds), jax.tree.map(library.to_jax, result)

        contenders = {}
        if self._checker.expected:
            expected = self._checker.expected(*arguments)
        else:
            oracle = next(iter(self.case.baselines))
            contenders[oracle], expected = first_call(oracle)
            row["error"][oracle] = 0.0
        for name in (name for name in self._ready if name not in (*row["failed"], *contenders)):
            with recording_failure(row, name):
                contender, result = first_call(name)
                row["error"][name] = significant(self._checker.error(result, expected))
                contenders[name] = contender
            result = None  # freed before the next call makes its own
        return contenders

    def run(self, schedule: Schedule) -> Row:
        """What fails or gives a wrong result is listed under `failed`, and has no time."""
        self.compile()
        row = self.row
        with recording_failure(row, "case"):
            for name, samples in time_in_turn(self._checked_contenders(), schedule).items():
                median, spread = median_and_spread(samples)
                row["ms"][name], row["spread"][name] = significant(1e3 * median), round(spread, 3)
        if timed := [name for name in self.case.plain_jax if name in row["ms"]]:
            row["best_jax"] = best = min(timed, key=row["ms"].get)
            for field in ("ms", "spread", "error", "temporary_bytes", "compile_s"):
                row[field]["jax"] = row[field].get(best)
        return row
