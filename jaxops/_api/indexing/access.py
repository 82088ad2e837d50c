"""Read or write a selection: what every spelling of indexing does once it is parsed."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._api.indexing.bounds import apply_mode, check_mode, raise_if_outside
from jaxops._api.indexing.fill import checked_fill
from jaxops._api.indexing.touched import reduce_touched
from jaxops._api.indexing.updates import python_integer_for, updates_for
from jaxops._api.indexing.windows import Block
from jaxops._api.indices import narrowed
from jaxops._core.arrays import (
    Labelled,
    align,
    as_operand,
    broadcasts_to,
    drop_broadcast_axes,
    with_weak_type,
)
from jaxops._core.options import Options, check_flag, current_options
from jaxops._core.producers import jit_inline
from jaxops._core.sharding import (
    as_named_sharding,
    in_agreement,
    placed_as,
    restricted_sharding,
    shard_counts,
)
from jaxops._ir.addressing import Addressing, Slice
from jaxops._ir.labels import Term
from jaxops._ir.reductions import ADD, EXP, MAX, MEAN, MIN, MUL, UPDATE, Reduction
from jaxops._ops.index.primitive import Places

REDUCTIONS = {reduction.name: reduction for reduction in (UPDATE, ADD, MUL, MEAN, MIN, MAX)}
REDUCTIONS |= {"sum": ADD, "logsumexp": EXP}


class Settings(TypedDict, total=False):
    mode: str | jax.lax.GatherScatterMode | None
    wrap_negative_indices: bool
    indices_are_sorted: bool
    unique_indices: bool
    deterministic: bool | None
    out_sharding: Any


class ReadSettings(Settings, total=False):
    fill_value: ArrayLike | None


class WriteSettings(Settings, total=False):
    include_self: bool


def check_keywords(caller: str, settings: dict[str, Any], known: Any) -> None:
    if unknown := settings.keys() - known.__optional_keys__:
        names = ", ".join(sorted(known.__optional_keys__))
        raise TypeError(f"{caller} has no keyword {min(unknown)!r}; it takes {names}")


class Selection(NamedTuple):
    """Index arrays, which may have axes of size 1 that broadcast, and what they address.

    `shown` labels what the caller reads: `addressing.read`, and any new axes of size 1.
    """

    caller: str
    addressing: Addressing
    indices: Sequence[Any]
    shown: Term
    order: Any = None  # that of a prepared one-hot, whose indices are the only ones
    block: Block | None = None  # the part of x that is addressed, if not all


@dataclasses.dataclass(frozen=True)
class CheckedSelection:
    """A checked selection, less its arrays."""

    caller: str
    addressing: Addressing
    shown: Term
    mode: str
    wrap: bool
    options: Options
    out_sharding: Any

    def places(self, x: Any, indices: Sequence[Any]) -> tuple[Places, dict[str, Any]]:
        """The places addressed in an array like x, and the size of each label. An order may end `indices`."""
        addressing = self.addressing
        sizes = addressing.sizes(x, ())
        for term, array in zip(addressing.indices, indices):
            sizes |= {label: size for label, size in zip(term, array.shape) if sizes.get(label, 1) == 1}
        arrays = zip(map(jnp.asarray, indices), addressing.indices)
        given = [drop_broadcast_axes(Labelled(*pair), sizes) for pair in arrays]
        moded = [
            apply_mode(array, x.shape[addressing.picks.index(number)], self.mode, self.wrap)
            for number, (array, _) in enumerate(given)
        ]
        unwrapped = [array for array, _ in given if self.wrap and self.mode != "clip"]
        addressing = dataclasses.replace(addressing, indices=tuple(index.term for index in given))
        order = next(iter(indices[len(given) :]), None)
        return Places(addressing, moded, self.options, order, unwrapped), sizes


def check_selection(
    selection: Selection,
    x: Any,
    mode: Any = "fill",
    wrap_negative_indices: bool = True,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    deterministic: bool | None = None,
    out_sharding: Any = None,
    reads: bool = False,
) -> tuple[CheckedSelection, list[Any]]:
    caller, addressing = selection.caller, selection.addressing
    mode, wrap = check_mode(mode, caller), check_flag("wrap_negative_indices", wrap_negative_indices)
    if jax.dtypes.issubdtype(getattr(x, "dtype", type(x)), jax.dtypes.prng_key):
        raise TypeError(f"{caller}: PRNG keys are not numbers; pass jax.random.key_data(keys)")
    added = sum(label.startswith("new") for label in addressing.x)  # for True and False in a key
    indices = []
    for number, array in enumerate(selection.indices):
        size, axis = np.shape(x)[addressing.picks.index(number)], addressing.picks.index(number) - added
        if mode == "raise":
            array = raise_if_outside(array, caller, axis, size, wrap)
        # Nothing is read from an empty axis, so a check at run time would be dropped as unused.
        if size == 0 and mode != "fill" and all(other.size for other in selection.indices):
            raise IndexError(f'{caller}: axis {axis} is empty, so mode="{mode}" has no place to use')
        indices.append(narrowed(array, size, caller))
    # Clamping can make distinct indices equal, and can break the order of tuples.
    is_sorted = check_flag("indices_are_sorted", indices_are_sorted) and (mode != "clip" or len(indices) == 1)
    is_unique = check_flag("unique_indices", unique_indices) and mode != "clip"
    is_unique |= addressing.is_unique or not addressing.entries
    # A write drops what breaks its promise, so its derivatives must know that entry for padding.
    in_bounds = mode != "fill" and (reads or mode != "promise_in_bounds")
    addressing = dataclasses.replace(
        addressing, in_bounds=in_bounds, is_sorted=is_sorted, is_unique=is_unique
    )
    placed = as_named_sharding(out_sharding, [x, *indices])
    request = CheckedSelection(
        caller, addressing, selection.shown, mode, wrap, current_options(deterministic), placed
    )
    return request, indices if selection.order is None else [*indices, selection.order]


def _read_block(caller: str, places: Places, x: jax.Array, fill: bytes | None, placed: Any) -> jax.Array:
    """With no entries to walk, slices are left to JAX: XLA's gather would need a start for each step."""
    addressing, like = places.addressing, jax.typeof(x)
    later = {
        pick.label: (label, pick.key)
        for label, pick in zip(addressing.x, addressing.picks)
        if isinstance(pick, Slice) and (pick.step != 1 or not places.indices)
    }
    if places.indices and not later:
        return places.read(x, fill, placed)
    axes = [later.get(label, (label, slice(None))) for label in addressing.read]
    whole, key = tuple(label for label, _ in axes), tuple(part for _, part in axes)
    if places.indices:
        picks = tuple(None if label in whole else pick for label, pick in zip(addressing.x, addressing.picks))
        unsliced = dataclasses.replace(addressing, picks=picks, read=whole)
        x = dataclasses.replace(places, addressing=unsliced).read(x, fill)
    sizes, counts = places.sizes(like), shard_counts(addressing.read, jax.typeof(x).sharding)
    if not (uneven := [label for label, count in counts.items() if sizes[label] % count]):
        return x[key]
    if placed is None:
        size, count = sizes[uneven[0]], counts[uneven[0]]
        raise ValueError(f"{caller}: a slice of {size} cannot stay split {count} ways; pass out_sharding")
    with jax.sharding.use_abstract_mesh(placed.mesh):
        return jax.sharding.auto_axes(lambda x: x[key], axes=placed.mesh.explicit_axes, out_sharding=placed)(
            x
        )


