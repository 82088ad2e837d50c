"""`at(x)[key]`, with every method of `x.at[key]`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._api.indexing.access import ReadSettings, Settings, WriteSettings, check_keywords
from jaxops._api.indexing.bounds import check_mode
from jaxops._api.indexing.numpy_style import getitem, setitem
from jaxops._api.indexing.updates import updates_for
from jaxops._core.arrays import as_operand, cast, with_weak_type
from jaxops._core.sharding import as_named_sharding
from jaxops._ir.reductions import MUL
from jaxops._ir.types import accumulator_dtype
from jaxops._ops.index.bits import replaced
from jaxops._ops.index.factors import is_normal, power_of_two

_STRATEGIES = ("auto", "gather", "static_slice", "dynamic_slice")


def _as_values(values: Any) -> Any:
    return jnp.asarray(values) if isinstance(values, list | tuple) else as_operand(values, "at: values")


def _quotient(x: jax.Array, values: jax.Array, into: Callable[..., jax.Array]) -> jax.Array:
    """x over a product that may be out of range where the quotient is not. A rough logarithm scales it."""
    values, wide = cast(values, accumulator_dtype(values.dtype)), accumulator_dtype(x.dtype)
    info = jnp.finfo(wide)
    bits = into(jnp.zeros_like(x, info.dtype), jnp.log2(abs(jax.lax.stop_gradient(values))), "add")
    is_finite, margin = jnp.isfinite(bits), info.maxexp // 4
    shift = jnp.where(is_finite, jnp.clip(bits, -margin, margin) - bits, 0)
    scale = cast(power_of_two(jnp.clip(shift, info.minexp, info.maxexp - 1), wide), wide)
    divisor = into(scale, values, "mul")
    # Past the reach of any scale it must still be finite and not 0, for an x that is 0 or infinite.
    bound = cast(jnp.where(bits > 0, info.max, info.tiny), wide)
    bound = bound if jnp.iscomplexobj(x) else jnp.where(jnp.signbit(divisor), -bound, bound)
    quotient = cast(x, wide) / jnp.where(is_finite & ~is_normal(divisor), bound, divisor)
    return with_weak_type(
        cast(jnp.where(shift == 0, quotient, quotient * scale), x.dtype), jax.typeof(x).weak_type
    )


@dataclasses.dataclass(frozen=True, eq=False)
class IndexedArray:
    """`at(x)[key]`. Each method is `getitem` or `setitem` with a reduction, and takes their keywords."""

    x: ArrayLike
    key: Any

    def _reduce(self, values: Any, reduction: str, settings: Any) -> jax.Array:
        return setitem(self.x, self.key, _as_values(values), reduction, **settings)

    def _operand(self, settings: Any) -> jax.Array:
        """x, sharded as the result will be."""
        x = jnp.asarray(as_operand(self.x, "at: x"))
        placed = as_named_sharding(settings.get("out_sharding"), [x])
        return jax.reshard(x, placed) if placed else x

    def _into(self, start: jax.Array, values: Any, reduction: str, settings: Any) -> jax.Array:
        return IndexedArray(start, self.key)._reduce(values, reduction, settings)

    def _where_touched(self, x: jax.Array, result: jax.Array, settings: Any) -> jax.Array:
        """Even dividing by 1 changes the bits of a subnormal."""
        return replaced(x, result, self._into(jnp.zeros_like(x, bool), True, "update", settings))

    def get(self, *, strategy: Any = "auto", **settings: Unpack[ReadSettings]) -> jax.Array:
        """`strategy` tells JAX which of its primitives to use. It has no effect here."""
        if getattr(strategy, "value", strategy) not in _STRATEGIES:
            raise ValueError(f"at: strategy must be one of {', '.join(_STRATEGIES)}, not {strategy!r}")
        return getitem(self.x, self.key, **settings)

    def set(self, values: ArrayLike, **settings: Unpack[WriteSettings]) -> jax.Array:
        return self._reduce(values, "update", settings)

    def add(self, values: ArrayLike, **settings: Unpack[WriteSettings]) -> jax.Array:
        return self._reduce(values, "add", settings)

    def subtract(self, values: ArrayLike, **settings: Unpack[WriteSettings]) -> jax.Array:
        given: Any = _as_values(values)
        if (dtype := jax.dtypes.result_type(as_operand(self.x, "at: x"))) == jnp.bool_:
            raise TypeError("at: booleans cannot be subtracted from; convert x with .astype")
        if isinstance(given, int | float | complex):
            return self.add(-given, **settings)
        if not jnp.issubdtype(given.dtype, jnp.inexact):  # its own dtype may not hold the negative
            given = cast(given, accumulator_dtype(dtype))
        return self.add(jnp.negative(given), **settings)

    def multiply(self, values: ArrayLike, **settings: Unpack[WriteSettings]) -> jax.Array:
        return self._reduce(values, "mul", settings)

    mul = multiply

    def divide(self, values: ArrayLike, **settings: Unpack[Settings]) -> jax.Array:
        """True division, by the product of the values where indices repeat. Integers become floats."""
        check_keywords("divide", dict(settings), Settings)
        x, values = self._operand(settings), _as_values(values)
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return x / self._into(jnp.ones_like(x), values, "mul", settings)
        values = updates_for(
            "at", jnp.asarray(float(values) if type(values) is int else values), x.dtype, MUL
        )
        return self._where_touched(
            x, _quotient(x, values, functools.partial(self._into, settings=settings)), settings
        )

    def power(self, values: ArrayLike, **settings: Unpack[Settings]) -> jax.Array:
        """Where indices repeat, the exponent is the product of the values."""
        check_keywords("power", dict(settings), Settings)
        x = self._operand(settings)
        return self._where_touched(
            x, jnp.power(x, self._into(jnp.ones_like(x), values, "mul", settings)), settings
        )

    def min(self, values: ArrayLike, **settings: Unpack[WriteSettings]) -> jax.Array:
        return self._reduce(values, "min", settings)

    def max(self, values: ArrayLike, **settings: Unpack[WriteSettings]) -> jax.Array:
        return self._reduce(values, "max", settings)

    def mean(self, values: ArrayLike, **settings: Unpack[WriteSettings]) -> jax.Array:
        return self._reduce(values, "mean", settings)

    def apply(self, func: Callable[[Any], Any], **settings: Unpack[Settings]) -> jax.Array:
        """Apply a function of scalars once for each time that an element is indexed.

        No kernel can hold a user's function, so JAX's own scatter does it, and it has no derivative.
        """
        check_keywords("apply", dict(settings), Settings)
        x = jnp.asarray(as_operand(self.x, "at: x"))
        if check_mode(settings.get("mode"), "at") == "promise_in_bounds":  # a read would clamp a stray index
            settings["mode"] = "fill"
        positions = getitem(jnp.arange(x.size).reshape(x.shape), self.key, fill_value=-1, **settings)
        flat = x.ravel().at[positions].apply(func, mode="drop", wrap_negative_indices=False)
        return flat.reshape(x.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class at:
    """`at(x)[key].add(v)` and its like: `getitem` and `setitem`, spelled as `x.at[key]` is.

    >>> print(jaxops.at(jnp.zeros(3))[[0, 0]].add(1.0))
    [2. 0. 0.]
    """

    x: ArrayLike
    __iter__ = None  # else Python would iterate for ever through __getitem__

    def __getitem__(self, key: Any) -> IndexedArray:
        return IndexedArray(self.x, key)
