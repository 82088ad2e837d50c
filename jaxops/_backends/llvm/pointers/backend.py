"""When the kernel for row ids serves, and its launch."""

import jax
import numpy as np

from jaxops._backends.llvm.tables import Launcher, RowsOfEntries
from jaxops._backends.llvm.toolchain import TOO_SMALL
from jaxops._core.backend import Kernel, Verdict
from jaxops._core.devices import Cpu
from jaxops._core.operation import Problem
from jaxops._ops.pointers import RowIds

FEWEST_ENTRIES = 1 << 13


def _tilings(problem: Problem[RowIds], cpu: Cpu) -> list[str] | str:
    return ["blocks of entries"] if problem.result.dtype == np.int32 else "the kernel counts in int32"


def _verdict(problem: Problem[RowIds], cpu: Cpu) -> Verdict:
    if problem.result.size < FEWEST_ENTRIES:
        return TOO_SMALL
    return Verdict(True, "it takes a running sum in one pass, where XLA takes several")


def _run(problem: Problem[RowIds], tiles: str, launch: Launcher, pointers: jax.Array) -> jax.Array:
    count = pointers.shape[-1]
    work = RowsOfEntries(pointers.size // count, count, problem.spec.entries)
    return launch(work, jax.ShapeDtypeStruct(*problem.result), pointers)


KERNEL = Kernel(_tilings, _verdict, _run)