@jit_inline(static=2)
def _read(
    request: CheckedSelection,
    fill: bytes | None,
    x: Any,
    indices: Sequence[Any],
    traced_fill: Any,
    block: Block | None,
) -> jax.Array:
    x = block.cut_from(jnp.asarray(x)) if block else jnp.asarray(x)
    places, _ = request.places(x, indices)
    term = places.addressing.read
    placed = restricted_sharding(request.out_sharding, request.shown, term)
    values = (
        places.read(x, fill, placed)
        if places.addressing.entries
        else _read_block(request.caller, places, x, fill, placed)
    )
    if traced_fill is not None:
        inside = places.inside(x)
        labels = tuple(label if size != 1 else "" for label, size in zip(term, inside.shape))
        _, inside = in_agreement([Labelled(values, term), Labelled(inside, labels)])
        values = jnp.where(inside, values, traced_fill)
    if block and block.fits is not None:
        outside = traced_fill if fill is None else np.frombuffer(fill, x.dtype)[0]
        values = with_weak_type(block.where_it_fits(values, outside), jax.typeof(x).weak_type)
    return placed_as(align(values, term, request.shown), request.out_sharding)


def read(selection: Selection, x: Any, fill_value: Any = None, **settings: Any) -> jax.Array:
    check_keywords(selection.caller, settings, ReadSettings)
    x = as_operand(x, "x")
    request, indices = check_selection(selection, x, **settings, reads=True)
    fill, traced_fill = checked_fill(selection.caller, fill_value, jax.dtypes.result_type(x))
    return _read(request, fill, x, indices, traced_fill, selection.block)


