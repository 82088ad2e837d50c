"""Compute capability 7.5, which the T4 has, is outside Triton's supported range. Some kernels work there."""

import jax.numpy as jnp

from jaxops._core.backend import Verdict
from jaxops._core.devices import Gpu
from jaxops._core.operation import Problem

ONLY_DETERMINISTIC = Verdict(False, "below compute capability 8.0 only deterministic sums take a kernel")


def is_turing(gpu: Gpu) -> bool:
    return gpu.compute_capability < 80


def turing_refusal(problem: Problem, gpu: Gpu, has_dot: bool = False) -> str | None:
    if is_turing(gpu) and (has_dot or jnp.bfloat16 in problem.dtypes):
        work = "matrix products" if has_dot else "kernels for bfloat16"
        return f"{work} need compute capability 8.0, and {gpu.kind} has {gpu.compute_capability / 10}"
    return None
