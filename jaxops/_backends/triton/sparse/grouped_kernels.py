"""Matrix work in Triton. A program takes a piece of one group's rows, and gathers them as it loads.

`G` is a `grouped_launches.Grouped`. `factors` are those of left, matrix and right that are inputs, and then
the scales.
"""

import triton
import triton.language as tl

from jaxops._backends.triton.library import offsets_of, rounded_to_tf32
from jaxops._backends.triton.sparse.access import load_indices, row_offsets


@triton.jit
def _piece(pieces: tl.tensor, BLOCKS: tl.constexpr, G: tl.constexpr) -> tuple:
    """Programs that share a piece's rows are neighbours, so that they find them in the cache."""
    program = tl.program_id(0)
    number = program // (BLOCKS * G.batches)
    group, start, stop = (
        tl.load(pieces + 3 * number),
        tl.load(pieces + 3 * number + 1),
        tl.load(pieces + 3 * number + 2),
    )
    return number, group, start, stop, program // BLOCKS % G.batches, program % BLOCKS


@triton.jit
def _entries(indices: tl.tuple, order: tl.tensor, rank: tl.tensor, stop: tl.tensor, G: tl.constexpr) -> tuple:
    row = tl.load(order + rank, rank < stop, 0) if order is not None else tl.where(rank < stop, rank, 0)
    chosen, live = load_indices(indices, row, row, 1, G.indices)
    return row, chosen, live & (rank < stop)


@triton.jit
def _rows(
    array: tl.tensor, chosen: tl.tuple, row: tl.tensor, batch: tl.tensor, ACCESS: tl.constexpr
) -> tl.tensor:
    return array + (row_offsets(chosen, row, ACCESS) + offsets_of(batch, ACCESS.batch, ACCESS.wide))


