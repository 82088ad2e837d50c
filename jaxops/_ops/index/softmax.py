"""The primitive `jaxops_softmax`: each entry's weight, from the maximum and the sum of its place.

It is the second half of a softmax. Its derivative is that of the whole, so the state counts as a constant.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from jaxops._core.arrays import align, cast
from jaxops._core.operation import NEST, Operation
from jaxops._core.primitive import batch_by_label, bind, define_primitive
from jaxops._ir.nest import Nest, Old
from jaxops._ir.reductions import ADD
from jaxops._ops.index.exponentials import finite_below
from jaxops._ops.index.primitive import Places
from jaxops._ops.scores import softmax_weights
from jaxops._ops.tangents import no_tangent

softmax_p = define_primitive(Operation("softmax", NEST, xla_runs_per_shard=True))


def softmax_of(places: Places, values: Any, highest: Any, total: Any) -> jax.Array:
    """exp(value - highest) / total, or 0 for padding and where `highest` is -inf."""
    has_order, body = places.order is not None, softmax_weights(highest.dtype)
    nest = Nest.softmax(places.addressing, highest, values.dtype, body, has_order)
    state = finite_below(highest), jnp.where(highest == -jnp.inf, 1, total)
    return bind(
        softmax_p, (values, *state, *places.indices, *[places.order] * has_order), nest, places.options
    )


# dy = y * (dx - the segment's sum of y * dx), which needs no second exponential.
def _softmax_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, spec: Nest, **params: Any) -> Any:
    values, shift, *rest = primals
    y = bind(softmax_p, (values, shift, *rest), dataclasses.replace(spec, dtype=shift.dtype), **params)
    result = cast(y, spec.dtype)
    if type(tangents[0]) is ad.Zero:
        return result, no_tangent(result)
    places = Places.of(spec, primals, params["options"], spec.place(spec.factors[1]))
    # Where y is 0, not even a NaN passes, in either direction.
    moves = jnp.where(y == 0, 0, align(cast(tangents[0], y.dtype), spec.factors[0], spec.output))
    mean = places.write(jnp.zeros(shift.shape, y.dtype), y * moves, spec.output, ADD, old=Old.BLANK)
    centred = moves + places.read(-mean)  # a gradient then negates the segments, and not every entry
    return result, cast(jnp.where(y == 0, 0, y * centred), spec.dtype)


ad.primitive_jvps[softmax_p] = _softmax_jvp
batching.fancy_primitive_batchers[softmax_p] = functools.partial(batch_by_label, softmax_p)
