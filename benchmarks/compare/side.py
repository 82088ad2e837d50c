"""One checkout's side of a comparison. Nothing that this imports may use a private module of jaxops."""

import argparse
import gc
import time

import jax

from benchmarks.libraries import load_library
from benchmarks.selection import selected_cases
from benchmarks.timing import Calls, copies_of


class Side:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._cases = {str(case): case for case in selected_cases(arguments)}
        self._case = self._calls = None

    def load(self, name: str) -> tuple[float, float]:
        """Makes the case's inputs. Returns the seconds to trace and compile it, and those of a first call."""
        self._case, self._calls = self._cases[name], None
        gc.collect()
        way, library = self._case.jaxops, load_library("jax")
        with self._case.enabling_dtypes():
            copies = [way.prepare(*copy) for copy in copies_of(self._case.arguments(), library)]
            library.wait(copies)
            start = time.perf_counter()
            compiled = jax.jit(way.run).lower(*copies[0]).compile(dict(way.compiler_options))
            compile_seconds = time.perf_counter() - start
            self._calls = Calls(compiled, copies, library)
            return compile_seconds, self._calls.first()[0]

    def batch(self, count: int) -> float:
        with self._case.enabling_dtypes():
            return self._calls.batch(count)
