"""The primitive `jaxops_softmax`: each entry's weight, from the maximum and the sum of its place.

It is the second half of a softmax. Its derivative is that of the whole, so the state counts as a constant.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from jaxops._core.arrays import ArrayType, accumulator_dtype, align, cast
from jaxops._core.labels import Label, Term, fresh_label, label_sizes, show, with_label
from jaxops._core.operation import Operation
from jaxops._core.primitive import bind, define_primitive
from jaxops._core.reductions import ADD
from jaxops._core.sharding import batched_sharding
from jaxops._ops.index.primitive import Places
from jaxops._ops.index.spec import PAIR, Addressing

softmax_p = define_primitive(Operation("softmax", xla_runs_per_shard=True, is_optional=True))


@dataclasses.dataclass(frozen=True)
class Softmax:
    """exp(value - m) / s, or 0 for padding and where m is -inf.

    The operands are m and s, stacked along a leading axis, then the values, then the indices.
    """

    addressing: Addressing
    values: Term

    @property
    def inputs(self) -> tuple[Term, ...]:
        return ((PAIR, *self.addressing.x), self.values, *self.addressing.indices)

    @property
    def output(self) -> Term:
        return self.addressing.read

    @property
    def unsplittable(self) -> frozenset[Label]:
        return self.addressing.picked.union([PAIR])

    @property
    def own_sizes(self) -> dict[Label, int]:
        return {}

    def result(self, operands: Sequence[Any]) -> ArrayType:
        sizes = label_sizes(self.inputs, operands)
        return ArrayType(tuple(sizes[label] for label in self.output), operands[1].dtype)

    def __str__(self) -> str:
        return f"{show(self.output)} against {self.addressing}"


# dy = y * (dx - the segment's sum of y * dx), which needs no second exponential.
def _softmax_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, spec: Softmax, **params: Any) -> Any:
    state, values, *indices = primals
    y = bind(softmax_p, (state, cast(values, accumulator_dtype(values.dtype)), *indices), spec, **params)
    result = cast(y, values.dtype)
    if type(tangents[1]) is ad.Zero:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    places = Places(spec.addressing, indices, params["options"])
    # Where y is 0, not even a NaN passes, in either direction.
    moves = jnp.where(y == 0, 0, align(cast(tangents[1], y.dtype), spec.values, spec.output))
    mean = places.write(jnp.zeros(state.shape[1:], y.dtype), y * moves, spec.output, ADD, blank=True)
    centred = moves + places.read(-mean)  # a gradient then negates the segments, and not every entry
    return result, cast(jnp.where(y == 0, 0, y * centred), values.dtype)


def _softmax_batch(
    axis_data: Any,
    operands: Sequence[Any],
    axes: Sequence[Any],
    *,
    spec: Softmax,
    out_sharding: Any,
    **params: Any,
) -> Any:
    if all(axis is None for axis in axes):
        return bind(softmax_p, operands, spec, out_sharding=out_sharding, **params), None
    label = fresh_label("vmap", *spec.inputs)
    state = operands[0] if axes[0] is None else jnp.moveaxis(operands[0], axes[0], 1)
    addressing = spec.addressing.mapped(label, None if axes[0] is None else 0, axes[2:])
    spec = Softmax(addressing, with_label(spec.values, axes[1], label))
    placed = batched_sharding(out_sharding, axis_data)
    return bind(softmax_p, (state, *operands[1:]), spec, out_sharding=placed, **params), 0


ad.primitive_jvps[softmax_p] = _softmax_jvp
batching.fancy_primitive_batchers[softmax_p] = _softmax_batch
