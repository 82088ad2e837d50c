"""Gather and scatter in jax.lax."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._backends.xla.hot_places import add_apart, has_hot_place, watches_for_hot_places
from jaxops._backends.xla.long_sums import (
    LONGEST_BUCKET,
    empty_bucket,
    is_empty,
    plus_where_filled,
    scatter_bucket_length,
)
from jaxops._backends.xla.ordered_scatter import ordered_scatter
from jaxops._backends.xla.windows import Windows
from jaxops._core.arrays import align, are_fixed, cast, ceil_div
from jaxops._core.operation import Problem
from jaxops._ir.addressing import PAIR, Addressing, Slice
from jaxops._ir.labels import Term, volume
from jaxops._ir.nest import Nest, Old
from jaxops._ir.reductions import ADD, EXP, MAX, MIN, UPDATE, Reduction
from jaxops._ir.types import accumulator_dtype
from jaxops._ops.index.bits import is_widened_to_move, moved_as_bits, narrowed_onto, select_bits
from jaxops._ops.index.exponentials import finite_below, weight_against
from jaxops._ops.index.keys import KeySpace, clamped, is_last, last_entries


def gather(addressing: Addressing, x: Any, indices: Sequence[Any], fill: Any = 0) -> jax.Array:
    sizes, fill = addressing.sizes(x, indices), np.asarray(fill, x.dtype)
    if 0 in sizes.values():
        return jnp.full([sizes[label] for label in addressing.read], fill)
    places = Windows.of(addressing, x, indices)
    return align(places.read(x, fill.item()), places.term, addressing.read)


def _keeps_order(problem: Problem[Nest]) -> bool:
    """XLA applies updates one after another on the CPU and the TPU, and all at once on a GPU."""
    return problem.spec.addressing.is_unique or set(problem.platform.split("/")) <= {"cpu", "tpu"}


def _only_winners(space: KeySpace, indices: Sequence[Any]) -> tuple[Addressing, list[Any]]:
    """Make padding of every entry that a later one overwrites."""
    addressing = space.addressing
    if not space.is_representable:
        raise ValueError(
            "scatter: writes among 2^31 or more places need unique_indices=True or jax_enable_x64"
        )
    wins = is_last(space.keys(indices, space.entries), space.count, addressing.is_sorted)
    wins = wins.reshape([space.sizes[label] for label in space.entries])
    first = jnp.where(wins, align(indices[0], addressing.indices[0], space.entries), -1)
    terms = (space.entries, *addressing.indices[1:])
    promises = {"in_bounds": False, "is_sorted": False, "is_unique": True}
    return dataclasses.replace(addressing, indices=terms, **promises), [first, *indices[1:]]  # type: ignore[arg-type]


def mostly_overwrites(spec: Nest, space: KeySpace) -> bool:
    """Whether it is cheaper for each place to read its last update, than to write them all."""
    addressing, sizes = spec.addressing, space.sizes
    if addressing.is_unique or any(isinstance(pick, Slice) for pick in addressing.picks):
        return False
    if not are_fixed(sizes.values()):
        return False
    entries, width = volume(space.entries, sizes), volume(addressing.window, sizes)
    # Under 8 elements a row, finding the winners costs as much as the writes that it saves.
    return 2 * space.count <= entries < 2**31 and width >= 8 and set(space.entries) <= set(spec.factors[0])


def _read_winners(spec: Nest, space: KeySpace, x: Any, updates: Any, indices: Sequence[Any]) -> jax.Array:
    window = spec.addressing.window
    last = last_entries(space.keys(indices, space.entries), space.count)
    last = last.reshape([size for _, size in space.axes])
    rows = lax.collapse(align(updates, spec.factors[0], (*space.entries, *window)), 0, len(space.entries))
    chosen = tuple(spec.output[axis] for axis, _ in space.axes)
    winners = align(jnp.take(rows, last, 0, mode="clip"), (*chosen, *window), spec.output)
    return jnp.where(align(last >= 0, chosen, spec.output), cast(winners, x.dtype), x)


def _add_in_buckets(problem: Problem[Nest], x: Any, updates: Any, own: Term, places: Windows) -> jax.Array:
    addressing, sizes, meeting = places.addressing, places.sizes, places.addressing.meeting
    count, length = volume(meeting, sizes), scatter_bucket_length(addressing, sizes, x)
    if length is None:
        return places.write(x, updates, own, ADD)
    if length == LONGEST_BUCKET and not problem.partitioned:  # a large result: hold one bucket at a time
        for some, part in places.in_slices(updates, own, length):
            x = plus_where_filled(x, some.write(empty_bucket(x.shape, x.dtype), part, own, ADD))
        return x
    # The bucket joins an index, so that XLA still fuses the scatter with whatever makes its updates.
    # A place at either end of each bucket takes that index's padding, and keeps sorted indices sorted.
    axis, buckets = addressing.picks.index(0), ceil_div(count, length)
    size, column = x.shape[axis], places.started.index(axis)
    number = lax.iota(places.starts.dtype, count).reshape([sizes[label] for label in meeting])
    offset = align(lax.div(number, jnp.array(length, number.dtype)), meeting, places.entries) * (size + 2) + 1
    columns = list(jnp.unstack(places.starts, axis=-1))
    columns[column] = jnp.clip(columns[column], -1, size) + offset
    is_plain = places.is_plain and len(columns) == 1
    bucketed = dataclasses.replace(places, starts=jnp.stack(columns, -1), is_plain=is_plain)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    parts = bucketed.write(empty_bucket((*before, buckets * (size + 2), *after), x.dtype), updates, own, ADD)
    parts = parts.reshape(*before, buckets, size + 2, *after)
    inner = functools.partial(lax.slice_in_dim, start_index=1, limit_index=size + 1, axis=axis)
    total = x + inner(parts.sum(axis))
    return total if problem.spec.is_blank else select_bits(inner(is_empty(parts).all(axis)), x, total)


def accumulate(
    problem: Problem[Nest], x: Any, updates: Any, own: Term, reduction: Reduction, places: Windows
) -> jax.Array:
    """Add or multiply into x, whose dtype is wide enough."""
    if not problem.deterministic or _keeps_order(problem) or not jnp.issubdtype(x.dtype, jnp.inexact):
        if reduction is ADD:
            return _add_in_buckets(problem, x, updates, own, places)
        return places.write(x, updates, own, reduction)
    rows = places.spread(updates, own, (*places.entries, *places.window))
    count = math.prod(places.starts.shape[:-1])
    rows = rows.reshape(count, *rows.shape[len(places.entries) :])
    numbers = places.numbers(lax.ScatterDimensionNumbers, ("entry", *places.window))
    return ordered_scatter(x, places.starts.reshape(count, -1), rows, numbers, reduction)


def _accumulate_watchfully(
    problem: Problem[Nest], x: Any, updates: Any, own: Term, reduction: Reduction, places: Windows
) -> jax.Array:
    def as_usual(x: Any) -> jax.Array:
        return accumulate(problem, x, updates, own, reduction, places)

    addressing, sizes = places.addressing, places.sizes
    bucket = scatter_bucket_length(addressing, sizes, x)
    if reduction is not ADD or not watches_for_hot_places(problem, addressing, sizes, x.dtype, bucket):
        return as_usual(x)
    # Loops of one step or none: for a `cond`, jax 0.10 would copy x.
    hot = has_hot_place(places, x.shape).astype(jnp.int32)
    x = lax.fori_loop(0, hot, lambda _, x: add_apart(x, updates, own, places), x)
    return lax.fori_loop(hot, 1, lambda _, x: as_usual(x), x)


def windows_of(problem: Problem[Nest], addressing: Addressing, x: Any, indices: Sequence[Any]) -> Windows:
    """The ordered scatter sorts all entries as one list."""
    return Windows.of(addressing, x, indices, not problem.deterministic or _keeps_order(problem))


def _position_of_extreme(spec: Nest, x: Any, updates: Any, places: Windows) -> jax.Array:
    reduction, term = spec.reduction.leader, places.term
    assert reduction is not None
    best = places.write(
        jnp.full(x.shape, reduction.identity(updates.dtype)), updates, spec.factors[0], reduction
    )
    values = align(updates, spec.factors[0], term)
    hit = (values == places.read(best, 0)) | (values != values)
    within = spec.addressing.meeting
    shape = [places.sizes[label] for label in within]
    positions = align(lax.iota(x.dtype, math.prod(shape)).reshape(shape), within, term)
    return places.write(x, jnp.where(hit, positions, jnp.iinfo(x.dtype).max), term, MIN)


def _maximum_and_sum(problem: Problem[Nest], x: Any, updates: Any, indices: Sequence[Any]) -> jax.Array:
    spec = problem.spec
    axis = spec.output.index(PAIR)
    highest, total = jnp.unstack(x, axis=axis)
    places = Windows.of(spec.addressing.without([PAIR]), highest, indices, not problem.deterministic)
    highest = places.write(highest, updates, spec.factors[0], MAX)
    values = align(cast(updates, x.dtype), spec.factors[0], places.term)
    addressing, inside = clamped(places.addressing, highest.shape, indices)
    weights = weight_against(values, Windows.of(addressing, highest, inside).read(finite_below(highest), 0))
    total = _accumulate_watchfully(problem, total, weights, places.term, ADD, places)
    return jnp.stack([highest, total], axis)


def _scatter(problem: Problem[Nest], x: jax.Array, updates: jax.Array, indices: Sequence[Any]) -> jax.Array:
    spec = problem.spec
    addressing, reduction = spec.addressing, spec.reduction
    space = KeySpace(addressing, addressing.sizes(x, indices))
    if 0 in space.sizes.values():
        return x
    if reduction is EXP:
        return _maximum_and_sum(problem, x, updates, indices)
    if reduction is UPDATE and mostly_overwrites(spec, space):
        return _read_winners(spec, space, x, updates, indices)
    operands: Sequence[Any] = indices
    if reduction is UPDATE and spec.factors[0] and addressing.entries and not _keeps_order(problem):
        addressing, operands = _only_winners(space, indices)
    places = windows_of(problem, addressing, x, operands)
    if reduction.gives_position:
        return _position_of_extreme(spec, x, updates, places)
    if spec.old is Old.REPLACED and reduction is not UPDATE:
        x = places.write(x, reduction.identity(x.dtype), (), UPDATE)
    if not reduction.rounds:
        return places.write(x, updates, spec.factors[0], reduction)
    return _accumulate_watchfully(problem, x, updates, spec.factors[0], reduction, places)


def _is_touched(problem: Problem[Nest], x: Any, indices: Sequence[Any]) -> jax.Array:
    """With axes of size 1 where that cannot vary."""
    whole = problem.spec.addressing
    narrow = whole.without([label for label in whole.window if label in whole.x])
    marks = jnp.zeros([size for label, size in zip(whole.x, x.shape) if label in narrow.x], jnp.int32)
    return align(Windows.of(narrow, marks, indices).write(marks, 1, (), MAX) > 0, narrow.x, whole.x)


def scatter(problem: Problem[Nest], x: jax.Array, updates: jax.Array, indices: Sequence[Any]) -> jax.Array:
    spec = problem.spec
    if spec.reduction is UPDATE:
        return moved_as_bits(functools.partial(_scatter, problem), x, cast(updates, x.dtype), indices)
    rounds_often = spec.reduction.rounds and not (spec.addressing.is_unique and updates.dtype == x.dtype)
    wide = cast(x, accumulator_dtype(x.dtype)) if rounds_often or is_widened_to_move(x.dtype) else x
    result = _scatter(problem, wide, updates, indices)
    if spec.is_blank:
        return cast(result, x.dtype)
    if (
        problem.partitioned
        and jnp.issubdtype(x.dtype, jnp.inexact)
        and jax.dtypes.itemsize_bits(x.dtype) >= 8
    ):
        # The partitioner may join the devices' results by arithmetic on all of x.
        return select_bits(_is_touched(problem, x, indices), cast(result, x.dtype), x)
    return narrowed_onto(x, result)