@triton.jit
def _scaled(
    values: tl.tensor, factors: tl.tuple, chosen: tl.tuple, row: tl.tensor, batch: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    for s in tl.static_range(len(G.scales)):
        values *= tl.load(
            _rows(factors[len(factors) - len(G.scales) + s], chosen, row, batch, G.scales[s])
        ).to(values.dtype)
    return values


@triton.jit
def _factor(values: tl.tensor, G: tl.constexpr) -> tl.tensor:
    values = values.to(G.factor)
    return rounded_to_tf32(values) if G.precision == "tf32" else values


@triton.jit
def _times_matrix(
    left: tl.tensor, matrix: tl.tensor, column: tl.tensor, depth_stop: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    total = tl.zeros((G.tile.rows, G.tile.columns), G.total)
    matrix += offsets_of(column, G.matrix.column, G.matrix.wide)
    for start in range(0, depth_stop, G.tile.depth):
        depth = start + tl.arange(0, G.tile.depth)
        across, down = depth[None, :], depth[:, None]
        a = tl.load(left + offsets_of(across, G.left.depth, G.left.wide), across < G.depth, 0)
        b = tl.load(
            matrix + offsets_of(down, G.matrix.depth, G.matrix.wide), (down < G.depth) & (column < G.width), 0
        )
        a, b = _factor(a, G), _factor(b, G)
        total = tl.dot(a, b, total, input_precision=G.precision, out_dtype=G.total)
    return total


@triton.jit
def jaxops_grouped_rows(
    factors: tl.tuple, indices: tl.tuple, order: tl.tensor, pieces: tl.tensor, out: tl.tensor, G: tl.constexpr
) -> None:
    """Rows times their matrix; or, for `G.scores`, the dot product of that with the rows of `right`."""
    blocks: tl.constexpr = (G.width + G.tile.columns - 1) // G.tile.columns
    number, group, start, stop, batch, block = _piece(pieces, 1 if G.scores else blocks, G)
    slot = tl.arange(0, G.tile.rows)[:, None]
    row, chosen, live = _entries(indices, order, start + slot, stop, G)
    left = _rows(factors[0], chosen, row, batch, G.left)
    matrix = _rows(factors[1], (), group, batch, G.matrix)
    depth_stop = tl.where(start < stop, G.depth, 0)
    if G.scores:
        right = _rows(factors[2], chosen, row, batch, G.right)
        total = tl.zeros((G.tile.rows, 1), G.total)
        for first in range(0, G.width, G.tile.columns):
            columns = first + tl.arange(0, G.tile.columns)[None, :]
            other = tl.load(right + offsets_of(columns, G.right.column, G.right.wide), columns < G.width, 0)
            product = _times_matrix(left, matrix, columns, depth_stop, G)
            total += tl.sum(tl.where(columns < G.width, product * other.to(G.total), 0), 1, keep_dims=True)
        column = tl.zeros((1, 1), tl.int32)
    else:
        column = block * G.tile.columns + tl.arange(0, G.tile.columns)[None, :]
        total = _times_matrix(left, matrix, column, depth_stop, G)
    total = _scaled(total, factors, chosen, row, batch, G)

    if G.to_slots:
        row = number * G.tile.rows + slot
    places = _rows(out, chosen, row, batch, G.out) + offsets_of(column, G.out.column, G.out.wide)
    if G.to_slots:
        tl.store(places, tl.where(live, total, 0), column < G.width)
    elif G.atomic:
        tl.atomic_add(places, total, live & (column < G.width), sem="relaxed")
    else:
        tl.store(places, total.to(out.dtype.element_ty), live & (column < G.width))


@triton.jit
def jaxops_grouped_matrices(
    factors: tl.tuple,
    indices: tl.tuple,
    order: tl.tensor,
    pieces: tl.tensor,
    out: tl.tensor,
    extra: tl.tensor,
    owners: tl.tensor,
    G: tl.constexpr,
) -> None:
    """The sum over a piece of left^T right. A group's first piece goes to `out`, its others to `extra`."""
    blocks: tl.constexpr = (G.width + G.tile.columns - 1) // G.tile.columns
    tiles: tl.constexpr = (G.depth + G.tile.depth - 1) // G.tile.depth * blocks
    number, group, start, stop, batch, block = _piece(pieces, tiles, G)
    depth = block // blocks * G.tile.depth + tl.arange(0, G.tile.depth)
    column = block % blocks * G.tile.columns + tl.arange(0, G.tile.columns)[None, :]
    total = tl.zeros((G.tile.depth, G.tile.columns), G.total)
    for first in range(start, stop, G.tile.rows):
        rank = first + tl.arange(0, G.tile.rows)[:, None]
        row, chosen, live = _entries(indices, order, rank, stop, G)
        a = _rows(factors[0], chosen, row, batch, G.left) + offsets_of(
            depth[None, :], G.left.depth, G.left.wide
        )
        b = _rows(factors[1], chosen, row, batch, G.right) + offsets_of(column, G.right.column, G.right.wide)
        a, b = tl.load(a, live & (depth < G.depth), 0), tl.load(b, live & (column < G.width), 0)
        if len(G.scales) > 0:
            a = tl.where(live, _scaled(a.to(G.total), factors, chosen, row, batch, G), 0)
        if G.precision == "tf32x3":  # Triton would transpose in 4-byte copies; arithmetic makes them 16
            a, b = a + 0.0, b + 0.0
        a, b = tl.trans(_factor(a, G)), _factor(b, G)
        total = tl.dot(a, b, total, input_precision=G.precision, out_dtype=G.total)

    depth = depth[:, None]
    mask = (depth < G.depth) & (column < G.width)
    is_first = tl.load(pieces + 3 * (number - 1), number > 0, -1) != group
    within = offsets_of(depth, G.matrix.depth, G.matrix.wide)
    within = within + offsets_of(column, G.matrix.column, G.matrix.wide)
    tl.store(_rows(out, (), group, batch, G.matrix) + within, total.to(out.dtype.element_ty), mask & is_first)
    if extra is not None:
        spare = _rows(extra, (), number - group - 1, batch, G.out)
        tl.store(spare + (depth * G.width + column), total, mask & ~is_first)
        tl.store(owners + (number - group - 1), group, ~is_first & (batch + block == 0))
