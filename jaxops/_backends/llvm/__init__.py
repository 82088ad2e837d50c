"""CPU kernels, generated with llvmlite for the shapes at hand, and run on XLA's threads."""

import dataclasses
from typing import Any

from jaxops._backends.llvm import nests
from jaxops._backends.llvm.dense import backend as dense
from jaxops._backends.llvm.joins import backend as joins
from jaxops._backends.llvm.pointers import backend as pointers
from jaxops._backends.llvm.toolchain import is_tested_platform, launch_kernel, toolchain_fault
from jaxops._core.backend import Backend, Kernel, Verdict
from jaxops._core.devices import Cpu
from jaxops._core.operation import NEST

UNTESTED = Verdict(False, 'off x86-64 Linux it is untested, and runs only with backend="llvm"')
_KERNELS: dict[str, Kernel[Any, Any, Cpu]] = {
    "einsum": dense.KERNEL,
    "unary_einsum": dense.KERNEL,
    "row_ids": pointers.KERNEL,
    "pattern": joins.PATTERN,
    NEST: nests.KERNEL,
}


def _where_tested(kernel: Kernel[Any, Any, Cpu]) -> Kernel[Any, Any, Cpu]:
    return dataclasses.replace(
        kernel,
        verdict=lambda problem, cpu: kernel.verdict(problem, cpu) if is_tested_platform() else UNTESTED,
    )


BACKEND = Backend(
    runs_on=Cpu,
    kernels={work: _where_tested(kernel) for work, kernel in _KERNELS.items()},
    device_refusal=lambda cpu: None,
    launcher=lambda cpu, interpret: launch_kernel,
    toolchain_fault=lambda cpu, interpret: toolchain_fault(),
)

toolchain_fault()  # registers the handler, and never raises
