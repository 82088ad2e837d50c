"""How much of each 32-byte sector that a kernel touches it uses, from the interpreter's addresses."""

import collections
import contextlib
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._backends.triton.launch import TRITON_LOCK, Launch
from jaxops._core.backend import BACKENDS
from jaxops._core.devices import SECTOR_BYTES, named_target
from jaxops._tools.explain import Site, sites, trace

SAMPLED_PROGRAMS = 8
SAMPLED_STEPS = 8


def _sample(numbers: range, most: int) -> list[int]:
    """The first, the last and some between. Random, as even spacing can meet only edge tiles."""
    if len(numbers) <= most:
        return list(numbers)
    return [numbers[0], *sorted(random.Random(0).sample(numbers[1:-1], most - 2)), numbers[-1]]


def _sampled_range(*bounds: Any) -> list[int]:
    """Stands in for a kernel's `range`, so that a long loop ends soon and its stores are still seen."""
    known = (bound.handle.data.item() if hasattr(bound, "handle") else bound for bound in bounds)
    return _sample(range(*known), SAMPLED_STEPS)


def _launches(site: Site) -> list[tuple[Launch, Sequence[Any]]]:
    """Each launch that a site makes, with the types of its inputs."""
    problem, choice = site.decision.problem, site.decision.choice
    captured = []

    def capture(launch: Launch, inputs: Sequence[Any]) -> list[jax.Array | None]:
        captured.append((launch, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)))
        return [output and jnp.zeros(*output) for output in launch.outputs]

    run = BACKENDS[choice.backend].kernels[site.operation.work].run
    types = (jax.ShapeDtypeStruct(*operand) for operand in problem.operands)
    jax.eval_shape(lambda *operands: run(problem, choice.tiles, capture, *operands), *types)
    return captured


def launch_sector_use(launch: Launch, inputs: Sequence[Any]) -> dict[str, float]:
    """Bytes used over bytes touched, for each argument that a sample of the launch's programs reaches."""
    from jaxops._backends.triton.interpret import run_programs

    # The system maps zeros lazily, so full-size buffers cost only the pages that are written.
    arguments = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), launch.arguments(inputs, launch.results))
    used: collections.Counter[str] = collections.Counter()
    touched: collections.Counter[str] = collections.Counter()

    def observe(_access: str, name: str, buffer: np.ndarray, elements: np.ndarray) -> None:
        offsets = np.unique(elements) * buffer.itemsize
        starts = np.unique(offsets // SECTOR_BYTES) * SECTOR_BYTES
        used[name] += offsets.size * buffer.itemsize
        # No kernel could use what lies past a buffer's end, as it does after a scalar.
        touched[name] += int(np.minimum(SECTOR_BYTES, buffer.nbytes - starts).sum())

    functions = (x.fn for x in (launch.kernel, *launch.constants.values()) if hasattr(x, "fn"))
    with TRITON_LOCK, contextlib.ExitStack() as stack:
        for module in {sys.modules[function.__module__] for function in functions}:
            stack.enter_context(mock.patch.object(module, "range", _sampled_range, create=True))
        run_programs(launch, arguments, _sample(range(launch.programs), SAMPLED_PROGRAMS), observe)
    return {name: used[name] / touched[name] for name in sorted(used)}


def sector_use(fn: Callable[..., Any], *args: Any, gpu: str = "H100") -> dict[str, float]:
    """For each argument of the Triton kernels in `fn(*args)`, the share of touched sectors' bytes in use.

    Each load or store of a tile counts alone, so no cache is assumed. The worst launch is reported,
    and the result is empty where no kernel runs. `args` need only shapes and dtypes: kernels see zeros.
    So it is empty too where a kernel reads its work from a table of pieces, which zeros do not make.
    """
    found = sites(*trace(fn, args), named_target(gpu))
    launches = [
        pair for site in found if site.decision.choice.backend == "triton" for pair in _launches(site)
    ]
    if any("pieces" in launch.kernel.arg_names for launch, _ in launches):
        return {}
    worst: dict[str, float] = {}
    for launch, inputs in launches:
        for name, share in launch_sector_use(launch, inputs).items():
            worst[name] = min(share, worst.get(name, 1.0))
    return worst
