"""A backend's one kernel for nests, from that for joins and that for the rest."""

from typing import Any

from jaxops._core.backend import DeviceT, Kernel
from jaxops._core.operation import Problem
from jaxops._ir.join import is_join
from jaxops._ir.nest import Nest


def with_joins(
    others: Kernel[Nest, Any, DeviceT], joins: Kernel[Nest, Any, DeviceT]
) -> Kernel[Nest, Any, DeviceT]:
    def kernel(problem: Problem[Nest]) -> Kernel[Nest, Any, DeviceT]:
        return joins if is_join(problem.spec.indices) else others

    return Kernel(
        lambda problem, device: kernel(problem).tilings(problem, device),
        lambda problem, device: kernel(problem).verdict(problem, device),
        lambda problem, tiles, *arguments: kernel(problem).run(problem, tiles, *arguments),
        lambda problem, tiles: kernel(problem).family(problem, tiles),
    )
