"""When the Pallas kernels serve a gather or a scatter, and how they are launched."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._backends.common.wrapping import wrapped_first
from jaxops._backends.pallas.launch import (
    COPIED_FLOATS,
    LONGEST_BOX,
    UNMEASURED,
    MosaicLaunch,
    MosaicLauncher,
)
from jaxops._backends.xla import rows as xla
from jaxops._backends.xla.long_sums import empty_bucket, is_empty, scatter_bucket_length
from jaxops._core.arrays import align, cast, ceil_div
from jaxops._core.backend import Family, Kernel, tilings_unless
from jaxops._core.devices import LINE_BYTES, Gpu
from jaxops._core.operation import Problem
from jaxops._ir.addressing import Addressing
from jaxops._ir.labels import Term, volume
from jaxops._ir.nest import Nest, Old
from jaxops._ir.reductions import ADD, UPDATE
from jaxops._ir.types import ArrayType, accumulator_dtype
from jaxops._ops.index.bits import narrowed_onto, select_bits
from jaxops._ops.index.keys import PADDING, is_last

# One thread issues the copies, and under this it cannot keep memory busy.
NARROWEST_BYTES = 256
LONGEST_COPY_BYTES = 4096
MOST_ROWS = 32  # to a program, whose loop over them is unrolled
_STORES = {UPDATE: None, ADD: "add"}  # what the copy engine does to the value that is there


class CopyTiles(NamedTuple):
    """Rows are cut into pieces of `piece` elements, and a program copies `pieces` of those."""

    piece: int
    pieces: int

    @property
    def shape(self) -> tuple[int, int]:
        """Of a piece, within the copy engine's limit on each axis."""
        inner = math.gcd(self.piece, LONGEST_BOX)
        return self.piece // inner, inner

    def __str__(self) -> str:
        return f"{self.pieces} copies of {self.piece} elements in flight"


def _row(addressing: Addressing) -> Term:
    """The last labels of x, as far as they are taken whole and are also the last of what is read."""
    pairs = zip(addressing.x[::-1], addressing.read[::-1])
    whole = set(addressing.window) - addressing.picked
    shared = itertools.takewhile(lambda pair: pair[0] == pair[1] and pair[0] in whole, pairs)
    return tuple(label for label, _ in shared)[::-1]


def _width(problem: Problem[Nest]) -> int:
    return volume(_row(problem.spec.addressing), problem.sizes)


def _moved_dtype(problem: Problem[Nest]) -> np.dtype:
    return problem.operands[bool(problem.spec.old)].dtype


def _buckets(problem: Problem[Nest]) -> tuple[int, int]:
    """Their number and length. Stores add row after row, so a long sum needs them as it does on XLA."""
    spec, sizes = problem.spec, problem.sizes
    count, adds = volume(spec.addressing.meeting, sizes), bool(spec.old) and spec.reduction is ADD
    length = (adds and scatter_bucket_length(spec.addressing, sizes, problem.operands[0])) or count
    return ceil_div(count, length), length


def _rows_refusal(problem: Problem[Nest], gpu: Gpu) -> str | None:
    for dtype in (problem.result.dtype, _moved_dtype(problem)):
        if dtype not in (*COPIED_FLOATS, jnp.int32):
            return f"the kernels serve float16, bfloat16, float32 and int32, not {dtype}"
    row_bytes = _width(problem) * min(problem.result.dtype.itemsize, _moved_dtype(problem).itemsize)
    if row_bytes < NARROWEST_BYTES or row_bytes % LINE_BYTES:
        wanted = f"{NARROWEST_BYTES} bytes or more, in multiples of {LINE_BYTES}"
        return f"the kernels copy contiguous rows of {wanted}, and these have {row_bytes}"
    held = problem.operands[0].size * _buckets(problem)[0]
    longest = max(held, volume(problem.spec.addressing.read, problem.sizes))
    if longest // math.gcd(_width(problem), LONGEST_BOX) >= 2**31 - MOST_ROWS:
        return "the copy engine counts pieces of rows in int32, and there are too many"
    return None


def _declines(problem: Problem[Nest], gpu: Gpu) -> str | None:
    spec = problem.spec
    if not (spec.is_gather or spec.old):
        return "the kernels only gather and scatter"
    if spec.reduction not in _STORES:
        return f'the kernel can "update" and "add", but not "{spec.reduction}"'
    if spec.reduction is ADD and spec.old is Old.REPLACED:
        return "the reducing store always includes the old value"
    if spec.reduction is ADD and problem.deterministic and not spec.addressing.is_unique:
        return "reducing stores land in no fixed order, and deterministic=True needs one"
    return _rows_refusal(problem, gpu)


