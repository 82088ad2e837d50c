"""The primitives `jaxops_gather` and `jaxops_scatter`, which transpose into each other."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from jaxops._core.arrays import Labelled, align, cast, cotangent_dtype, sum_to
from jaxops._core.labels import Term, fresh_label, with_label
from jaxops._core.operation import Operation
from jaxops._core.options import Options
from jaxops._core.primitive import bind, define_primitive
from jaxops._core.reductions import ADD, MAX, MUL, UPDATE, Reduction
from jaxops._core.sharding import batched_sharding, cotangent_sharding, in_agreement, restricted_sharding
from jaxops._ops.index.shards import scatter_across
from jaxops._ops.index.spec import Addressing, Gather, Scatter

gather_p = define_primitive(Operation("gather"))
scatter_p = define_primitive(
    Operation(
        "scatter",
        xla_runs_per_shard=True,  # XLA's partitioner would gather the shards into an unsharded x
        across_shards=scatter_across,
    )
)


@dataclasses.dataclass(frozen=True)
class Places:
    """The places that some index arrays address, to be read and written."""

    addressing: Addressing
    indices: Sequence[Any]
    options: Options

    def read(self, x: Any, fill: bytes | None = None, out_sharding: Any = None) -> jax.Array:
        spec, weak_type = Gather(self.addressing, fill), jax.typeof(x).weak_type
        return bind(gather_p, (x, *self.indices), spec, self.options, out_sharding, weak_type)

    def write(
        self, x: Any, updates: Any, term: Term, reduction: Reduction, out_sharding: Any = None, **flags: bool
    ) -> jax.Array:
        spec, weak_type = Scatter(self.addressing, term, reduction, **flags), jax.typeof(x).weak_type
        return bind(scatter_p, (x, updates, *self.indices), spec, self.options, out_sharding, weak_type)

    def agreeing(
        self, updates: Labelled, placed: Any = None, alike: bool = False
    ) -> tuple["Places", Labelled]:
        """Shard the indices and updates to meet what is read from an x sharded as `placed`."""
        addressing = self.addressing
        values = [updates, *map(Labelled, self.indices, addressing.indices)]
        leader = restricted_sharding(placed, addressing.x, addressing.read)
        array, *indices = in_agreement(values, leader, addressing.read, alike)
        return dataclasses.replace(self, indices=indices), Labelled(array, updates.term)

    def total(self, like: Any, updates: Any, term: Term, dtype: Any) -> jax.Array:
        """The sum of the updates at each place of an array with the shape and sharding of the type `like`."""
        placed = cotangent_sharding(like)
        zeros = jnp.zeros(like.shape, dtype, out_sharding=placed)
        return self.write(zeros, updates, term, ADD, placed, blank=True)

    def without(self, labels: Sequence[str], like: Any) -> tuple["Places", Any]:
        """The same places with some window labels left out, and the type of x without them."""
        narrow = self.addressing.without(labels)
        shape = tuple(size for label, size in zip(self.addressing.x, like.shape) if label in narrow.x)
        placed = restricted_sharding(like.sharding, self.addressing.x, narrow.x)
        return dataclasses.replace(self, addressing=narrow), like.update(shape=shape, sharding=placed)

    def counts(self, like: Any) -> jax.Array:
        """How many entries land on each place of x, with axes of size 1 where that cannot vary."""
        narrow, like = self.without(
            [label for label in self.addressing.window if label in self.addressing.x], like
        )
        return align(narrow.total(like, jnp.int32(1), (), jnp.int32), narrow.addressing.x, self.addressing.x)

    def winners(self, like: Any) -> jax.Array:
        """Whether each entry is the last to address its place, laid out along what is read."""
        narrow, like = self.without(self.addressing.window, like)
        entries, sizes = narrow.addressing.read, narrow.addressing.sizes(like, self.indices)
        shape = [sizes[label] for label in entries]
        positions = lax.iota(jnp.int32, math.prod(shape)).reshape(shape)
        last = narrow.write(jnp.full(like.shape, -1, jnp.int32), positions, entries, MAX)
        return align(narrow.read(last) == positions, entries, self.addressing.read)


def _gather_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, spec: Gather, **params: Any) -> Any:
    result = bind(gather_p, primals, spec, **params)
    if type(tangents[0]) is ad.Zero:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, bind(gather_p, (tangents[0], *primals[1:]), Gather(spec.addressing), **params)


def _gather_transpose(cotangent: Any, x: Any, *indices: Any, spec: Gather, options: Options, **_: Any) -> Any:
    if type(cotangent) is ad.Zero:
        return [None] * (1 + len(indices))
    places, dtype = Places(spec.addressing, indices, options), cotangent_dtype(x.aval, cotangent)
    total = places.total(x.aval, cotangent, spec.output, dtype)
    return [total, *[None] * len(indices)]


def _gather_batch(
    axis_data: Any,
    operands: Sequence[Any],
    axes: Sequence[Any],
    *,
    spec: Gather,
    out_sharding: Any,
    **params: Any,
) -> Any:
    if all(axis is None for axis in axes):
        return bind(gather_p, operands, spec, out_sharding=out_sharding, **params), None
    label = fresh_label("vmap", *spec.inputs)
    spec = Gather(spec.addressing.mapped(label, axes[0], axes[1:]), spec.fill)
    return bind(gather_p, operands, spec, out_sharding=batched_sharding(out_sharding, axis_data), **params), 0


# "add" and "update" are linear in x and the updates together. An update's cotangent is read from its
# place, if it counted there; x keeps its cotangent wherever its value survived.
# "mul" is linear in x alone, and where no indices repeat its landing places are linear in the updates.
def _scatter_transpose(
    cotangent: Any, x: Any, updates: Any, *indices: Any, spec: Scatter, options: Options, **_: Any
) -> Any:
    cotangents: list[Any] = [None] * (2 + len(indices))
    of_x, of_updates = map(ad.is_undefined_primal, (x, updates))
    scales = (
        spec.reduction is MUL
        and spec.reads_x
        and (not of_updates or (spec.addressing.is_unique and not of_x))
    )
    if not (spec.reduction.is_linear or scales):
        raise TypeError(f'scatter with reduction="{spec.reduction}" is not linear, so it has no transpose')
    if type(cotangent) is ad.Zero:
        return cotangents
    addressing = spec.addressing
    places = Places(addressing, indices, options)
    if of_x:
        if scales:
            kept = places.write(cotangent, updates, spec.updates, MUL)
        elif spec.reduction is ADD and spec.include_self:
            kept = cotangent
        else:
            kept = places.write(cotangent, jnp.zeros((), cotangent.dtype), (), UPDATE)
        placed = cotangent_sharding(x.aval)
        cotangents[0] = jax.reshard(kept, placed) if placed else kept
    if of_updates:
        placed = cotangent_sharding(updates.aval)
        each = places.read(
            cotangent * x if scales else cotangent,
            out_sharding=restricted_sharding(placed, spec.updates, addressing.read)
            if len(spec.updates) == len(addressing.read)
            else None,
        )
        if spec.reduction is UPDATE and not addressing.is_unique:
            each = jnp.where(places.winners(jax.typeof(cotangent)), each, 0)
        total = cast(sum_to(each, addressing.read, spec.updates), cotangent_dtype(updates.aval, cotangent))
        cotangents[1] = jax.reshard(total, placed) if placed else total
    return cotangents


def _scatter_batch(
    axis_data: Any,
    operands: Sequence[Any],
    axes: Sequence[Any],
    *,
    spec: Scatter,
    out_sharding: Any,
    **params: Any,
) -> Any:
    if all(axis is None for axis in axes):
        return bind(scatter_p, operands, spec, out_sharding=out_sharding, **params), None
    # Every member of the batch writes to an x of its own.
    x = batching.bdim_at_front(operands[0], axes[0], axis_data.size, axis_data.explicit_mesh_axis)
    label = fresh_label("vmap", *spec.inputs)
    addressing = spec.addressing.mapped(label, 0, axes[2:])
    spec = dataclasses.replace(spec, addressing=addressing, updates=with_label(spec.updates, axes[1], label))
    placed = batched_sharding(out_sharding, axis_data)
    return bind(scatter_p, (x, *operands[1:]), spec, out_sharding=placed, **params), 0


ad.primitive_jvps[gather_p] = _gather_jvp
ad.primitive_transposes[gather_p] = _gather_transpose
batching.fancy_primitive_batchers[gather_p] = _gather_batch
ad.primitive_transposes[scatter_p] = _scatter_transpose
batching.fancy_primitive_batchers[scatter_p] = _scatter_batch
