"""An object in a process of its own, so that a crash or a lack of memory costs one case and not the run."""

import contextlib
import gc
import os
import pathlib
import pickle
import subprocess
import sys
from typing import Any

from benchmarks import ROOT

# jaxops comes from the first folder, and the benchmarks from the second.
_START = """
import sys
sys.path[0] = sys.argv[1]
import jaxops
sys.path[0] = sys.argv[2]
from benchmarks.worker import serve
serve()
"""
# OpenBLAS's idle threads spin for 2^n cycles. The default of 25 ms would slow down the next library's turn.
_ENVIRONMENT = {"OPENBLAS_THREAD_TIMEOUT": "21"}


class WorkerFailed(Exception):
    pass


class Worker(contextlib.AbstractContextManager):
    """Holds `kind(argument)`, with the jaxops of `checkout`. After its process dies it starts another."""

    def __init__(self, kind: type, argument: Any, checkout: pathlib.Path = ROOT) -> None:
        self._opening, self._checkout = (kind, argument), checkout
        self._process: subprocess.Popen[bytes] | None = None

    def __exit__(self, *_: object) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def ask(self, method: str, *arguments: Any) -> Any:
        """What the object's method returns. Raises WorkerFailed if it raises, or if the process dies."""
        if not self._process:
            command = [sys.executable, "-c", _START, self._checkout.resolve(), ROOT]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen(command, env=_ENVIRONMENT | dict(os.environ), **pipes)
            self._exchange(self._opening)
        return self._exchange((method, arguments))

    def _exchange(self, request: tuple[Any, Any]) -> Any:
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            error, answer = pickle.load(self._process.stdout)
        except (OSError, EOFError):
            status = self._process.wait()
            self.__exit__()
            hint = ", which is how Linux ends one that runs out of memory" * (status == -9)
            raise WorkerFailed(f"the process ended with status {status}{hint}") from None
        if error:
            raise WorkerFailed(error)
        return answer


def serve() -> None:
    # Whatever a library prints must stay out of the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    kind, argument = pickle.load(sys.stdin.buffer)
    served, answer = kind(argument), (None, None)
    gc.freeze()  # so that a collection between cases is quick
    while True:
        pickle.dump(answer, answers)
        answers.flush()
        try:
            method, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            answer = None, getattr(served, method)(*arguments)
        except Exception as error:
            answer = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}", None
