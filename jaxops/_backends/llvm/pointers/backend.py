"""When the kernel for row ids serves, and its launch."""

import json
from collections.abc import Callable

import jax
import numpy as np

from jaxops._backends.llvm.toolchain import UNTESTED, is_tested_platform
from jaxops._core.backend import Kernel, Verdict
from jaxops._core.devices import Cpu
from jaxops._core.operation import Problem
from jaxops._ops.pointers import RowIds

FEWEST_ENTRIES = 1 << 13


def _tilings(problem: Problem[RowIds], cpu: Cpu) -> list[str] | str:
    return ["blocks of entries"] if problem.result.dtype == np.int32 else "the kernel counts in int32"


def _verdict(problem: Problem[RowIds], cpu: Cpu) -> Verdict:
    if not is_tested_platform():
        return UNTESTED
    if problem.result.size < FEWEST_ENTRIES:
        return Verdict(False, "it is too small to repay a kernel")
    return Verdict(True, "it takes a running sum in one pass, where XLA takes several")


def _run(
    problem: Problem[RowIds], tiles: str, launch: Callable[..., jax.Array], pointers: jax.Array
) -> jax.Array:
    count = pointers.shape[-1]
    description = json.dumps([pointers.size // count, count, problem.spec.entries])
    return launch(f"row_ids {description}", jax.ShapeDtypeStruct(*problem.result), pointers)


KERNEL = Kernel(_tilings, _verdict, _run)
