"""JAX's `Primitive` class, reached without importing `jax.extend`, which loads Pallas."""

from typing import TYPE_CHECKING

import jax

if TYPE_CHECKING:
    from jax.extend.core import Primitive
else:
    Primitive = type(jax.lax.add_p)

__all__ = ["Primitive"]
