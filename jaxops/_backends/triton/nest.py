"""Give a nest to the kernels for its pattern: those that move stored rows, or those that compute terms."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._backends.common.wrapping import wrapped_first
from jaxops._backends.triton.launch import Launcher
from jaxops._backends.triton.operations import lacking
from jaxops._backends.triton.rows.backend import GATHER, SCATTER
from jaxops._backends.triton.sparse.backend import KERNEL as TERMS
from jaxops._backends.triton.straight import backend as straight
from jaxops._core.backend import Kernel
from jaxops._core.devices import Gpu
from jaxops._core.operation import Problem
from jaxops._ir.nest import PART, Nest


def _parts(problem: Problem[Nest]) -> list[Problem[Nest]]:
    return [dataclasses.replace(problem, spec=part) for part in problem.spec.apart]


def _hardest(problem: Problem[Nest]) -> Problem[Nest]:
    """The result whose refusal, or else whose tiles, hold for all."""
    return min(_parts(problem), key=lambda x: (not lacking(x.spec.body.plain), x.spec.is_product))


def _run_apart(problem: Problem[Nest], tiles: Any, launcher: Launcher, *operands: Any) -> jax.Array:
    results = [TERMS.run(part, tiles, launcher, *operands) for part in _parts(problem)]
    return jnp.stack(results, problem.spec.output.index(PART))


_APART: Kernel[Nest, Any, Gpu] = Kernel(
    lambda problem, gpu: TERMS.tilings(_hardest(problem), gpu),
    lambda problem, gpu: TERMS.verdict(_hardest(problem), gpu),
    _run_apart,
    lambda problem, tiles: TERMS.family(_hardest(problem), tiles),
)


def _kernel(problem: Problem[Nest]) -> Kernel[Nest, Any, Gpu]:
    nest = problem.spec
    if nest.is_gather or nest.old:
        return SCATTER if nest.old else GATHER
    return straight.KERNEL if straight.serves(problem) else _APART if PART in nest.output else TERMS


def _run(problem: Problem[Nest], tiles: Any, launcher: Launcher, *given: Any) -> jax.Array:
    problem, operands = wrapped_first(problem, given)
    return _kernel(problem).run(problem, tiles, launcher, *operands)


KERNEL: Kernel[Nest, Any, Gpu] = Kernel(
    lambda problem, gpu: _kernel(problem).tilings(problem, gpu),
    lambda problem, gpu: _kernel(problem).verdict(problem, gpu),
    _run,
    lambda problem, tiles: _kernel(problem).family(problem, tiles),
)
