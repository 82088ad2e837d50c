"""A contraction with indices in jax.lax, a bounded number of entries at a time."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._backends.common.ordering import Ordering, Pieces
from jaxops._backends.xla.at_once import CHUNK_ELEMENTS, at_once, temporary_elements
from jaxops._backends.xla.hot_places import has_hot_place, watches_for_hot_places
from jaxops._backends.xla.long_sums import plus_bucket, sparse_bucket_length
from jaxops._backends.xla.shifted import through_matmul
from jaxops._backends.xla.windows import Windows
from jaxops._core.arrays import Labelled, are_fixed, cast, ceil_div, ceil_power_of_two
from jaxops._core.operation import Problem
from jaxops._ir.labels import Label, fresh_label, volume
from jaxops._ir.nest import Index, Nest
from jaxops._ir.patterns import Grouping, grouping_of
from jaxops._ir.reductions import ADD
from jaxops._ir.types import accumulator_dtype
from jaxops._ops.index.keys import MOST_ENTRIES

CPU_CHUNK_ELEMENTS = 1 << 17  # to stay in a core's cache
# Within one trip of a loop, other cores can gather the next chunks while one scatters.
# Only long loops are unrolled, since each chunk in flight takes memory.
CPU_UNROLL = 4
LONGEST_PIECE = 512


def _chunk_elements(problem: Problem[Nest]) -> int:
    return CPU_CHUNK_ELEMENTS if problem.platform == "cpu" else CHUNK_ELEMENTS


def _in_slices(problem: Problem[Nest], operands: Sequence[Any], is_hot: bool, total: Any = None) -> jax.Array:
    """Slice the longest label, and again if that is not enough. Add to `total` if there is one."""
    spec = problem.spec
    sizes = spec.sizes(operands)
    needed, allowed = temporary_elements(problem, sizes), _chunk_elements(problem)
    # A product's window is left whole for a matmul.
    labels = (*spec.entries, *(() if spec.is_product else spec.window))
    label = max(labels, key=sizes.__getitem__, default=None)
    if needed <= allowed or label is None or sizes[label] == 1:
        return at_once(problem, operands, is_hot, total)
    length = ceil_power_of_two(sizes[label] * allowed // needed + 1) // 2 or 1
    adds = total is not None or label not in spec.output
    is_bucketed = total is None and label not in spec.output and label in spec.entries
    bucket = sparse_bucket_length(spec, sizes) if is_bucketed else None
    if bucket:
        length = max(length, bucket * sizes[label] // volume(spec.entries, sizes) // length * length)
    if total is None:
        identity = spec.reduction.identity(accumulator_dtype(spec.dtype) if adds else spec.dtype)
        total = jnp.full(spec.result(operands).shape, identity)

    def with_slice(total: Any, start: Any, length: int) -> jax.Array:
        def sliced(array: Any, term: Any) -> Any:
            is_cut = label in term
            return lax.dynamic_slice_in_dim(array, start, length, term.index(label)) if is_cut else array

        parts = list(map(sliced, operands, spec.inputs))
        if bucket:
            return plus_bucket(total, _in_slices(problem, parts, is_hot, jnp.zeros_like(total)))
        part = _in_slices(problem, parts, is_hot, sliced(total, spec.output) if adds else None)
        if label not in spec.output:
            return part
        return lax.dynamic_update_slice_in_dim(
            total, cast(part, total.dtype), start, spec.output.index(label)
        )

    steps, rest = divmod(sizes[label], length)
    unroll = (
        CPU_UNROLL if problem.platform == "cpu" and steps >= 8 * CPU_UNROLL and not (bucket or is_hot) else 1
    )
    total = lax.fori_loop(
        0, steps, lambda at, total: with_slice(total, at * length, length), total, unroll=unroll
    )
    return with_slice(total, steps * length, rest) if rest else total


def _in_groups(
    problem: Problem[Nest], grouping: Grouping, operands: Sequence[Any], is_hot: bool
) -> jax.Array:
    """Order the rows by their matrix, and multiply a piece of one group's rows at a time."""
    spec = problem.spec
    sizes, (factors, indices, orders) = spec.sizes(operands), spec.unpack(operands)
    ordering = Ordering(spec, sizes, spec.tensors[grouping.matrix], grouping.rows)
    keys, order = ordering.in_order(indices, orders)
    # On average half of each group's last piece is padding.
    longest = min(ceil_power_of_two(ordering.length // grouping.groups // 4 + 1), LONGEST_PIECE)
    pieces = ordering.pieces(keys, longest)
    batch, depth, column = (volume(x, sizes) for x in (grouping.batch, grouping.depth, grouping.column))
    each = batch * (longest * (depth + column) + depth * column)
    together = min(max(_chunk_elements(problem) // each, 1), len(pieces.group))
    padded = pieces.in_steps(together)
    is_busy = (padded.start < padded.stop).any(-1)
    steps = jnp.max(jnp.where(is_busy, lax.iota(jnp.int32, len(is_busy)) + 1, 0))
    piece, slot, mask = (fresh_label(stem, sizes) for stem in ("piece", "slot", "mask"))

    def add_pieces(step: Any, total: jax.Array) -> jax.Array:
        some = Pieces(*(part[step] for part in padded))
        at, filled = ordering.of_pieces(some, longest, (piece, slot), indices, order)
        at |= ordering.of_groups(Labelled(some.group, (piece,)))
        used: dict[Label, Labelled] = {x: at[x] for x in at if any(x in term for term in spec.tensors)}
        used[mask] = Labelled(jnp.where(filled, 0, -1), (piece, slot))
        chosen = tuple(Index(label, value.term, sizes.get(label, 1)) for label, value in used.items())
        chunk = dataclasses.replace(problem, spec=dataclasses.replace(spec, indices=chosen))
        return at_once(chunk, [*factors, *(value.array for value in used.values())], is_hot, total)

    zeros = jnp.zeros(problem.result.shape, accumulator_dtype(spec.dtype))
    if not (bucket := sparse_bucket_length(spec, sizes)):
        return lax.fori_loop(0, steps, add_pieces, zeros)
    stride = max(bucket * ordering.length // volume(spec.entries, sizes) // (together * longest), 1)

    def add_bucket(number: Any, total: jax.Array) -> jax.Array:
        start = number * stride
        return plus_bucket(total, lax.fori_loop(start, jnp.minimum(start + stride, steps), add_pieces, zeros))

    return lax.fori_loop(jnp.int32(0), ceil_div(steps, stride), add_bucket, zeros)


def _in_parts(problem: Problem[Nest], operands: Sequence[Any], is_hot: bool) -> jax.Array:
    spec = problem.spec
    sizes = spec.sizes(operands)
    is_small = volume((*spec.entries, *spec.window), sizes) <= _chunk_elements(problem)
    grouping = None if is_small else grouping_of(spec, sizes)
    if grouping and volume(grouping.rows, sizes) <= MOST_ENTRIES:
        return cast(_in_groups(problem, grouping, operands, is_hot), spec.dtype)
    is_modest = temporary_elements(problem, sizes) <= max(array.size for array in problem.operands) // 2
    return cast((at_once if is_modest else _in_slices)(problem, operands, is_hot), spec.dtype)


def contract(problem: Problem[Nest], *operands: jax.Array) -> jax.Array:
    return through_matmul(problem, operands, lambda: _contract(problem, operands))


def _contract(problem: Problem[Nest], operands: Sequence[Any]) -> jax.Array:
    spec = problem.spec
    sizes = spec.sizes(operands)
    if any(isinstance(size, int) and size == 0 for size in sizes.values()):
        return jnp.full(problem.result.shape, spec.reduction.identity(spec.dtype))
    # XLA may skip the rounding of a narrow operand in a value, and not in its gradient.
    if spec.reduces and not spec.is_product:
        operands = [
            x if x.dtype == accumulator_dtype(x.dtype) else lax.optimization_barrier(x) for x in operands
        ]
    is_elementwise = not (spec.reduces or spec.is_product)  # the result holds every term in any case
    # A loop needs fixed sizes, and would make XLA's partitioner collect all entries on every device.
    if problem.partitioned or is_elementwise or not are_fixed(sizes.values()):
        return cast(at_once(problem, operands, is_hot=False), spec.dtype)
    addressing = spec.place(spec.output)
    bucket = sparse_bucket_length(spec, sizes)
    if spec.reduction is not ADD or not watches_for_hot_places(
        problem, addressing, sizes, spec.dtype, bucket
    ):
        return _in_parts(problem, operands, is_hot=False)
    places = Windows.of(addressing, problem.result, spec.indices_of(spec.output, spec.unpack(operands)[1]))
    return lax.cond(
        has_hot_place(places, problem.result.shape),
        lambda: _in_parts(problem, operands, is_hot=True),
        lambda: _in_parts(problem, operands, is_hot=False),
    )
