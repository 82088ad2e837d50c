"""`alpha`, `addend` and `beta`: inside an einsum's last dense step, or after it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxops._core.arrays import Labelled, cast
from jaxops._core.sharding import in_agreement, infer_sharding
from jaxops._ir.contraction import Contraction
from jaxops._ir.types import accumulator_dtype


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


def _truncated_sum(floats: jax.Array, integers: jax.Array) -> jax.Array:
    """Towards zero. The integers stay out of floats, which might not hold them."""
    dtype = integers.dtype
    whole = cast(cast(abs(floats), f"uint{max(8 * dtype.itemsize, 32)}"), dtype)
    total, fraction = integers + jnp.where(floats < 0, -whole, whole), floats - jnp.trunc(floats)
    return total - cast((total > 0) & (fraction < 0), dtype) + cast((total < 0) & (fraction > 0), dtype)


def scale_and_add(product: Any, alpha: Any, beta: Any, addend: Any, dtype: np.dtype) -> jax.Array:
    wide = working_dtype(dtype, [product])
    total = cast(product, wide)
    if alpha is not None:
        total = cast(alpha, wide) * total
    if addend is None:
        return cast(total, dtype)
    own = dtype if jnp.issubdtype(dtype, jnp.integer) else wide
    addend = jax.lax.broadcast_to_rank(cast(addend, own), total.ndim)
    addend = addend if beta is None else cast(beta, own) * addend
    return cast(total + addend, dtype) if own == wide else _truncated_sum(total, addend)


def sharded_for(out_sharding: NamedSharding | None, product: Any, addend: Any) -> list[Any]:
    """Labelled by position, since the output may repeat a label."""
    axes = tuple(map(str, range(product.ndim)))
    own = tuple(
        axis if size != 1 else "" for axis, size in zip(axes[len(axes) - addend.ndim :], addend.shape)
    )
    if out_sharding is None:  # raises if they disagree
        infer_sharding("einsum", [axes, own], axes, [jax.typeof(product), jax.typeof(addend)])
    return in_agreement([Labelled(product, axes), Labelled(addend, own)], out_sharding, axes)


def working_dtype(dtype: np.dtype, dense: Sequence[Any]) -> np.dtype:
    """That of every sum and step before the result's. It holds the operands' floats, whatever `dtype` is."""
    floats = [x.dtype for x in dense if jnp.issubdtype(x.dtype, jnp.inexact)]
    if jnp.issubdtype(dtype, jnp.inexact):  # a weak type has given way to it
        floats = [x.dtype for x in dense if x.dtype in floats and not jax.typeof(x).weak_type]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*map(accumulator_dtype, (dtype, *floats)))
