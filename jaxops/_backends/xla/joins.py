"""A join, and the pattern of its result, from chunks of the tuples that meet."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._backends.xla.pairs import Chunk, Pairs, chunk_length
from jaxops._core.arrays import cast
from jaxops._core.operation import Problem
from jaxops._ir.join import MOST_PLACES, Pattern, best_meeting
from jaxops._ir.labels import distinct, fresh_label, volume
from jaxops._ir.nest import Index, Nest
from jaxops._ir.types import ArrayType, accumulator_dtype
from jaxops._ops.index.keys import PADDING, ends_a_run

# Each chunk makes a whole result. With so many of its rows for each tuple, that is a small part of the work.
ROWS_PER_TUPLE = 8


def in_chunks(problem: Problem[Nest]) -> tuple[Pairs, Problem[Nest]]:
    """A chunk of tuples is one list of entries, so its problem is one that any backend can run."""
    nest, sizes = problem.spec, problem.sizes
    listed = distinct(nest.entries, nest.given)
    rows = volume((label for label in nest.output if label in listed), sizes)
    longest = chunk_length(problem.platform, rows // ROWS_PER_TUPLE)
    pairs, along = Pairs(best_meeting(nest.indices, sizes), sizes, longest), (fresh_label("tuple", sizes),)
    indices = [Index(label, along, sizes[label]) for label in distinct(*nest.tensors) if label in listed]
    indices.append(Index(fresh_label("live", sizes), along, 1))
    dtypes = [np.dtype("int64" if index.classes >= 2**31 else "int32") for index in indices]
    return pairs, problem.part(
        dataclasses.replace(nest, indices=tuple(indices), dtype=accumulator_dtype(nest.dtype)),
        [*nest.unpack(problem.operands)[0], *(ArrayType((pairs.last_length,), x) for x in dtypes)],
    )


def contract(lower: Callable[..., jax.Array], problem: Problem[Nest], *operands: Any) -> jax.Array:
    """`lower` takes any other nest's problem and operands."""
    nest, (factors, indices, _) = problem.spec, problem.spec.unpack(operands)
    if 0 in problem.sizes.values():
        return jnp.full(problem.result.shape, nest.reduction.identity(nest.dtype))
    pairs, part = in_chunks(problem)

    def absorb(total: jax.Array, chunk: Chunk) -> jax.Array:
        positions = (chunk.positions[index.label] for index in part.spec.indices[:-1])
        arrays = [jnp.where(chunk.is_live, x, PADDING) for x in (*positions, jnp.int32(0))]
        return nest.reduction.joined(total, lower(part, *factors, *arrays))

    nothing = jnp.full(part.result.shape, nest.reduction.identity(part.spec.dtype))
    return cast(pairs.fold(nest.indices, indices, absorb, nothing), nest.dtype)


class _Progress(NamedTuple):
    """A row is the places that share a first coordinate. Only the latest row can still gain some."""

    found: list[jax.Array]
    closed: jax.Array  # how many places the earlier rows have
    open_row: list[jax.Array]
    places: jax.Array
    has_overflowed: jax.Array


def _plus(count: jax.Array, more: Any) -> jax.Array:
    return jnp.minimum(count, MOST_PLACES - more) + more


def _with_places(problem: Problem[Pattern], progress: _Progress, chunk: Chunk) -> _Progress:
    axes, sizes = problem.spec.axes, problem.sizes
    new = (jnp.where(chunk.is_live, chunk.positions[label], sizes[label]) for label in axes)
    merged = [jnp.concatenate([old, cast(x, old.dtype)]) for old, x in zip(progress.open_row, new)]
    places = lax.sort(merged, num_keys=len(axes), is_stable=False)
    counts = (places[0] < sizes[axes[0]]) & functools.reduce(jnp.logical_or, map(ends_a_run, places))
    ranks, total = jnp.cumsum(counts, dtype=jnp.int32) - 1, counts.sum(dtype=jnp.int32)
    closed = (counts & (places[0] < jnp.max(places[0], where=counts, initial=0))).sum(dtype=jnp.int32)

    def written(arrays: list[jax.Array], at: jax.Array) -> list[jax.Array]:
        at = jnp.where(counts, at, PADDING)
        return [x.at[at].set(y, mode="drop", wrap_negative_indices=False) for x, y in zip(arrays, places)]

    emptied = [jnp.full_like(array, sizes[label]) for array, label in zip(progress.open_row, axes)]
    return _Progress(
        written(progress.found, _plus(progress.closed, jnp.maximum(ranks, 0))),
        _plus(progress.closed, closed),
        written(emptied, ranks - closed),
        jnp.maximum(progress.places, _plus(progress.closed, total)),
        progress.has_overflowed | (total - closed > len(emptied[0])),
    )


def pattern(problem: Problem[Pattern], *indices: jax.Array) -> jax.Array:
    """Tuples come row by row, so places that do not fit in the result can be counted without being kept."""
    spec, sizes, dtype = problem.spec, problem.sizes, problem.result.dtype

    def padding(length: int) -> list[jax.Array]:
        return [jnp.full(length, sizes[label], dtype) for label in spec.axes]

    if 0 in sizes.values():
        return jnp.concatenate([*padding(spec.nse), jnp.zeros(1, dtype)])
    meeting = best_meeting(spec.indices, sizes, spec.axes[:1])
    lengths = [volume(each.term, sizes) for each in meeting.lists]
    # A row of a matrix always fits. One of a tensor may not, but then neither does the result.
    widest = min(volume(spec.axes[1:], sizes), max(spec.nse if len(spec.axes) > 2 else 0, *lengths))
    pairs = Pairs(meeting, sizes, chunk_length(problem.platform, widest))
    start = _Progress(padding(spec.nse), jnp.int32(0), padding(widest), jnp.int32(0), jnp.array(False))
    end = pairs.fold(spec.indices, indices, functools.partial(_with_places, problem), start, spec.axes[:1])
    count = jnp.where(end.has_overflowed | (end.places == MOST_PLACES), -end.places, end.places)
    return jnp.concatenate([*end.found, cast(count, dtype)[None]])
