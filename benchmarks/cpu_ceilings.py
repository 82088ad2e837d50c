"""The copy bandwidth and the multiply-add peak of all this machine's cores, as measured."""

import concurrent.futures
import ctypes
import os
import time
from collections.abc import Callable

import numpy as np

COPIED_BYTES = 2**29
ROUNDS = 10_000_000
# Enough independent sums to hide a multiply-add's latency.
SUMS = 12


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _least_seconds(work: Callable[[int], object]) -> float:
    """Of `work(core)` on every core at once."""
    times = []
    with concurrent.futures.ThreadPoolExecutor(cores()) as pool:
        for _ in range(7):
            start = time.perf_counter()
            list(pool.map(work, range(cores())))
            times.append(time.perf_counter() - start)
    return min(times)


def copy_bandwidth() -> float:
    """Bytes read and written a second, between buffers whose pages exist."""
    source, destination = (np.ones((cores(), COPIED_BYTES // cores()), np.uint8) for _ in range(2))
    return 2 * source.nbytes / _least_seconds(lambda core: np.copyto(destination[core], source[core]))


def float32_peak() -> float:
    """Operations a second, two for each multiply-add. It needs the toolchain of the CPU kernels."""
    from llvmlite import ir

    from jaxops._backends.llvm.code import Code
    from jaxops._backends.llvm.compiler import compile_module, host
    from jaxops._backends.llvm.vectors import Arithmetic

    code, dtype, width = Code(ir.Module(), "peak", 1), np.dtype("float32"), host().vectors.nbytes // 4
    numbers, places = (
        Arithmetic(code, dtype),
        [[code.arguments[0] + 4 * width * at] for at in range(SUMS + 1)],
    )
    factor, *sums = (numbers.load(place, dtype, width) for place in places)
    with code.loop(0, ROUNDS, sums):
        sums[:] = [numbers.multiply_add(factor, factor, total) for total in sums]
    for total, place in zip(sums, places):
        numbers.store(total, place, dtype)
    code.finish()
    peak = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(*compile_module(code.module, ["peak"], host()))
    memory = np.zeros((cores(), SUMS + 1, width), dtype)
    return 2 * cores() * ROUNDS * SUMS * width / _least_seconds(lambda core: peak(memory[core].ctypes.data))
