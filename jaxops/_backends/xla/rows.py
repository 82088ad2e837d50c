"""Gather and scatter in jax.lax."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._backends.xla.long_sums import LONGEST_BUCKET, bucket_length, plus_bucket
from jaxops._backends.xla.ordered_scatter import SCATTERS, ordered_scatter
from jaxops._core.arrays import accumulator_dtype, align, cast, ceil_div
from jaxops._core.labels import Label, Term, volume
from jaxops._core.operation import Problem
from jaxops._core.reductions import ADD, EXP, MAX, MIN, UPDATE, Reduction
from jaxops._ops.index.exponentials import finite_below, shifted_exp
from jaxops._ops.index.keys import KeySpace, clamped, is_last, last_entries
from jaxops._ops.index.spec import PAIR, Addressing, Gather, Scatter, Slice


@dataclasses.dataclass(frozen=True)
class _Places:
    """An addressing in XLA's terms: a table of starts, and a window that is read or written at each."""

    addressing: Addressing
    sizes: dict[Label, Any]
    entries: Term
    batch: Term
    started: tuple[int, ...]  # the axes of x that `starts` has a column for
    starts: jax.Array
    is_plain: bool  # whether `starts` is just the caller's indices, so that it is sorted if they are

    @classmethod
    def of(cls, addressing: Addressing, x: Any, indices: Sequence[Any], batching: bool = True) -> "_Places":
        sizes = addressing.sizes(x, indices)
        strided = [pick.label for pick in addressing.picks if isinstance(pick, Slice) and pick.step != 1]
        entries = tuple(label for label in addressing.read if label in (*addressing.entries, *strided))
        batch = tuple(label for label in addressing.x if label in entries and batching)
        shape = [sizes[label] for label in entries]
        dtype = jnp.result_type(jnp.int32, *indices)
        columns = {}
        for axis, (label, pick) in enumerate(zip(addressing.walked, addressing.picks)):
            start, step = (pick.start, pick.step) if isinstance(pick, Slice) else (0, 1)
            if isinstance(pick, int):
                columns[axis] = align(indices[pick], addressing.indices[pick], entries).astype(dtype)
            elif label in entries and label not in batch:
                columns[axis] = start + step * lax.broadcasted_iota(dtype, shape, entries.index(label))
            elif start:
                columns[axis] = jnp.array(start, dtype)
        full = [jnp.broadcast_to(column, shape) for column in columns.values()]
        starts = jnp.stack(full, -1) if full else jnp.zeros((*shape, 0), dtype)
        return cls(
            addressing, sizes, entries, batch, tuple(columns), starts, not strided and not addressing.batch
        )

    @property
    def window(self) -> Term:
        return tuple(label for label in self.addressing.window if label not in self.entries)

    @property
    def term(self) -> Term:
        """XLA places the window among the entries anywhere, but in the order of x."""
        window = iter(self.window)
        return tuple(label if label in self.entries else next(window) for label in self.addressing.read)

    def numbers(self, kind: Any, term: Term) -> Any:
        walked = self.addressing.walked
        return kind(
            tuple(term.index(label) for label in self.window),
            tuple(axis for axis, label in enumerate(walked) if label not in (*self.window, *self.batch)),
            self.started,
            tuple(walked.index(label) for label in self.batch),
            tuple(self.entries.index(label) for label in self.batch),
        )

    @property
    def flags(self) -> dict[str, Any]:
        return {
            "indices_are_sorted": self.addressing.is_sorted and self.is_plain,
            "unique_indices": self.addressing.is_unique,
            "mode": "promise_in_bounds" if self.addressing.in_bounds else "drop",
        }

    def spread(self, updates: Any, own: Term, term: Term) -> jax.Array:
        return jnp.broadcast_to(align(updates, own, term), [self.sizes[label] for label in term])

    def read(self, x: Any, fill: Any) -> jax.Array:
        """Labelled `term`."""
        window = [self.sizes[label] if label in self.window else 1 for label in self.addressing.walked]
        numbers = self.numbers(lax.GatherDimensionNumbers, self.term)
        return lax.gather(x, self.starts, numbers, window, fill_value=fill, **self.flags)

    def write(self, x: Any, updates: Any, own: Term, reduction: Reduction) -> jax.Array:
        numbers = self.numbers(lax.ScatterDimensionNumbers, self.term)
        updates = self.spread(cast(jnp.asarray(updates), x.dtype), own, self.term)
        return SCATTERS[reduction](x, self.starts, updates, numbers, **self.flags)


def gather(problem: Problem[Gather], x: jax.Array, *indices: jax.Array) -> jax.Array:
    spec = problem.spec
    fill = spec.fill_value(x.dtype)
    if 0 in (*x.shape, *problem.result.shape):
        return jnp.full(problem.result.shape, fill)
    places = _Places.of(spec.addressing, x, indices)
    return align(places.read(x, fill.item()), places.term, spec.output)


def _keeps_order(problem: Problem[Scatter]) -> bool:
    """XLA applies updates one after another on the CPU and the TPU, and all at once on a GPU."""
    return problem.spec.addressing.is_unique or set(problem.platform.split("/")) <= {"cpu", "tpu"}


def _only_winners(addressing: Addressing, x: Any, indices: Sequence[Any]) -> tuple[Addressing, list[Any]]:
    """Make padding of every entry that a later one overwrites."""
    space = KeySpace(addressing, addressing.sizes(x, indices))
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


