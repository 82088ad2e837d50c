"""Give a nest to the kernels for its pattern: those that move stored rows, or those that compute terms."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._backends.common.wrapping import wrapped_first
from jaxops._backends.triton.launch import Launcher
from jaxops._backends.triton.rows.backend import GATHER, SCATTER
from jaxops._backends.triton.sparse.backend import KERNEL as TERMS
from jaxops._core.backend import Kernel
from jaxops._core.devices import Gpu
from jaxops._core.operation import Problem
from jaxops._ir.nest import PART, Nest


def _kernel(problem: Problem[Nest]) -> Kernel[Nest, Any, Gpu]:
    return GATHER if problem.spec.is_gather else SCATTER if problem.spec.old else TERMS


def _first(problem: Problem[Nest]) -> Problem[Nest]:
    return dataclasses.replace(problem, spec=problem.spec.apart[0])


def _run(problem: Problem[Nest], tiles: Any, launcher: Launcher, *given: Any) -> jax.Array:
    if PART in (nest := problem.spec).output:
        parts = (_run(dataclasses.replace(problem, spec=x), tiles, launcher, *given) for x in nest.apart)
        return jnp.stack(list(parts), nest.output.index(PART))
    problem, operands = wrapped_first(problem, given)
    return _kernel(problem).run(problem, tiles, launcher, *operands)


KERNEL: Kernel[Nest, Any, Gpu] = Kernel(
    lambda problem, gpu: _kernel(problem).tilings(_first(problem), gpu),
    lambda problem, gpu: _kernel(problem).verdict(_first(problem), gpu),
    _run,
    lambda problem, tiles: _kernel(problem).family(_first(problem), tiles),
)
