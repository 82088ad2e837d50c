"""Scale a contraction and add to it in jax.lax, where no kernel has."""

from typing import Any

import jax

from jaxops._core.arrays import align, cast
from jaxops._ir.contraction import Contraction


def apply_epilogue(spec: Contraction, total: Any, alpha: Any, beta: Any, addend: Any) -> jax.Array:
    if alpha is not None:
        total = alpha * total
    if spec.addend is not None:
        total = total + beta * cast(align(addend, spec.addend, spec.output), total.dtype)
    return cast(total, spec.dtype)
