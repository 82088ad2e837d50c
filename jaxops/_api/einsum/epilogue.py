"""`alpha`, `addend` and `beta`, as the last dense step of an einsum takes them."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops._core.arrays import Labelled, accumulator_dtype, cast
from jaxops._ops.dense.spec import Contraction


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """alpha * product + beta * addend in `dtype`. None stands for an alpha of 1 and for no addend."""

    alpha: Any
    beta: Any
    addend: Labelled | None
    dtype: np.dtype

    def added_to(self, spec: Contraction) -> Contraction:
        addend = None if self.addend is None else self.addend.term
        return dataclasses.replace(spec, dtype=self.dtype, scaled=self.alpha is not None, addend=addend)

    def operands(self) -> list[Any]:
        wide = accumulator_dtype(self.dtype)
        operands = [] if self.alpha is None else [cast(self.alpha, wide)]
        if self.addend is not None:
            beta = jnp.ones((), wide) if self.beta is None else cast(self.beta, wide)
            inexact = jnp.issubdtype(self.addend.array.dtype, jnp.inexact)
            operands += [beta, self.addend.array if inexact else cast(self.addend.array, self.dtype)]
        return operands
