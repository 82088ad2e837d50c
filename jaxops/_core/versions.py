"""What depends on the versions installed."""

import importlib.metadata
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax

# Importing `jax.extend` would load Pallas.
if TYPE_CHECKING:
    from jax.extend.core import Primitive
else:
    Primitive = type(jax.lax.add_p)

__all__ = ["INLINE", "Primitive", "installed_version", "mosaic_interpreter_state"]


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
