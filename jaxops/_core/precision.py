"""JAX's `precision` argument, and what it asks of a kernel's matrix units."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._core.devices import Gpu
from jaxops._ir.types import Precision

_Preset = lax.DotAlgorithmPreset


def resolve_precision(precision: Any) -> Precision:
    """One hashable form of `precision`, with `jax.default_matmul_precision` filled in."""
    if precision is None:
        precision = jax.config.jax_default_matmul_precision or lax.Precision.DEFAULT
    if isinstance(precision, lax.DotAlgorithm | _Preset):
        return precision
    if isinstance(precision, str) and precision in _Preset.__members__:
        return _Preset.__members__[precision]
    try:
        lhs, rhs = precision if isinstance(precision, tuple | list) else (precision, precision)
        return lax.Precision(lhs), lax.Precision(rhs)
    except (ValueError, TypeError):
        raise ValueError(
            'precision must be None, "default", "high", "highest", a jax.lax.Precision, a pair of those, '
            f"or a dot algorithm, not {precision!r}"
        ) from None


class Arithmetic(NamedTuple):
    """How a kernel multiplies: the dtype of the factors, and for float32 "ieee", "tf32" or "tf32x3"."""

    dtype: np.dtype
    mode: str = "ieee"

    @property
    def on_tensor_cores(self) -> bool:
        return self.dtype != jnp.float32 or self.mode != "ieee"

    def __str__(self) -> str:
        return str(self.dtype) if self.mode == "ieee" else self.mode

    def rate(self, gpu: Gpu) -> float:
        """Peak operations a second of a matrix product."""
        if self.dtype.itemsize != 4:
            return gpu.half_flops if self.dtype.itemsize == 2 else gpu.double_flops
        return {"ieee": gpu.single_flops, "tf32": gpu.half_flops / 2, "tf32x3": gpu.half_flops / 6}[self.mode]


_ALGORITHMS = {
    _Preset.F16_F16_F32: Arithmetic(jnp.dtype("float16")),
    _Preset.BF16_BF16_F32: Arithmetic(jnp.dtype("bfloat16")),
    _Preset.TF32_TF32_F32: Arithmetic(jnp.dtype("float32"), "tf32"),
    _Preset.TF32_TF32_F32_X3: Arithmetic(jnp.dtype("float32"), "tf32x3"),
    _Preset.F32_F32_F32: Arithmetic(jnp.dtype("float32")),
    _Preset.F64_F64_F64: Arithmetic(jnp.dtype("float64")),
}


def kernel_arithmetic(precision: Precision, dtypes: list[np.dtype], result: np.dtype) -> Arithmetic | str:
    """The arithmetic that honours `precision` on floats of `dtypes`, or why a kernel has none."""
    if not isinstance(precision, tuple) and precision != _Preset.DEFAULT:
        known = isinstance(precision, _Preset) and _ALGORITHMS.get(precision)
        return known or f"the dot algorithm {precision} is not implemented"
    if any(dtype == jnp.float64 for dtype in (*dtypes, result)):
        return Arithmetic(jnp.dtype("float64"))
    if len(set(dtypes)) == 1 and dtypes[0].itemsize == 2:
        return Arithmetic(dtypes[0])
    exact = isinstance(precision, tuple) and lax.Precision.HIGHEST in precision
    return Arithmetic(jnp.dtype("float32"), "ieee" if exact else "tf32")
