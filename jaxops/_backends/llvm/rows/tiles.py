"""The sink that stores rows which are tiles of a dense result, as a matmul does.

A panel is the tiles along the last axis of the rows. They share some vectors, which a task copies together.
At a ragged edge a tile moves back, and writes again what its neighbour writes.
"""

import math

import numpy as np
from llvmlite import ir

from jaxops._backends.llvm.code import I32, Int
from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.program import Program, StageCode
from jaxops._backends.llvm.rows.effort import bytes_a_row, effort, threads_for
from jaxops._backends.llvm.rows.lanes import lanes_of
from jaxops._backends.llvm.rows.source import Source
from jaxops._backends.llvm.rows.walk import Addresses, Walk
from jaxops._backends.llvm.rows.work import Array, RowWork
from jaxops._core.arrays import ceil_div
from jaxops._ir.axes import Axis, extent
from jaxops._ir.labels import row_major_strides

WANTED_TASKS = 64
SHORTEST_RUN = 16  # tiles, which repay a copy


def _walked(work: RowWork, factor: int) -> list[Axis]:
    """The axes of a factor's copy."""
    return [*(axis for axis in work.depth if axis.strides[factor]), work.columns[-1]]


def _read_as(work: RowWork, factor: int) -> str:
    dtypes = (dtype for at, dtype in work.body.operands.items() if work.read(at)[0] == factor)
    return next(dtypes, work.body.dtype).name


def _reading_copies(work: RowWork) -> RowWork:
    factors = list(work.factors)
    rows, depth, columns = (
        [Axis(size, list(strides)) for size, strides in axes]
        for axes in (work.rows, work.depth, work.columns)
    )
    copied = work._replace(factors=factors, rows=rows, depth=depth, columns=columns)
    for at in work.schedule.packed:
        factors[at], axes = Array(_read_as(work, at)), _walked(copied, at)
        for axis, stride in zip(axes, row_major_strides([axis.size for axis in axes])):
            axis.strides[at] = stride  # type: ignore[index]
        for axis in rows:
            axis.strides[at] = 0  # type: ignore[index]
    return copied


def _pack(given: Source, copied: Source, at: int, first_row: Int) -> None:
    work, dtype = given.work, np.dtype(copied.work.factors[at].dtype)
    lanes = lanes_of(given.code, dtype)
    walk = Walk(given.code, [work.factors[at].itemsize, dtype.itemsize])
    pairs = zip(_walked(work, at), _walked(copied.work, at))
    *outer, inner = (Axis(old.size, [old.strides[at], new.strides[at]]) for old, new in pairs)

    def copy(places: Addresses, width: int) -> None:
        lanes.store(lanes.load(places[0], work.factors[at].dtype, width), places[1], dtype.name)

    starts = [given.walk.moved(given.bases, work.rows, first_row)[at], copied.bases[at]]
    walk.each(
        starts, outer, lambda addresses: walk.along(addresses, inner, given.vector, copy, unrolled=True)
    )


def generate(work: RowWork, processor: Processor, length: int | None) -> Program:
    *counts, tiles = (ceil_div(axis.size, step) for axis, step in zip(work.rows, work.schedule.tile))
    panels = math.prod(counts)
    length = length or max(
        ceil_div(tiles, ceil_div(WANTED_TASKS, panels)), SHORTEST_RUN * bool(work.schedule.packed)
    )
    runs, module = ceil_div(tiles, length), ir.Module()
    code = StageCode(module, "tiles")
    given, source = Source(code, work, processor), Source(code, _reading_copies(work), processor)
    unchecked = Source(code, source.work, processor, has_nans=False)
    scratch = code.reserve(work.row_bytes)
    for at in work.schedule.packed:
        nbytes = extent(_walked(work, at)) * source.work.factors[at].itemsize
        source.bases[at] = unchecked.bases[at] = code.reserve(nbytes)
    weights = row_major_strides([axis.size for axis in work.rows])

    def offset(axis: int, tile: Int) -> Int:
        return (tile * work.schedule.tile[axis]).at_most(
            work.rows[axis].size - work.schedule.tile[axis]
        ) * weights[axis]

    def store_tiles(source: Source, panel: Int, start: Int) -> None:
        with code.loop(start, (start + length).at_most(tiles)) as tile:
            number = panel + offset(len(counts), tile)
            with source.new_row(scratch) as row:
                source.add(row, number)
                source.write(row, source.work.rows, number)

    with code.tasks() as task:
        panel, start = code.integer(0), task % runs * length
        for axis, below in enumerate(row_major_strides(counts)):
            panel += offset(axis, task // (runs * below) % counts[axis])
        for at in work.schedule.packed:
            _pack(given, source, at, panel)
        if not work.schedule.has_nan_flag:
            store_tiles(source, panel, start)
        else:
            with code.builder.if_else(code.load(given.keys, I32).compared("==", 0)) as (without, with_nans):
                with without:
                    store_tiles(unchecked, panel, start)
                with with_nans:
                    store_tiles(source, panel, start)
    threads = threads_for(int(panels * tiles * bytes_a_row(work) * effort(work.body)))
    stage = code.stage(panels * runs, threads)
    return Program(module, [stage], extent(work.rows) * work.result.itemsize, 0)