def _mostly_overwrites(spec: Scatter, space: KeySpace) -> bool:
    """Whether it is cheaper for each place to read its last update, than to write them all."""
    addressing, sizes = spec.addressing, space.sizes
    if addressing.is_unique or any(isinstance(pick, Slice) for pick in addressing.picks):
        return False
    if not all(isinstance(size, int) for size in sizes.values()):
        return False
    entries, width = (math.prod(map(sizes.__getitem__, term)) for term in (space.entries, addressing.window))
    # Under 8 elements a row, finding the winners costs as much as the writes that it saves.
    return 2 * space.count <= entries < 2**31 and width >= 8 and set(space.entries) <= set(spec.updates)


def _read_winners(spec: Scatter, space: KeySpace, x: Any, updates: Any, indices: Sequence[Any]) -> jax.Array:
    window = spec.addressing.window
    last = last_entries(space.keys(indices, space.entries), space.count)
    last = last.reshape([size for _, size in space.axes])
    rows = lax.collapse(align(updates, spec.updates, (*space.entries, *window)), 0, len(space.entries))
    chosen = tuple(spec.output[axis] for axis, _ in space.axes)
    winners = align(jnp.take(rows, last, 0, mode="clip"), (*chosen, *window), spec.output)
    return jnp.where(align(last >= 0, chosen, spec.output), cast(winners, x.dtype), x)


def _add_in_buckets(problem: Problem[Scatter], x: Any, updates: Any, own: Term, places: _Places) -> jax.Array:
    addressing, sizes = places.addressing, places.sizes
    meeting = tuple(label for label in addressing.entries if label not in addressing.batch)
    count = volume(meeting, sizes)
    length = bucket_length(x.dtype, count, volume(addressing.read, sizes), x.size)
    if addressing.is_unique or length is None:
        return places.write(x, updates, own, ADD)
    if length == LONGEST_BUCKET and not problem.partitioned:  # a large result: hold one bucket at a time
        label = max(meeting, key=sizes.__getitem__)
        step = max(sizes[label] * length // count, 1)
        for start in range(0, sizes[label], step):
            stop = min(start + step, sizes[label])
            starts = lax.slice_in_dim(places.starts, start, stop, axis=places.entries.index(label))
            some = dataclasses.replace(places, sizes=sizes | {label: stop - start}, starts=starts)
            part = lax.slice_in_dim(updates, start, stop, axis=own.index(label)) if label in own else updates
            x = plus_bucket(x, some.write(jnp.zeros_like(x), part, own, ADD))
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
    parts = bucketed.write(jnp.zeros((*before, buckets * (size + 2), *after), x.dtype), updates, own, ADD)
    total = parts.reshape(*before, buckets, size + 2, *after).sum(axis)
    return x + lax.slice_in_dim(total, 1, size + 1, axis=axis)


def _accumulate(
    problem: Problem[Scatter], x: Any, updates: Any, own: Term, reduction: Reduction, places: _Places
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


def _position_of_extreme(spec: Scatter, x: Any, updates: Any, places: _Places) -> jax.Array:
    reduction, term = spec.reduction.leader, places.term
    assert reduction is not None
    best = places.write(
        jnp.full(x.shape, reduction.identity(updates.dtype)), updates, spec.updates, reduction
    )
    values = align(updates, spec.updates, term)
    hit = (values == places.read(best, 0)) | (values != values)
    within = tuple(label for label in spec.addressing.entries if label not in spec.addressing.batch)
    shape = [places.sizes[label] for label in within]
    positions = align(lax.iota(x.dtype, math.prod(shape)).reshape(shape), within, term)
    return places.write(x, jnp.where(hit, positions, jnp.iinfo(x.dtype).max), term, MIN)


def _maximum_and_sum(problem: Problem[Scatter], x: Any, updates: Any, indices: Sequence[Any]) -> jax.Array:
    spec = problem.spec
    axis = spec.output.index(PAIR)
    highest, total = jnp.unstack(x, axis=axis)
    places = _Places.of(spec.addressing.without([PAIR]), highest, indices, not problem.deterministic)
    highest = places.write(highest, updates, spec.updates, MAX)
    values = align(cast(updates, x.dtype), spec.updates, places.term)
    addressing, inside = clamped(places.addressing, highest.shape, indices)
    weights = shifted_exp(values, _Places.of(addressing, highest, inside).read(finite_below(highest), 0))
    total = _accumulate(problem, total, weights, places.term, ADD, places)
    return jnp.stack([highest, total], axis)


def scatter(problem: Problem[Scatter], x: jax.Array, updates: jax.Array, *indices: jax.Array) -> jax.Array:
    spec = problem.spec
    addressing, reduction = spec.addressing, spec.reduction
    if 0 in addressing.sizes(x, indices).values():
        return x
    if reduction is EXP:
        return _maximum_and_sum(problem, x, updates, indices)
    space = KeySpace(addressing, addressing.sizes(x, indices))
    if reduction is UPDATE and _mostly_overwrites(spec, space):
        return _read_winners(spec, space, x, updates, indices)
    operands: Sequence[Any] = indices
    if reduction is UPDATE and spec.updates and addressing.entries and not _keeps_order(problem):
        addressing, operands = _only_winners(addressing, x, indices)
    # The ordered scatter sorts all entries as one list.
    places = _Places.of(addressing, x, operands, not problem.deterministic or _keeps_order(problem))
    if reduction.gives_position:
        return _position_of_extreme(spec, x, updates, places)
    if not (spec.include_self or spec.blank or reduction is UPDATE):
        x = places.write(x, reduction.identity(x.dtype), (), UPDATE)
    if not reduction.rounds:
        return places.write(x, updates, spec.updates, reduction)
    rounds_once = addressing.is_unique and updates.dtype == x.dtype
    wide = x if rounds_once else cast(x, accumulator_dtype(x.dtype))
    return cast(_accumulate(problem, wide, updates, spec.updates, reduction, places), x.dtype)
