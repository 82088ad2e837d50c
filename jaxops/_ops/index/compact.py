"""Make a scatter of few entries cost what they touch: take their rows out, reduce there, and put them back.

`jaxops_take_out` gives x and the rows, and `jaxops_put_back` writes the rows into that x. Nothing else may
use the x between them, so its rows count as absent, and each primitive is the other's transpose. A cotangent
is then updated in place too. That of a plain gather and overwrite would be a sum of two whole arrays.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, mlir

from jaxops._compat.versions import Primitive
from jaxops._core.arrays import align
from jaxops._core.sharding import is_sharded
from jaxops._ir.addressing import Addressing
from jaxops._ir.labels import fresh_label, volume
from jaxops._ir.reductions import UPDATE
from jaxops._ops.index.addressed import bind, define, split
from jaxops._ops.index.keys import PADDING, KeySpace, is_inside, sort_keys
from jaxops._ops.index.primitive import Places

# Costs in elements of a pass over x: of the extra steps, of sorting an entry, and of moving an element twice.
FIXED_COST, ENTRY_COST, ELEMENT_COST = 1 << 13, 256, 8
MOST_COMPARED = 64  # up to here, comparing all pairs takes fewer steps than a sort


def are_few(addressing: Addressing, x: Any, indices: Sequence[Any]) -> bool:
    sizes = addressing.sizes(x, indices)
    if not all(isinstance(size, int) and size for size in sizes.values()):
        return False
    sorting = 0 if addressing.is_unique else ENTRY_COST * volume(addressing.entries, sizes)
    cost = FIXED_COST + sorting + ELEMENT_COST * volume(addressing.read, sizes)
    return cost <= x.size and KeySpace(addressing, sizes).is_representable


def has_few_entries(places: Places, x: Any, updates: Any) -> bool:
    return are_few(places.addressing, x, places.indices) and not is_sharded([x, updates, *places.indices])


@functools.partial(jax.checkpoint, prevent_cse=False)  # jet cannot sort, but skips a checkpoint of integers
def _first_with_key(keys: jax.Array) -> jax.Array:
    """For each key, where the first equal one is."""
    if keys.size <= MOST_COMPARED:
        return lax.argmax(keys[:, None] == keys, 1, jnp.int32)
    ordered, origin = sort_keys(keys)
    starts = lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1), lax.iota(jnp.int32, keys.size), 0))
    return jnp.zeros_like(origin).at[origin].set(origin[starts], unique_indices=True)


@dataclasses.dataclass(frozen=True)
class Compact:
    """A row for each entry. All the entries of one place meet in the row of the first."""

    outer: Places  # in x, of those first entries; the others are padding. A kernel may visit every place
    inner: Places  # among the rows, of every entry

    @classmethod
    def of(cls, places: Places, x: Any) -> "Compact":
        addressing, indices = places.addressing, places.indices
        entries, window, sizes = addressing.entries, addressing.window, addressing.sizes(x, indices)
        shape = [sizes[label] for label in entries]
        slots = own = lax.iota(jnp.int32, volume(entries, sizes)).reshape(shape)
        if not addressing.is_unique:
            slots = _first_with_key(KeySpace(addressing, sizes).keys(indices, entries)).reshape(shape)
        checked = dataclasses.replace(addressing, in_bounds=False)
        slots = jnp.where(is_inside(checked, x.shape, indices, entries), slots, PADDING)
        terms, arrays = addressing.indices, list(indices)
        if arrays:
            arrays[0] = jnp.where(slots == own, align(arrays[0], terms[0], entries), PADDING)
            terms = (entries, *terms[1:])
        outer = Addressing(addressing.x, addressing.picks, terms, (*entries, *window), is_unique=True)
        rows = (fresh_label("slot", addressing.x, addressing.read), *window)
        picks = (0, *[None] * len(window))
        inner = Addressing(rows, picks, (entries,), addressing.read, is_unique=addressing.is_unique)
        return cls(Places(outer, arrays), Places(inner, [slots], places.options))

    def take_out(self, x: Any) -> tuple[jax.Array, jax.Array]:
        x, rows = bind(take_out_p, x, *self.outer.indices, addressing=self.outer.addressing)
        return x, rows.reshape(-1, *rows.shape[self.inner.indices[0].ndim :])

    def put_back(self, x: Any, rows: Any) -> jax.Array:
        rows = rows.reshape((*self.inner.indices[0].shape, *rows.shape[1:]))
        return bind(put_back_p, x, rows, *self.outer.indices, addressing=self.outer.addressing)[0]


def _take_out(x: Any, *indices: Any, addressing: Addressing) -> list[jax.Array]:
    # Fused into a later reader, the gather would outlive the write, and XLA would copy x.
    return [x, lax.optimization_barrier(Places(addressing, indices).read(x))]


def _put_back(x: Any, rows: Any, *indices: Any, addressing: Addressing) -> list[jax.Array]:
    return [Places(addressing, indices).write(x, rows, addressing.read, UPDATE)]


def _jvp(primitive: Primitive, primals: Sequence[Any], tangents: Sequence[Any], *, addressing: Any) -> Any:
    moving, indices = map(ad.instantiate_zeros, split(tangents, addressing)[0]), split(primals, addressing)[1]
    return tuple(bind(primitive, *x, addressing=addressing) for x in (primals, (*moving, *indices)))


def _transpose(other: Primitive, cotangents: Sequence[Any], *operands: Any, addressing: Any) -> Any:
    data, indices = split(operands, addressing)
    results = bind(other, *map(ad.instantiate_zeros, cotangents), *indices, addressing=addressing)
    wanted = (x if ad.is_undefined_primal(own) else None for x, own in zip(results, data))
    return [*wanted, *[None] * len(indices)]


def _define(name: str, function: Any) -> Primitive:
    def types(*avals: Any, addressing: Addressing) -> Any:
        return jax.make_jaxpr(functools.partial(function, addressing=addressing))(*avals).out_avals

    primitive = define(name, types, mlir.lower_fun(function))
    ad.primitive_jvps[primitive] = functools.partial(_jvp, primitive)
    return primitive


take_out_p, put_back_p = _define("jaxops_take_out", _take_out), _define("jaxops_put_back", _put_back)
ad.primitive_transposes[take_out_p] = functools.partial(_transpose, put_back_p)
ad.primitive_transposes[put_back_p] = functools.partial(_transpose, take_out_p)
