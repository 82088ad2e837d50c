"""Order rows by their group, and cut the groups into pieces."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._backends.common.ordering import Ordering
from jaxops._backends.triton.launch import Launch, Launcher
from jaxops._core.arrays import ceil_div, ceil_power_of_two
from jaxops._ir.types import ArrayType

# Counting compares each key with every group. Past these, a radix sort does less.
MOST_GROUPS, MOST_COMPARISONS = 256, 1 << 26
TILE_ELEMENTS = 4096
MOST_COUNTS = 1 << 14  # every program reads them all


class Buckets(NamedTuple):
    """A program takes a block: `steps` tiles of `rows` keys, each compared with `lanes` groups."""

    length: int
    groups: int
    lanes: int
    rows: int
    steps: int
    blocks: int


def _by_counting(
    keys: jax.Array, groups: int, longest: int, launcher: Launcher
) -> tuple[jax.Array, jax.Array]:
    from jaxops._backends.triton.sparse import bucket_kernels as kernels

    lanes = max(ceil_power_of_two(groups), 8)
    rows = TILE_ELEMENTS // lanes
    steps = ceil_div(keys.size, rows * (MOST_COUNTS // lanes))
    buckets = Buckets(keys.size, groups, lanes, rows, steps, ceil_div(keys.size, rows * steps))

    def launch(kernel: Any, programs: int, shape: tuple[int, ...], *inputs: Any, **more: int) -> jax.Array:
        outputs = (ArrayType(shape, np.dtype("int32")),)
        return launcher(Launch(kernel, programs, outputs, {"B": buckets, **more}, warps=8), inputs)[0]

    counts = launch(kernels.jaxops_count_groups, buckets.blocks, (buckets.blocks, lanes), keys)
    order = launch(kernels.jaxops_order_groups, buckets.blocks, keys.shape, keys, counts)
    pieces = groups + (keys.size - 1) // longest
    cut = (kernels.jaxops_cut_groups, ceil_div(pieces, rows), (pieces, 3), counts)
    return order, launch(*cut, LONGEST=longest, PIECES=pieces)


def ordered_pieces(
    ordering: Ordering, indices: Sequence[Any], orders: Sequence[Any], longest: int, launcher: Launcher
) -> tuple[jax.Array | None, jax.Array]:
    """The entry at each rank, or None if none has moved; and each piece's group, start and stop."""
    groups = ordering.space.count
    if ordering.needs_sort and groups <= MOST_GROUPS and groups * ordering.length <= MOST_COMPARISONS:
        return _by_counting(ordering.keys(indices), groups, longest, launcher)
    keys, order = ordering.in_order(indices, orders)
    return order, jnp.stack(ordering.pieces(keys, longest), -1)
