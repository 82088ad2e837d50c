"""The primitives `jaxops_gather` and `jaxops_scatter`, which transpose into each other."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from jaxops._core.arrays import Labelled, align, cast, cotangent_dtype, sum_to
from jaxops._core.backend import FALLBACK
from jaxops._core.operation import NEST, Operation
from jaxops._core.options import Options
from jaxops._core.primitive import batch_by_label, bind, define_primitive
from jaxops._core.sharding import cotangent_sharding, in_agreement, placed_as, restricted_sharding
from jaxops._ir.addressing import Addressing
from jaxops._ir.labels import Label, Term
from jaxops._ir.nest import Nest, Old
from jaxops._ir.reductions import ADD, MAX, MUL, UPDATE, Reduction
from jaxops._ops.index.keys import clamped, is_inside, wrapped
from jaxops._ops.index.shards import join_shards
from jaxops._ops.tangents import no_tangent

gather_p = define_primitive(Operation("gather", NEST))
scatter_p = define_primitive(
    Operation(
        "scatter",
        NEST,
        xla_runs_per_shard=True,  # XLA's partitioner would gather the shards into an unsharded x
        across_shards=join_shards,
    )
)


@dataclasses.dataclass(frozen=True)
class Places:
    """The places that some index arrays address, to be read and written."""

    addressing: Addressing
    indices: Sequence[Any]
    # By default XLA does the work, since it fuses with what is around it and works on an automatic mesh.
    options: Options = Options(FALLBACK)  # noqa: RUF009  (it is immutable)
    order: Any = None  # for one array of indices, the entry at each rank of its stable sort
    unwrapped: Sequence[Any] = ()  # any arrays that were wrapped to make the indices, as a kernel can itself

    @classmethod
    def of(
        cls, nest: Nest, operands: Sequence[Any], options: Options, addressing: Addressing | None = None
    ) -> "Places":
        """Those of the array that a nest gathers from or scatters to."""
        _, given, orders = nest.unpack(operands)
        indices = [wrapped(x, index.classes) if index.wraps else x for x, index in zip(given, nest.indices)]
        # vmap leaves an order for each member, which says nothing of all of them together.
        is_whole = any(index.order == index.sorted_along == index.term for index in nest.indices)
        order, wraps = orders[0] if is_whole else None, any(index.wraps for index in nest.indices)
        return cls(addressing or nest.addressing, indices, options, order, given if wraps else ())

    def _operands(self) -> tuple[list[Any], dict[str, Any]]:
        """Those that follow the data, and what a nest must know of them."""
        known = {"wraps": bool(self.unwrapped), "has_order": self.order is not None}
        return [*(self.unwrapped or self.indices), *[self.order] * known["has_order"]], known

    def sizes(self, x: Any) -> dict[Label, Any]:
        return self.addressing.sizes(x, self.indices)

    def inside(self, x: Any) -> jax.Array:
        """Which entries are not padding, laid out along what is read."""
        return is_inside(self.addressing, x.shape, self.indices, self.addressing.read)

    def clamped(self, x: Any) -> "Places":
        return Places(*clamped(self.addressing, x.shape, self.indices))

    def spread(self, x: Any, updates: Any, term: Term) -> jax.Array:
        """In the shape of what is read."""
        read, sizes = self.addressing.read, self.sizes(x)
        return jnp.broadcast_to(align(updates, term, read), [sizes[label] for label in read])

    def read(self, x: Any, fill: bytes | None = None, out_sharding: Any = None) -> jax.Array:
        (indices, known), like = self._operands(), jax.typeof(x)
        nest = Nest.gather(self.addressing, like, fill, **known)
        return bind(gather_p, (x, *indices), nest, self.options, out_sharding, like.weak_type)

    def scatter(
        self, x: Any, updates: Any, term: Term, reduction: Reduction, old: Old
    ) -> tuple[Nest, list[Any]]:
        """The nest of a write, and its operands."""
        indices, known = self._operands()
        nest = Nest.scatter(
            self.addressing, jax.typeof(x), term, jax.typeof(updates).dtype, reduction, old, **known
        )
        return nest, [x, updates, *indices]

    def write(
        self,
        x: Any,
        updates: Any,
        term: Term,
        reduction: Reduction,
        out_sharding: Any = None,
        old: Old = Old.COMBINED,
    ) -> jax.Array:
        nest, operands = self.scatter(x, updates, term, reduction, old)
        return bind(scatter_p, operands, nest, self.options, out_sharding, jax.typeof(x).weak_type)

    def agreeing(
        self, updates: Labelled, placed: Any = None, alike: bool = False
    ) -> tuple["Places", Labelled]:
        """Shard the indices and updates to meet what is read from an x sharded as `placed`."""
        addressing = self.addressing
        values = [updates, *map(Labelled, self.indices, addressing.indices)]
        leader = restricted_sharding(placed, addressing.x, addressing.read)
        array, *indices = in_agreement(values, leader, addressing.read, alike)
        unwrapped = self.unwrapped if all(map(operator.is_, indices, self.indices)) else ()
        return dataclasses.replace(self, indices=indices, unwrapped=unwrapped), Labelled(array, updates.term)

    def total(self, like: Any, updates: Any, term: Term, dtype: Any) -> jax.Array:
        """The sum of the updates at each place of an array with the shape and sharding of the type `like`."""
        placed = cotangent_sharding(like)
        zeros = jnp.zeros(like.shape, dtype, out_sharding=placed)
        return self.write(zeros, updates, term, ADD, placed, old=Old.BLANK)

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
        entries, sizes = narrow.addressing.read, narrow.sizes(like)
        shape = [sizes[label] for label in entries]
        positions = lax.iota(jnp.int32, math.prod(shape)).reshape(shape)
        last = narrow.write(jnp.full(like.shape, -1, jnp.int32), positions, entries, MAX)
        return align(narrow.read(last) == positions, entries, self.addressing.read)


def _gather_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, spec: Nest, **params: Any) -> Any:
    result = bind(gather_p, primals, spec, **params)
    if type(tangents[0]) is ad.Zero:
        return result, no_tangent(result)
    return result, bind(gather_p, (tangents[0], *primals[1:]), dataclasses.replace(spec, fill=None), **params)


def _gather_transpose(cotangent: Any, x: Any, *indices: Any, spec: Nest, options: Options, **_: Any) -> Any:
    if type(cotangent) is ad.Zero:
        return [None] * (1 + len(indices))
    places, dtype = Places.of(spec, (x, *indices), options), cotangent_dtype(x.aval, cotangent)
    total = places.total(x.aval, cotangent, spec.output, dtype)
    return [total, *[None] * len(indices)]


# "add" and "update" are linear in x and the updates together. An update's cotangent is read from its
# place, if it counted there; x keeps its cotangent wherever its value survived.
# "mul" is linear in x alone, and where no indices repeat its landing places are linear in the updates.
def _scatter_transpose(
    cotangent: Any, x: Any, updates: Any, *indices: Any, spec: Nest, options: Options, **_: Any
) -> Any:
    cotangents: list[Any] = [None] * (2 + len(indices))
    of_x, of_updates = map(ad.is_undefined_primal, (x, updates))
    scales = (
        spec.reduction is MUL
        and spec.reads_old
        and (not of_updates or (spec.addressing.is_unique and not of_x))
    )
    if not (spec.reduction.is_linear or scales):
        raise TypeError(f'scatter with reduction="{spec.reduction}" is not linear, so it has no transpose')
    if type(cotangent) is ad.Zero:
        return cotangents
    addressing = spec.addressing
    places = Places.of(spec, (x, updates, *indices), options)
    if of_x:
        if scales:
            kept = places.write(cotangent, updates, spec.factors[0], MUL)
        elif spec.reduction is ADD and spec.old is not Old.REPLACED:
            kept = cotangent
        else:
            kept = places.write(cotangent, jnp.zeros((), cotangent.dtype), (), UPDATE)
        cotangents[0] = placed_as(kept, cotangent_sharding(x.aval))
    if of_updates:
        placed = cotangent_sharding(updates.aval)
        each = places.read(
            cotangent * x if scales else cotangent,
            out_sharding=restricted_sharding(placed, spec.factors[0], addressing.read)
            if len(spec.factors[0]) == len(addressing.read)
            else None,
        )
        if spec.reduction is UPDATE and not addressing.is_unique:
            each = jnp.where(places.winners(jax.typeof(cotangent)), each, 0)
        total = cast(sum_to(each, addressing.read, spec.factors[0]), cotangent_dtype(updates.aval, cotangent))
        cotangents[1] = placed_as(total, placed)
    return cotangents


ad.primitive_jvps[gather_p] = _gather_jvp
ad.primitive_transposes[gather_p] = _gather_transpose
batching.fancy_primitive_batchers[gather_p] = functools.partial(batch_by_label, gather_p)
ad.primitive_transposes[scatter_p] = _scatter_transpose
batching.fancy_primitive_batchers[scatter_p] = functools.partial(batch_by_label, scatter_p)
