"""`at(x)[key]`, with every method of `x.at[key]`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._api.indexing.access import ReadSettings, Settings, WriteSettings, check_keywords
from jaxops._api.indexing.bounds import check_mode
from jaxops._api.indexing.by_products import DIVIDE, POWER
from jaxops._api.indexing.numpy_style import getitem, setitem
from jaxops._core.arrays import as_operand, cast
from jaxops._core.sharding import as_named_sharding, placed_as
from jaxops._ir.types import accumulator_dtype

_STRATEGIES = ("auto", "gather", "static_slice", "dynamic_slice")


def _as_values(values: Any) -> Any:
    return jnp.asarray(values) if isinstance(values, list | tuple) else as_operand(values, "at: values")


@dataclasses.dataclass(frozen=True, eq=False)
class IndexedArray:
    """`at(x)[key]`. Each method is `getitem` or `setitem` with a reduction, and takes their keywords."""

    x: ArrayLike
    key: Any

    def _reduce(self, values: Any, reduction: Any, settings: Any) -> jax.Array:
        return setitem(self.x, self.key, _as_values(values), reduction, **settings)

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
        x = jnp.asarray(as_operand(self.x, "at: x"))
        if jnp.issubdtype(x.dtype, jnp.inexact):
            return self._reduce(values, DIVIDE, settings)
        x = placed_as(x, as_named_sharding(settings.get("out_sharding"), [x]))
        return x / at(jnp.ones_like(x))[self.key].mul(values, **settings)

    def power(self, values: ArrayLike, **settings: Unpack[Settings]) -> jax.Array:
        """Where indices repeat, the exponent is the product of the values."""
        check_keywords("power", dict(settings), Settings)
        x = jnp.asarray(as_operand(self.x, "at: x"))
        base = cast(x, jnp.int32) if x.dtype == jnp.bool_ else x  # as in jnp.power
        return at(base)[self.key]._reduce(values, POWER, settings)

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