@jit_inline(static=3)
def _write(
    request: CheckedSelection,
    reduction: Reduction,
    include_self: bool,
    x: Any,
    indices: Sequence[Any],
    updates: Any,
    block: Block | None,
) -> jax.Array:
    whole, updates, shown = jnp.asarray(x), jnp.asarray(updates), request.shown
    x = block.cut_from(whole) if block else whole
    places, sizes = request.places(x, indices)
    shape = tuple(sizes.get(label, 1) for label in shown)
    if updates.ndim > len(shown) and set(updates.shape[: updates.ndim - len(shown)]) == {1}:
        updates = updates.reshape(updates.shape[updates.ndim - len(shown) :])
    if not broadcasts_to(updates.shape, shape):
        raise ValueError(
            f"{request.caller}: updates of shape {updates.shape} do not broadcast to {shape}, "
            f"the shape that these indices select from x of shape {whole.shape}"
        )
    updates = updates_for(request.caller, updates, x.dtype, reduction)
    labelled = drop_broadcast_axes(Labelled(updates, shown[len(shown) - updates.ndim :]), sizes)
    result = reduce_touched(places, x, labelled, reduction, request.out_sharding, include_self)
    return block.put_into(whole, result) if block else result


def write(
    selection: Selection,
    x: Any,
    updates: Any,
    name: str | Reduction,
    include_self: bool = True,
    **settings: Any,
) -> jax.Array:
    caller, x = selection.caller, as_operand(x, "x")
    check_keywords(caller, settings, WriteSettings)
    if not isinstance(reduction := REDUCTIONS.get(name) if isinstance(name, str) else name, Reduction):
        raise ValueError(
            f"{caller}: reduction must be one of {', '.join(map(repr, REDUCTIONS))}, not {name!r}"
        )
    if reduction.compares and jnp.iscomplexobj(x):
        raise TypeError(f'{caller}: complex numbers have no order, so no "{name}"')
    if reduction is EXP and not jnp.issubdtype(dtype := jax.dtypes.result_type(x), jnp.floating):
        raise TypeError(f'{caller}: "logsumexp" needs an x of floats, not {dtype}')
    request, indices = check_selection(selection, x, **settings)
    updates = as_operand(updates, f"{caller}: updates")
    include_self = check_flag("include_self", include_self)
    if type(updates) is int:
        updates = python_integer_for(caller, updates, jax.dtypes.result_type(x), reduction, include_self)
    return _write(request, reduction, include_self, x, indices, updates, selection.block)
