"""The refusals and the verdicts that several of the kernels share."""

import jax.numpy as jnp

from jaxops._core.backend import Verdict
from jaxops._core.devices import Gpu
from jaxops._core.operation import Problem
from jaxops._ir.nest import Nest
from jaxops._ops.index.keys import MOST_ENTRIES, KeySpace

# Under this, tensors stay in the cache and launches dominate, so fusing with neighbours matters more.
SMALLEST_BYTES = 4 << 20
DETERMINISTIC = Verdict(True, "it is deterministic, for which XLA needs a scan and copies of the data")
ONLY_DETERMINISTIC = Verdict(False, "below compute capability 8.0 only deterministic sums take a kernel")


def must_repeat(problem: Problem[Nest]) -> bool:
    """Whether the order of the terms could change the result, and must not."""
    spec = problem.spec
    return problem.deterministic and spec.reduction.rounds and jnp.issubdtype(spec.dtype, jnp.floating)


def is_turing(gpu: Gpu) -> bool:
    """Compute capability 7.5, which the T4 has, is outside Triton's supported range. Some kernels work."""
    return gpu.compute_capability < 80


def arithmetic_refusal(problem: Problem, gpu: Gpu, has_dot: bool = False) -> str | None:
    if any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in problem.dtypes):
        return "the kernels serve real dtypes only"
    if is_turing(gpu) and (has_dot or jnp.bfloat16 in problem.dtypes):
        work = "matrix products" if has_dot else "kernels for bfloat16"
        return f"{work} need compute capability 8.0, and {gpu.kind} has {gpu.compute_capability / 10}"
    return None


def size_refusal(space: KeySpace, *counts: int) -> str | None:
    if max(counts) > MOST_ENTRIES:
        return f"the kernels take up to {MOST_ENTRIES:,} entries of up to as many elements"
    return None if space.is_representable else "choosing among 2^31 or more places needs jax_enable_x64"
