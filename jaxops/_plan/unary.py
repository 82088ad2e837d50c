"""The steps of an einsum that touch one array."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.arrays import Labelled, align
from jaxops._core.backend import backends_for
from jaxops._core.options import Options
from jaxops._core.primitive import OPERATIONS, bind
from jaxops._core.sharding import is_sharded
from jaxops._ir.contraction import Unary
from jaxops._ir.labels import Term, distinct
from jaxops._ops.dense.unary import in_lax, on_diagonal, unary_p

# Unless a backend is named, a smaller array stays with JAX's own operations.
LEAST_ELEMENTS = 2**16


def _takes_primitive(array: Any, spec: Unary, options: Options) -> bool:
    are_floats = all(jnp.issubdtype(dtype, jnp.inexact) for dtype in (array.dtype, spec.dtype))
    if spec.term == spec.output or not are_floats or jax.typeof(array).weak_type:
        return False
    if spec.unsplittable and is_sharded([array]):
        return False
    if options.backend == "auto":
        return isinstance(array.size, int) and array.size >= LEAST_ELEMENTS
    return options.backend in backends_for(OPERATIONS[unary_p])


def keep_only(
    value: Labelled, needed: Collection[str], order: Term, dtype: Any, options: Options
) -> Labelled:
    """Take the diagonal of each repeated label, and sum the labels not `needed` for a result of `dtype`.

    The labels that are left come in `order`.
    """
    array, term = value
    kept, wide = tuple(label for label in distinct(order) if label in needed), array.dtype
    if len(kept) < len(set(term)):
        with jax.numpy_dtype_promotion("standard"):
            is_narrow = array.dtype.itemsize < 2 and dtype != jnp.bool_
            wide = dtype if is_narrow else jnp.promote_types(array.dtype, dtype)
    spec = Unary(term, kept, jnp.dtype(wide))
    if _takes_primitive(array, spec, options):
        return Labelled(bind(unary_p, [array], spec, options), kept)
    return Labelled(in_lax(spec, array), kept)


def spread_to(value: Labelled, output: Term, fill: Any = None) -> jax.Array:
    """Lay `value` out as `output`, with `fill` or zeros off the diagonal of each repeated label."""
    array = align(value.array, value.term, distinct(output))
    if not (repeats := [axis for axis, label in enumerate(output) if output.index(label) != axis]):
        return array
    shape = [array.shape[distinct(output).index(label)] for label in output]
    fill = jnp.zeros_like(array, shape=()) if fill is None else fill
    return jnp.where(on_diagonal(output, shape), lax.expand_dims(array, repeats), fill)
