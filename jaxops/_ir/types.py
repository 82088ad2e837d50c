"""The types of arrays and of their arithmetic."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

Precision = tuple[lax.Precision, lax.Precision] | lax.DotAlgorithm | lax.DotAlgorithmPreset
DEFAULT_PRECISION = (lax.Precision.DEFAULT, lax.Precision.DEFAULT)


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


def types_of(arrays: Iterable[Any]) -> tuple[ArrayType, ...]:
    return tuple(ArrayType(array.shape, array.dtype) for array in arrays)


def accumulator_dtype(dtype: Any) -> np.dtype:
    """The dtype in which sums of `dtype` are formed: floats of under 32 bits widen."""
    dtype = jnp.dtype(dtype)
    return np.dtype("float32") if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def arithmetic_dtype(result: Any, *operands: Any) -> np.dtype:
    """That of the terms: a result of floats takes the widest of all the floats, and any other its own."""
    if not jnp.issubdtype(result, jnp.inexact):
        return jnp.dtype(result)
    return np.result_type(
        *(accumulator_dtype(x) for x in (result, *operands) if jnp.issubdtype(x, jnp.inexact))
    )
