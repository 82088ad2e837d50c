"""Small facts about arrays and dtypes that every operation needs."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._core.labels import Term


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


def as_operand(value: Any, name: str) -> Any:
    """`value` as something that jit accepts, without moving it to a device."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "OSUmM" or value.dtype.char in "gG":
            raise TypeError(f"{name} has dtype {value.dtype}, which JAX lacks; convert it with .astype")
        return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))
    if isinstance(value, jax.Array | bool | int | float | complex):
        return value
    if convert := getattr(value, "__jax_array__", None):
        return convert()
    advice = "; convert it with jnp.asarray" if isinstance(value, list | tuple) else ""
    raise TypeError(f"{name} must be an array or a scalar, not {type(value).__name__}{advice}")


def accumulator_dtype(dtype: Any) -> np.dtype:
    """The dtype in which sums of `dtype` are formed: floats of under 32 bits widen."""
    dtype = jnp.dtype(dtype)
    return np.dtype("float32") if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def cotangent_dtype(aval: Any, cotangent: Any) -> np.dtype:
    """As in JAX, moving and adding integers transposes to integers, though their type says float0."""
    return cotangent.dtype if aval.dtype == jax.dtypes.float0 else aval.dtype


def cast(array: Any, dtype: Any) -> jax.Array:
    """Convert, keeping a weak type where nothing changes, and the real part where `dtype` is real."""
    if array.dtype == dtype:
        return array
    if jnp.iscomplexobj(array) and not jnp.issubdtype(dtype, jnp.complexfloating):
        array = array.real
    return lax.convert_element_type(array, dtype)


def with_weak_type(array: jax.Array, weak_type: bool) -> jax.Array:
    if jax.typeof(array).weak_type == weak_type:
        return array
    return lax.convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=weak_type, sharding=None)


def align(array: Any, term: Term, to: Term) -> jax.Array:
    """Lay `array` out along the labels `to`, with an axis of size 1 for each that it lacks."""
    order = [term.index(label) for label in to if label in term]
    missing = [axis for axis, label in enumerate(to) if label not in term]
    return lax.expand_dims(lax.transpose(array, order), missing)


class Labelled(NamedTuple):
    array: Any
    term: Term


def drop_broadcast_axes(value: Labelled, sizes: dict[str, Any]) -> Labelled:
    """An axis of size 1 under a longer label, or under none in `sizes`, is as if it were not there."""
    dropped = [axis for axis, label in enumerate(value.term) if value.array.shape[axis] != sizes.get(label)]
    term = tuple(label for axis, label in enumerate(value.term) if axis not in dropped)
    return Labelled(lax.squeeze(value.array, dropped), term)


def sum_to(array: Any, term: Term, to: Term) -> jax.Array:
    """The transpose of broadcasting an array labelled `to` out to `term`."""
    summed = [axis for axis, label in enumerate(term) if label not in to]
    total = lax.reduce_sum(cast(array, accumulator_dtype(array.dtype)), summed) if summed else array
    return align(total, tuple(label for label in term if label in to), to)


def broadcasts_to(shape: tuple[Any, ...], to: tuple[Any, ...]) -> bool:
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in zip(shape[::-1], to[::-1]))


def ceil_div(count: Any, size: int) -> Any:
    return -(-count // size)


def ceil_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
