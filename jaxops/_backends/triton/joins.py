"""A join on a GPU: XLA finds the tuples a chunk at a time, and a kernel reduces each chunk's terms."""

import functools
from typing import Any

import jax

from jaxops._backends.triton.launch import Launcher
from jaxops._backends.triton.nest import KERNEL as NESTS
from jaxops._backends.xla.joins import ChunkedJoin
from jaxops._core.backend import Kernel
from jaxops._core.devices import Gpu
from jaxops._core.operation import Problem
from jaxops._ir.nest import Nest


def _run(problem: Problem[Nest], tiles: Any, launcher: Launcher, *operands: Any) -> jax.Array:
    chunked = ChunkedJoin(problem)
    return chunked.run(functools.partial(NESTS.run, chunked.part, tiles, launcher), *operands)


KERNEL: Kernel[Nest, Any, Gpu] = Kernel(
    lambda problem, gpu: NESTS.tilings(ChunkedJoin(problem).part, gpu),
    lambda problem, gpu: NESTS.verdict(ChunkedJoin(problem).part, gpu),
    _run,
    lambda problem, tiles: NESTS.family(ChunkedJoin(problem).part, tiles),
)
