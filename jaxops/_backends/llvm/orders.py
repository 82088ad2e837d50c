"""Leave out the orders of one-hots that the program would have to compute or check.

The kernels' own sort is quicker than either, and XLA then drops that work.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jaxops._core.backend import Kernel
from jaxops._core.devices import Cpu
from jaxops._core.operation import Problem
from jaxops._ir.nest import Nest


def _without(problem: Problem[Nest], operands: Sequence[Any] = ()) -> tuple[Problem[Nest], list[Any]]:
    nest = problem.spec
    orders = nest.unpack(range(len(nest.inputs)))[2]
    if not (dropped := problem.computed.intersection(orders)):
        return problem, list(operands)
    indices = (
        x._replace(sorted_along=None, order=None) if at in dropped else x
        for x, at in zip(nest.indices, orders)
    )
    rest = dataclasses.replace(
        problem,
        spec=dataclasses.replace(nest, indices=tuple(indices)),
        operands=tuple(x for at, x in enumerate(problem.operands) if at not in dropped),
        computed=problem.computed - dropped,
    )
    return rest, [x for at, x in enumerate(operands) if at not in dropped]


def with_stored_orders(kernel: Kernel[Nest, Any, Cpu]) -> Kernel[Nest, Any, Cpu]:
    def run(problem: Problem[Nest], work: Any, launch: Any, *given: Any) -> jax.Array:
        rest, operands = _without(problem, given)
        return kernel.run(rest, work, launch, *operands)

    return Kernel(
        lambda problem, cpu: kernel.tilings(_without(problem)[0], cpu),
        lambda problem, cpu: kernel.verdict(_without(problem)[0], cpu),
        run,
    )
