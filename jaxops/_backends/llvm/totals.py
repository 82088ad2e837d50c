"""Copies of a whole result in shared memory, one for each task, and the stage that joins them in order."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from jaxops._backends.llvm.code import Int
from jaxops._backends.llvm.cpus import in_lines
from jaxops._backends.llvm.program import Stage, StageCode
from jaxops._backends.llvm.rows.lanes import lanes_of
from jaxops._core.arrays import ceil_div

PAGE = 4096  # elements of the result, which one task joins
STEP_BYTES, THREAD_ELEMENTS = 64, 1 << 17


class Totals(NamedTuple):
    copies: int
    size: int
    dtype: np.dtype

    @property
    def copy_bytes(self) -> int:
        return in_lines(self.size * self.dtype.itemsize)

    def joining(self, module: ir.Module, reduction: str, result: str) -> Stage:
        """`result` is the dtype of the result."""
        code, step = StageCode(module, "join"), STEP_BYTES // self.dtype.itemsize
        lanes, (whole, rest) = lanes_of(code, self.dtype), divmod(self.size, step)

        def join(start: Int, width: int) -> None:
            first = code.shared + start * self.dtype.itemsize
            with (
                code.variables([lanes.load([first], self.dtype.name, width)]) as total,
                code.counting(1, self.copies) as copy,
            ):
                later = lanes.load([first + copy * self.copy_bytes], self.dtype.name, width)
                total[0] = lanes.combined(reduction, total[0], later)
            lanes.store(total[0], [code.result + start * jnp.dtype(result).itemsize], result)

        with code.counting(code.first * (PAGE // step), (code.last * (PAGE // step)).at_most(whole)) as at:
            join(at * step, step)
        if rest:
            with code.when((code.last * PAGE).compared(">=", self.size)):
                join(code.integer(whole * step), rest)
        return code.stage(ceil_div(self.size, PAGE), self.copies * self.size // THREAD_ELEMENTS)
