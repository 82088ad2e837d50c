"""Small facts about arrays and dtypes that every operation needs."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._ir.labels import Term
from jaxops._ir.types import accumulator_dtype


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


def are_fixed(sizes: Iterable[Any]) -> bool:
    """Whether none is symbolic."""
    return all(isinstance(size, int) for size in sizes)