def _tilings(problem: Problem[Nest], gpu: Gpu) -> list[CopyTiles]:
    width, itemsize = _width(problem), min(problem.result.dtype.itemsize, _moved_dtype(problem).itemsize)
    lengths = range(LINE_BYTES // itemsize, LONGEST_COPY_BYTES // itemsize + 1, LINE_BYTES // itemsize)
    piece = max(length for length in lengths if width % length == 0)
    # Several programs share a multiprocessor, so that one's copies in overlap another's copies out.
    counts = (min(kib * 1024 // (piece * itemsize) // 2 * 2, MOST_ROWS) for kib in (16, 32, 8))
    return [CopyTiles(piece, count) for count in dict.fromkeys(counts)]


def _row_numbers(problem: Problem[Nest], indices: Sequence[Any]) -> jax.Array:
    """For each row that is read or written, in order, its number among the rows of x, or PADDING."""
    narrow = problem.spec.addressing.without(_row(problem.spec.addressing))
    if problem.spec.old:
        narrow = dataclasses.replace(narrow, in_bounds=False)
    shape = problem.operands[0].shape[: len(narrow.x)]
    numbers = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
    return xla.gather(narrow, numbers, indices, PADDING).ravel()


def _in_buckets(problem: Problem[Nest], rows: jax.Array) -> jax.Array:
    """Row numbers among copies of x, one for each bucket."""
    addressing, sizes = problem.spec.addressing, problem.sizes
    term, meeting = addressing.without(_row(addressing)).read, addressing.meeting
    entry = jnp.arange(volume(meeting, sizes), dtype=jnp.int32).reshape([sizes[label] for label in meeting])
    first = entry // _buckets(problem)[1] * (problem.operands[0].size // _width(problem))
    rows = rows.reshape([sizes[label] for label in term])
    return jnp.where(rows < 0, PADDING, rows + align(first, meeting, term)).ravel()


def _piece_numbers(rows: jax.Array, width: int, tiles: CopyTiles) -> jax.Array:
    """A line for each program. Pieces of padding come out negative."""
    pieces = (
        rows[:, None] * (width // tiles.piece) + jnp.arange(width // tiles.piece, dtype=jnp.int32)
    ).ravel()
    return jnp.pad(pieces, (0, -pieces.size % tiles.pieces), constant_values=PADDING).reshape(
        -1, tiles.pieces
    )


def _gather(
    problem: Problem[Nest], tiles: CopyTiles, launcher: MosaicLauncher, x: Any, *indices: Any
) -> jax.Array:
    from jaxops._backends.pallas.rows_kernels import CopyPlan, gather_scratch, jaxops_gather_hopper

    shape, result = tiles.shape, problem.result
    numbers = _piece_numbers(_row_numbers(problem, indices), _width(problem), tiles)
    output = ArrayType((result.size // tiles.piece, *shape), x.dtype)
    plan = CopyPlan(tiles.pieces, shape, x.dtype)
    launch = MosaicLaunch(jaxops_gather_hopper, gather_scratch, plan, len(numbers), output)
    fill = jnp.full(shape, problem.spec.empty)
    return launcher(launch, [numbers, fill, x.reshape(-1, *shape)]).reshape(result.shape)


def _scatter(
    problem: Problem[Nest], tiles: CopyTiles, launcher: MosaicLauncher, x: Any, updates: Any, *indices: Any
) -> jax.Array:
    from jaxops._backends.pallas.rows_kernels import CopyPlan, jaxops_scatter_hopper, scatter_scratch

    spec = problem.spec
    read, sizes, width = spec.addressing.read, problem.sizes, _width(problem)
    rows, adds = _row_numbers(problem, indices), spec.reduction is ADD
    if not (adds or spec.addressing.is_unique):
        rows = jnp.where(is_last(rows, x.size // width, is_sorted=False), rows, PADDING)
    buckets, _ = _buckets(problem)
    numbers = _piece_numbers(_in_buckets(problem, rows) if buckets > 1 else rows, width, tiles)
    old, x = x, cast(x, accumulator_dtype(x.dtype)) if adds else x
    # The kernel widens 16-bit floats itself, which saves a copy of the updates.
    updates = updates if adds and accumulator_dtype(updates.dtype) == x.dtype else cast(updates, x.dtype)
    updates = jnp.broadcast_to(align(updates, spec.factors[0], read), [sizes[label] for label in read])
    x, updates = x.reshape(-1, *tiles.shape), updates.reshape(-1, *tiles.shape)

    def send(numbers: jax.Array, into: jax.Array, reduction: str | None) -> jax.Array:
        plan = CopyPlan(tiles.pieces, tiles.shape, updates.dtype, updates.dtype != into.dtype, reduction)
        launch = MosaicLaunch(jaxops_scatter_hopper, scatter_scratch, plan, len(numbers), None)
        return launcher(launch, [numbers, updates, into])

    into = empty_bucket((buckets * len(x), *tiles.shape), x.dtype) if buckets > 1 else x
    if adds and launcher.interpret:
        # The interpreter has no reducing store. Each piece lands apart, and XLA adds them up.
        apart = jnp.where(
            numbers < 0, PADDING, jnp.arange(numbers.size, dtype=jnp.int32).reshape(numbers.shape)
        )
        landed = send(apart, jnp.zeros((numbers.size, *tiles.shape), x.dtype), None)
        into = into.at[numbers.ravel()].add(landed, mode="drop", wrap_negative_indices=False)
    else:
        into = send(numbers, into, _STORES[spec.reduction])
    if buckets > 1:
        parts = into.reshape(buckets, *x.shape)
        into = x + parts.sum(0) if spec.is_blank else select_bits(is_empty(parts).all(0), x, x + parts.sum(0))
    result = into.reshape(old.shape)
    return cast(result, old.dtype) if spec.is_blank else narrowed_onto(old, result)


def _run(problem: Problem[Nest], tiles: CopyTiles, launcher: MosaicLauncher, *given: Any) -> jax.Array:
    problem, operands = wrapped_first(problem, given)
    factors, indices, _ = problem.spec.unpack(operands)
    if problem.spec.old:
        return _scatter(problem, tiles, launcher, operands[0], *factors, *indices)
    return _gather(problem, tiles, launcher, *factors, *indices)


def _family(problem: Problem[Nest], tiles: CopyTiles) -> Family:
    scattering = Family.ATOMICS if problem.spec.reduction is ADD else Family.STORES
    return Family.GATHER if problem.spec.is_gather else scattering


KERNEL = Kernel(tilings_unless(_declines, _tilings), lambda problem, gpu: UNMEASURED, _run, _family)
