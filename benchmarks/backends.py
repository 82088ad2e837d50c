"""Run a case on a named backend, and ask which backends accept it."""

import dataclasses
import re
from typing import Any

import jaxops
from benchmarks.case import Case, Implementation
from benchmarks.libraries import on_gpu

NAMED_BACKENDS = ("triton", "pallas", "xla")
_REASON = re.compile(r'.*?\]: (.*)\. backend="auto" always works\.')


def on_backend(case: Case, backend: str, **options: bool) -> Implementation:
    def run(*arguments: Any) -> Any:
        with jaxops.options(backend=backend, **options):
            return case.jaxops.run(*arguments)

    return dataclasses.replace(case.jaxops, run=run)


def backend_fields(case: Case, device: str | None = None, interpret: bool = False) -> dict[str, Any]:
    """A row's `backend`, which "auto" chooses, and for a GPU those `accepted` and `declined`."""
    types = case.prepared_types(case.jaxops)
    chosen = {step.backend for step in jaxops.explain(case.jaxops.run, *types, device=device).operations}
    declined = {}
    possible = NAMED_BACKENDS if device or interpret or on_gpu() else ()
    for backend in possible:
        try:
            jaxops.explain(on_backend(case, backend, interpret=interpret).run, *types, device=device)
        except ValueError as refusal:
            declined[backend] = _REASON.sub(r"\1", str(refusal))
    return {
        "backend": "+".join(sorted(chosen)) or "xla",
        "accepted": [backend for backend in possible if backend not in declined],
        "declined": declined,
    }
