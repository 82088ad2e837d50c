"""How a contraction with indices is cut into programs."""

import math
from typing import NamedTuple

from jaxops._backends.common.nest_layout import MANY_RESULTS, Axes, ProductLayout
from jaxops._backends.triton.dense.tiles import VECTOR_BYTES
from jaxops._backends.triton.rows.launches import STORES
from jaxops._backends.triton.rows.layout import KeyedRows
from jaxops._backends.triton.rows.tiling import COPY_SHAPES, RowTiles, fitted, run_tilings
from jaxops._core.arrays import ceil_div
from jaxops._core.devices import Gpu
from jaxops._core.precision import Arithmetic
from jaxops._ir.labels import Term
from jaxops._ir.patterns import Grouping

ROWS_BY_ATOMICS, ROWS_BY_STORES = "grouped matmul, atomics", "grouped matmul, plain stores"
ROWS_BY_SORTING, MATRICES = "grouped matmul, then a sorted sum", "grouped matmul into the matrices"

# With fewer results than a warp has threads, lanes share each sum however it lies in memory.
FEWEST_LANES = 32


class ProductTiles(NamedTuple):
    cut: RowTiles
    depth: int

    @property
    def method(self) -> str:
        return self.cut.method

    def __str__(self) -> str:
        return f"products, {self.cut}{f', {self.depth} terms at a time' * (self.depth > 1)}"


class GroupedTiles(NamedTuple):
    method: str
    rows: int
    depth: int
    columns: int
    warps: int
    stages: int
    longest: int  # the rows of a piece
    gpu: Gpu

    def __str__(self) -> str:
        shape = f"{self.rows} rows by {self.depth} by {self.columns}"
        return (
            f"{self.method}, {shape}, {self.longest} rows a piece, {self.warps} warps, {self.stages} stages"
        )


def shared_terms(layout: ProductLayout) -> int:
    """The length of each row's sum if lanes should share it, else 1."""
    axes = layout.axes
    if (results := axes.size((*axes.row, *axes.column))) >= MANY_RESULTS or layout.contiguous_terms > 1:
        return layout.contiguous_terms
    strides = {digits[0][2] for term in axes.spec.factors if (digits := axes.access(term).depth)}
    return axes.size(axes.depth) if strides == {1} or results < FEWEST_LANES else 1


def store_tilings(layout: ProductLayout, words: int) -> list[ProductTiles]:
    """`words` is the registers that an element takes."""
    axes = layout.axes
    tilings = []
    for elements, warps in COPY_SHAPES:
        depth = fitted(shared_terms(layout), 128)
        columns = fitted(axes.size(axes.column), max(min(elements // words // depth, 256), 1))
        # Narrow rows spend their registers on indices and addresses.
        rows = fitted(axes.size(axes.row), max(elements // words // max(depth * columns, 4), 1))
        tilings.append(ProductTiles(RowTiles(STORES, rows, columns, warps), depth))
    return list(dict.fromkeys(tilings))


def outer_tilings(axes: Axes, words: int, gpu: Gpu) -> list[ProductTiles]:
    """The largest tile that still gives every core a program comes first."""
    length, width, _, batch = axes.counts
    shapes = [(64, 64, 4), (32, 64, 4), (32, 32, 2), (16, 32, 2)]
    # Without vector loads, a thread holds several columns only if the tile is wider than its threads.
    if axes.sizes[axes.column[-1]] % 4:
        shapes = [(8, 128, 1), (8, 64, 1), (4, 128, 1)]
    cuts = [
        RowTiles(STORES, fitted(length, rows // words), fitted(width, columns), warps)
        for rows, columns, warps in shapes
    ]
    cuts.sort(key=lambda cut: -min(batch * cut.programs(length, width), gpu.cores))
    return [ProductTiles(cut, 1) for cut in dict.fromkeys(cuts)]


def scatter_tilings(
    layout: ProductLayout, places: KeyedRows, method: str, words: int, gpu: Gpu
) -> list[ProductTiles]:
    depth = fitted(layout.contiguous_terms, 4)
    # A product holds a factor beside its running value, and more indices than a scatter does.
    cuts = run_tilings(places, method, 2 * words * depth, gpu)
    return [ProductTiles(cut, depth) for cut in cuts]


def load_bytes(axes: Axes, term: Term, itemsize: int) -> int:
    """What one address serves: more than an element where a tile lies in aligned runs of memory."""
    innermost = next(label for label in reversed(term) if axes.sizes[label] > 1)
    is_run = innermost in (*axes.depth, *axes.column)
    return math.gcd(axes.sizes[innermost] * itemsize, VECTOR_BYTES) if is_run else itemsize


def grouped_tilings(
    axes: Axes, grouping: Grouping, method: str, arithmetic: Arithmetic, itemsize: int, gpu: Gpu
) -> list[GroupedTiles]:
    """`itemsize` is that of the widest factor."""
    length, width, depth, batch = axes.counts
    terms = (axes.spec.tensors[at] for at in (grouping.left, grouping.matrix, grouping.right))
    # Large tiles outgrow the registers if each element has its own address, or each product several steps.
    is_lean = all(load_bytes(axes, term, itemsize) == VECTOR_BYTES for term in terms) and (
        arithmetic.dtype.itemsize == 2 or arithmetic.mode == "tf32"
    )
    side = 128 if is_lean else 64 if arithmetic.on_tensor_cores else 32
    # Before Hopper the factors pass through registers too, which leaves room for half as many.
    is_direct = gpu.compute_capability >= 90
    step = (128 if is_lean and is_direct else 64) // max(itemsize, arithmetic.dtype.itemsize, 2)
    tilings = []
    shapes = ((side, side), (side // 2, side), (side // 2, side // 2), (side, side // 2))
    for tall, broad in shapes[is_lean and not is_direct :]:
        columns = fitted(width, broad, 16)
        if method == MATRICES:
            rows, deep = max(step, 16), fitted(depth, tall, 16)
            tiles = ceil_div(depth, deep) * ceil_div(width, columns) * batch
            # Groups are cut only where one alone could not occupy the GPU.
            wanted = length if tiles >= gpu.cores else max(length * tiles // (4 * gpu.cores), 4 * rows)
            longest, result, loaded = ceil_div(wanted, rows) * rows, deep * columns, rows * (deep + columns)
        else:
            rows, deep = fitted(length // grouping.groups // 2, tall, 16), fitted(depth, step, 16)
            longest, result, loaded = rows, rows * columns, deep * (rows + columns)
        stages = 3 if 4 * loaded * itemsize <= gpu.shared_memory else 2
        warps = 8 if result >= side * side // 2 and side > 32 else 4
        tilings.append(GroupedTiles(method, rows, deep, columns, warps, stages, longest, gpu))
    return list(dict.fromkeys(tilings))
