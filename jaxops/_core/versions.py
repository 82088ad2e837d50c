"""What depends on the versions installed."""

import importlib.metadata
import traceback
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax

# Importing `jax.extend` would load Pallas.
if TYPE_CHECKING:
    from jax.extend.core import Primitive
else:
    Primitive = type(jax.lax.add_p)

__all__ = ["INLINE", "Primitive", "equations_being_lowered", "installed_version", "mosaic_interpreter_state"]


def installed_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def mosaic_interpreter_state() -> ModuleType:
    """No public name clears Mosaic GPU's interpreter after a fault, or reads jax 0.11's verdict on races."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    return gpu_callbacks


# Inline while tracing, so that a primitive sits beside what makes its operands. From 0.11, True waits longer.
INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


def equations_being_lowered(primitive: Primitive) -> list[tuple[Any, Any]]:
    """Each jaxpr around a lowering rule of `primitive`, outermost first, with its current equation.

    JAX tells a rule nothing of what uses its result, so this reads the callers' frames. It only guides the
    choice of a backend, and is empty if they are not as expected.
    """
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "jaxpr_subcomp")
    nest: list[Any] = [(frame.f_locals.get("jaxpr"), frame.f_locals.get("eqn")) for frame in frames][::-1]
    is_whole = nest and all(
        hasattr(jaxpr, "eqns") and hasattr(equation, "outvars") for jaxpr, equation in nest
    )
    return nest if is_whole and nest[-1][1].primitive is primitive else []
