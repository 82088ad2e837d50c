"""Give a nest to the kernels for its pattern: those that move stored rows, or those that compute terms."""

import functools
from typing import Any

import jax

from jaxops._backends.common.results import each_result, run_apart
from jaxops._backends.common.wrapping import wrapped_first
from jaxops._backends.triton.launch import Launcher
from jaxops._backends.triton.operations import lacking
from jaxops._backends.triton.rows.backend import GATHER, SCATTER
from jaxops._backends.triton.sparse.backend import KERNEL as TERMS
from jaxops._backends.triton.straight import backend as straight
from jaxops._backends.xla import joins
from jaxops._core.backend import Kernel
from jaxops._core.devices import Gpu
from jaxops._core.operation import Problem
from jaxops._ir.join import is_join
from jaxops._ir.nest import Nest


def _planned(problem: Problem[Nest]) -> tuple[Kernel[Nest, Any, Gpu], Problem[Nest]]:
    """The kernel, and the part of the problem whose refusal, or else whose tiles, hold for all of it."""
    nest = problem.spec
    if is_join(nest.indices):
        return _planned(joins.in_chunks(problem)[1])
    if nest.is_gather or nest.old:
        return SCATTER if nest.old else GATHER, problem
    if straight.serves(problem):
        return straight.KERNEL, problem
    return TERMS, min(each_result(problem), key=lambda x: (not lacking(x.spec.body.plain), x.spec.is_product))


def _ask(question: str, problem: Problem[Nest], argument: Any) -> Any:
    kernel, part = _planned(problem)
    return getattr(kernel, question)(part, argument)


def _run(problem: Problem[Nest], tiles: Any, launcher: Launcher, *given: Any) -> jax.Array:
    if is_join(problem.spec.indices):  # XLA finds the tuples, and a kernel reduces each chunk's terms
        return joins.contract(lambda part, *arrays: _run(part, tiles, launcher, *arrays), problem, *given)
    problem, operands = wrapped_first(problem, given)
    if (kernel := _planned(problem)[0]) is TERMS:
        return run_apart(kernel.run, problem, tiles, launcher, *operands)
    return kernel.run(problem, tiles, launcher, *operands)


KERNEL: Kernel[Nest, Any, Gpu] = Kernel(
    functools.partial(_ask, "tilings"),
    functools.partial(_ask, "verdict"),
    _run,
    functools.partial(_ask, "family"),
)
