"""Triton kernels for NVIDIA GPUs. Triton itself is imported only when one is lowered."""

import contextlib
import functools

from jaxops._backends.triton import toolchain
from jaxops._backends.triton.dense.backend import KERNEL as DENSE
from jaxops._backends.triton.launch import Launcher, compiling_triton, launch_on_gpu
from jaxops._backends.triton.nest import KERNEL as INDEXED
from jaxops._core.backend import Backend
from jaxops._core.devices import Gpu
from jaxops._core.operation import NEST


def _device_refusal(gpu: Gpu) -> str | None:
    if gpu.compute_capability < 75:
        return f"kernels need compute capability 7.5, and {gpu.kind} has {gpu.compute_capability / 10}"
    return None


def _launcher(gpu: Gpu, interpret: bool) -> Launcher:
    if not interpret:
        return functools.partial(launch_on_gpu, gpu)
    from jaxops._backends.triton.interpret import launch_on_host

    return launch_on_host


def _toolchain_fault(gpu: Gpu, interpret: bool) -> str | None:
    return toolchain.interpreter_fault() if interpret else toolchain.compiler_fault(gpu)


def _lowering(gpu: Gpu, interpret: bool) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if interpret else compiling_triton(gpu)


BACKEND = Backend(
    runs_on=Gpu,
    kernels={"einsum": DENSE, NEST: INDEXED},
    device_refusal=_device_refusal,
    launcher=_launcher,
    toolchain_fault=_toolchain_fault,
    lowering=_lowering,
)
