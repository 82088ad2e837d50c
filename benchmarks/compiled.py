"""What the compiler makes of a case for a GPU that need not be present. Nothing is timed."""

import pathlib
import re
import tempfile
from typing import Any
from unittest import mock

from benchmarks.backends import backend_fields
from benchmarks.case import Case, Implementation
from benchmarks.cross_compile import CompiledKernel, CrossCompiled, cross_compile
from benchmarks.results import Row, new_row, recording_failure, significant
from benchmarks.roofline import floor_of
from benchmarks.sectors import sector_use
from jaxops._core.devices import GPUS
from jaxops._core.precision import Arithmetic
from jaxops._ops import check

_INSTRUCTION = re.compile(r"(%[\w.-]+) = (.*?) [\w-]+\((.*?)\)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_LIBRARY_CALL = re.compile(r'custom_call_target="__cu(blas|dnn)')


def _array_bytes(type_text: str) -> list[int]:
    sizes = []
    for bits, shape in _ARRAY.findall(type_text):
        size = int(bits or 8)
        for extent in filter(None, shape.split(",")):
            size *= int(extent)
        sizes.append(size // 8)
    return sizes


def moved_bytes(program: CrossCompiled) -> int:
    """Each launch reads its distinct operands once and writes its results once."""
    entry = program.hlo[program.hlo.index("\nENTRY ") :]
    sizes = {name: _array_bytes(type_text) for name, type_text, _ in _INSTRUCTION.findall(entry)}
    total = 0
    for launch in program.launches:
        name, _, operands = _INSTRUCTION.findall(launch)[0]
        # A library call's other result is its workspace.
        total += sum(sizes[name][:1] if _LIBRARY_CALL.search(launch) else sizes[name])
        total += sum(sum(sizes[operand]) for operand in set(re.findall(r"%[\w.-]+", operands)))
    return total


def _figures(case: Case, way: Implementation, gpu: str) -> dict[str, Any]:
    # An absent GPU cannot call back to the host, as the check of `nse` does.
    unchecked = mock.patch.object(check, "_check_on_host", lambda values, bounds: values)
    with tempfile.TemporaryDirectory() as folder, unchecked:
        options = {**way.compiler_options, "xla_dump_to": folder, "xla_dump_emitter_re": "ptx"}
        program = cross_compile(way.run, *case.prepared_types(way), gpu=gpu, compiler_options=options)
        modules = {path.stem: path.read_text() for path in pathlib.Path(folder).glob("*.ptx")}
    xla_kernels = [CompiledKernel(name, ptx, 0) for name, ptx in modules.items() if ".entry" in ptx]
    kernels = [*program.kernels, *xla_kernels]
    return {
        "kernels": len(program.launches),
        # cuBLAS's code is not seen, so the figures from PTX below leave these out.
        "library_calls": sum(bool(_LIBRARY_CALL.search(launch)) for launch in program.launches),
        "temporary_bytes": program.temporary_bytes,
        "bytes_over_minimum": significant(moved_bytes(program) / case.least_bytes),
        "load_widths": sorted({width for kernel in kernels for width in kernel.load_widths}),
        "store_widths": sorted({width for kernel in kernels for width in kernel.store_widths}),
        "tensor_cores": any(kernel.uses_tensor_cores for kernel in kernels),
        "registers": max((kernel.registers for kernel in kernels), default=None),
        "spilled_bytes": sum(kernel.spilled_bytes for kernel in kernels),
    }


def compiled_row(case: Case, gpu: str) -> Row:
    """Figures for jaxops and for each spelling in plain JAX. "jax" is the one that moves the fewest bytes."""
    datasheet = GPUS[gpu]
    arithmetic = Arithmetic(case.dtype, "tf32" if datasheet.compute_capability >= 80 else "ieee")
    figures: dict[str, dict[str, Any]] = {}
    row: Row = {**new_row(case), "compiled": figures, "sector_use": {}}
    row["bound"] = floor_of(case, datasheet.bandwidth, arithmetic.rate(datasheet)).bound
    for name, way in {"jaxops": case.jaxops, **case.baselines}.items():
        if way.library == "jax":
            with recording_failure(row, name):
                figures[name] = _figures(case, way, gpu)
    with recording_failure(row, "jaxops"):
        row |= backend_fields(case, gpu)
        shares = sector_use(case.jaxops.run, *case.prepared_types(case.jaxops), gpu=gpu)
        row["sector_use"] = {argument: significant(share) for argument, share in shares.items()}
    if spellings := [name for name in case.plain_jax if name in figures]:
        row["best_jax"] = min(spellings, key=lambda name: figures[name]["bytes_over_minimum"])
        figures["jax"] = figures[row["best_jax"]]
    return row
