"""What depends on the versions installed."""

import importlib.metadata
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
from jax._src.ad_checkpoint import remat_p

# Importing `jax.extend` would load Pallas.
if TYPE_CHECKING:
    from jax.extend.core import Primitive
else:
    Primitive = type(jax.lax.add_p)

__all__ = [
    "Primitive",
    "bind_equation",
    "installed_version",
    "mosaic_interpreter_state",
    "producer_of",
    "remat_p",
]


def installed_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def mosaic_interpreter_state() -> ModuleType:
    """No public name clears Mosaic GPU's interpreter after a fault, or reads jax 0.11's verdict on races."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    return gpu_callbacks


def bind_equation(equation: Any, operands: Sequence[Any]) -> Sequence[Any]:
    """The results of an equation of a jaxpr, on other operands."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def producer_of(value: Any) -> tuple[str, Any] | None:
    """For a value in a program that is being traced, the name of the primitive that made it and its operands.

    An argument or a constant has the name "". Any other value, such as one of an eager call, gives None.
    """
    while isinstance(value, jax.core.Tracer):
        if hasattr(type(value), "parent"):
            equation: Any = value.parent
            return (equation.primitive.name, equation.in_tracers) if equation else ("", ())
        value = getattr(value, "primal", getattr(value, "val", None))  # under grad, jet or vmap
    return None
