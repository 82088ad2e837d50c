"""What autoray, and so cotengra, finds as the backend "jaxops": our contractions, and else jax.numpy.

autoray rewrites the start of every module name that begins with "jax", so it imports "jax.numpyops".
Answering to that name needs no import of autoray.
"""

import sys
from typing import Any

import jax.numpy as jnp

from jaxops._api.einsum.api import einsum, matmul
from jaxops._api.einsum.by_axes import tensordot, transpose

__all__ = ["einsum", "matmul", "tensordot", "transpose"]


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(jnp, name)


sys.modules.setdefault("jax.numpyops", sys.modules[__name__])
