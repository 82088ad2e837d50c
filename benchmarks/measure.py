"""Check and time one case on the device."""

import functools
import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

from benchmarks.accuracy import Checker
from benchmarks.backends import backend_fields, on_backend
from benchmarks.case import Case, Implementation, total_bytes
from benchmarks.libraries import Library, load_library, on_gpu
from benchmarks.results import Row, new_row, recording_failure, significant
from benchmarks.roofline import Ceilings
from jaxops._tools.measure import BATCH_SECONDS, Timed, time_in_turn

ROUNDS = 9
# A GPU's times are steady, and its one wait for a batch is about 20 us.
GPU_ROUNDS, GPU_BATCH_SECONDS = 5, 0.008
# Calls rotate among copies of small inputs, so that they are read from memory and not from a cache.
ROTATED_BYTES = 256 << 20
MOST_COPIES = 24
# On a CPU, a baseline slower than the first gets the least of two calls, or past the second, one.
LONG_SECONDS, LONGEST_SECONDS = 0.5, 10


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
        with recording_failure(self.row, "jaxops"):
            self.row |= backend_fields(case, interpret=interpret)
        backends = self.row["accepted"] if on_gpu() or interpret else []
        named = {
            backend: on_backend(case, backend, interpret=interpret)
            for backend in backends
            if backend != self.row["backend"]
        }
        self._ready: dict[str, tuple[Implementation, Library]] = {}
        self._lowered: dict[str, jax.stages.Lowered] = {}
        self._compiled: dict[str, Callable[..., Any]] = {}
        for name, way in {"jaxops": case.jaxops, **case.baselines, **named}.items():
            with recording_failure(self.row, name):
                if way.library == "jax":
                    start = time.perf_counter()
                    self._lowered[name] = lowered(case, way)
                    self.row["compile_s"][name] = time.perf_counter() - start
                if library := load_library(way.library):
                    self._ready[name] = way, library
        with recording_failure(self.row, "case"):
            self._checker = Checker(case)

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

    def _checked_contenders(self) -> Mapping[str, Timed]:
        arguments = self._checker.arguments()
        expected = self._checker.expected(*arguments)
        count = min(-(-ROTATED_BYTES // max(total_bytes(arguments), 1)), MOST_COPIES)

        @functools.cache
        def copies(library: Library) -> list[list[Any]]:
            return [list(map(library.copy_from_jax, arguments)) for _ in range(count)]

        def contender(name: str, way: Implementation, library: Library) -> Timed:
            run = self._compiled.get(name, way.run)
            rotation = itertools.cycle([way.prepare(*copy) for copy in copies(library)])

            def timed_call() -> tuple[float, Any]:
                library.wait(arguments := next(rotation))
                start = time.perf_counter()
                library.wait(result := run(*arguments))
                return time.perf_counter() - start, result

            seconds, result = timed_call()
            error = self._checker.error(jax.tree.map(library.to_jax, result), expected)
            self.row["error"][name] = significant(error)
            is_rationed = name != "jaxops" and not on_gpu()
            del result
            if is_rationed and LONG_SECONDS < seconds < LONGEST_SECONDS:
                seconds = min(seconds, timed_call()[0])
            if is_rationed and seconds > LONG_SECONDS:
                self.row["ms"][name], self.row["spread"][name] = significant(1e3 * seconds), 0
            return Timed(lambda: run(*next(rotation)), library.wait)

        contenders = {}
        for name, (way, library) in self._ready.items():
            if name not in self.row["failed"]:
                with recording_failure(self.row, name):
                    contenders[name] = contender(name, way, library)
        return {name: timed for name, timed in contenders.items() if name not in self.row["ms"]}

    def run(self, ceilings: Ceilings, rounds: int | None = None) -> Row:
        """What fails or gives a wrong result is listed under `failed`, and has no time."""
        self.compile()
        row, floor = self.row, ceilings.floor(self.case)
        row |= {"floor_ms": significant(floor.ms), "bound": floor.bound}
        usual, batch_seconds = (GPU_ROUNDS, GPU_BATCH_SECONDS) if on_gpu() else (ROUNDS, BATCH_SECONDS)
        with recording_failure(row, "case"):
            timings = time_in_turn(self._checked_contenders(), rounds or usual, batch_seconds)
            for name, timing in timings.items():
                row["ms"][name], row["spread"][name] = significant(timing.median_ms), round(timing.spread, 3)
        if timed := [name for name in self.case.plain_jax if name in row["ms"]]:
            row["best_jax"] = best = min(timed, key=row["ms"].get)
            for field in ("ms", "spread", "error", "temporary_bytes", "compile_s"):
                row[field]["jax"] = row[field].get(best)
        return row
