"""Which contractions the CPU kernel serves, and how one is described to the launcher."""

from typing import Any

import jax
from jax import lax

from jaxops._backends.common.contraction_layout import dtypes_of
from jaxops._backends.llvm.dense.tiles import Tiles
from jaxops._backends.llvm.dense.tiling import tilings
from jaxops._backends.llvm.dense.verdict import verdict
from jaxops._backends.llvm.dense.work import DenseWork, TiledWork, strided_axes
from jaxops._backends.llvm.tables import Launcher
from jaxops._backends.llvm.toolchain import processor
from jaxops._core.backend import Kernel, Verdict, tilings_unless
from jaxops._core.devices import Cpu
from jaxops._core.operation import Problem
from jaxops._ir.contraction import Contraction, Unary

DTYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")


def work_of(problem: Problem[Any]) -> DenseWork:
    spec = problem.spec
    if isinstance(spec, Unary):
        axes = strided_axes((spec.term, (), spec.output, ()), problem.sizes)
        return DenseWork(axes, (problem.operands[0].dtype.name, None, spec.dtype.name, None))
    axes = strided_axes((spec.lhs, spec.rhs, spec.output, spec.addend or ()), problem.sizes)
    return DenseWork(axes, dtypes_of(problem), spec.scaled)


def declines(problem: Problem[Contraction | Unary], cpu: Cpu) -> str | None:
    names = [dtype.name for dtype in problem.dtypes]
    if others := [name for name in names if name not in DTYPES]:
        return f"the kernel takes floats of 16 bits or more, not {others[0]}"
    if "float16" in names and not processor().converts_float16:
        return "this CPU has no instructions for float16"
    if problem.result.dtype.kind != "c" and any(dtype.kind == "c" for dtype in problem.dtypes):
        return "the kernel does not discard imaginary parts"
    precision = problem.spec.precision if isinstance(problem.spec, Contraction) else ()
    if not isinstance(precision, tuple) and precision != lax.DotAlgorithmPreset.DEFAULT:
        return f"the dot algorithm {precision} is not implemented"
    return None


def _tilings(problem: Problem[Contraction | Unary], cpu: Cpu) -> list[Tiles]:
    return tilings(work_of(problem), processor().vectors)


def _verdict(problem: Problem[Contraction | Unary], cpu: Cpu) -> Verdict:
    return verdict(work_of(problem), processor(), problem)


def run(problem: Problem[Contraction | Unary], tiles: Tiles, launch: Launcher, *operands: Any) -> jax.Array:
    work = work_of(problem)
    tuned = None if tiles == tilings(work, processor().vectors)[0] else str(tiles)
    return launch(TiledWork(work, tuned), jax.ShapeDtypeStruct(*problem.result), *operands)


KERNEL = Kernel(tilings_unless(declines, _tilings), _verdict, run)
