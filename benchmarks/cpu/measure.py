"""Check and time one contraction in every library, in turns."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.cpu.contenders import Contender, arguments_of, compiled, jax_function, peer
from benchmarks.cpu.workloads import Contraction
from benchmarks.results import significant

# The threads of a BLAS spin for about this long after its call, and would slow down the next library.
PAUSE_SECONDS = 0.03
TURN_SECONDS = 0.02
# The first call is also the last, where it takes longer than this.
LONG_SECONDS = 2
CHECKED_ELEMENTS = 2**20
TOLERANCES = {"bfloat16": 2e-2, "float32": 1e-3, "complex64": 1e-3, "float64": 1e-10}


def _sample(result: Any) -> list[np.ndarray]:
    flat = (np.asarray(array).reshape(-1) for array in jax.tree.leaves(result))
    return [array[:: array.size // CHECKED_ELEMENTS | 1].astype(np.complex128) for array in flat]


def _timed(contender: Contender) -> tuple[float, Any]:
    start = time.perf_counter()
    result = contender.call()
    return time.perf_counter() - start, result


def least_times(contenders: Mapping[str, Contender], tolerance: float, rounds: int) -> dict[str, float]:
    """In milliseconds. Raises if a result differs from that of "jax"."""
    least, samples, pause = {}, {}, PAUSE_SECONDS * ("numpy" in contenders or "torch" in contenders)
    for name, contender in contenders.items():
        time.sleep(pause)
        least[name], result = _timed(contender)
        samples[name] = _sample(result)
        del result
    for name, sample in samples.items():
        for found, expected in zip(sample, samples["jax"], strict=True):
            if not np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected):
                raise ArithmeticError(f"the result of {name} differs from that of jnp.einsum")
    for _ in range(rounds):
        for name in (name for name in contenders if least[name] < LONG_SECONDS):
            time.sleep(pause)
            for _ in range(math.ceil(TURN_SECONDS / least[name])):
                least[name] = min(least[name], _timed(contenders[name])[0])
    return {name: significant(1e3 * seconds) for name, seconds in least.items()}


def measure(case: Contraction, peers: Sequence[str], rounds: int, backend: str = "auto") -> dict[str, Any]:
    arguments, ours = arguments_of(case), jax_function(case, jaxops.einsum)
    contenders = {
        "jaxops": compiled(ours, arguments, backend),
        "jax": compiled(jax_function(case, jnp.einsum), arguments),
        **{name: found for name in peers if (found := peer(name, case, arguments))},
    }
    with jaxops.options(backend=backend):
        steps = jaxops.explain(ours, *arguments).operations
    dtype = jnp.dtype(case.dtype)
    elements = sum(map(math.prod, [*case.shapes, case.result_shape])) * (1 + case.gradient)
    # A complex multiplication is four real ones, and a 64-bit one takes the room of two in a vector.
    weight = {"float64": 2, "complex64": 4}.get(case.dtype, 1)
    return {
        "name": case.name,
        "steps": len(steps),
        "kernels": sum(step.backend == "llvm" for step in steps),
        "bytes": elements * dtype.itemsize,
        "float32_operations": 2 * weight * case.multiplications,
        "compile_s": {name: significant(contenders[name].compile_seconds) for name in ("jaxops", "jax")},
        "ms": least_times(contenders, TOLERANCES[case.dtype], rounds),
    }
