"""The sequences of launches that make up a gather or a scatter on the Triton kernels."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._backends.triton.launch import KERNEL_FLOATS, Launch, Launcher, triton_dtype
from jaxops._backends.triton.reductions import REDUCTIONS
from jaxops._backends.triton.rows.layout import KeyedRows, Rows, dense_rows, keyed_rows
from jaxops._backends.triton.rows.tiling import RowTiles, copy_tilings, edge_tiles
from jaxops._backends.triton.source import reducer
from jaxops._core.arrays import cast, ceil_div
from jaxops._core.operation import Problem
from jaxops._ir.nest import Nest, Old
from jaxops._ir.reductions import MAX, Reduction
from jaxops._ir.types import ArrayType, accumulator_dtype
from jaxops._ops.index.bits import narrowed_onto
from jaxops._ops.index.keys import PADDING, clamped, is_last, sort_keys

STORES, ATOMICS, RUNS, SORTED_RUNS = "plain stores", "atomics", "reduce runs", "sort the indices, reduce runs"
# Entries are sorted this many at a time before atomics, so that a hot target gets few of them.
LOCAL_SORT = 1024


class Tile(NamedTuple):
    width: int
    rows: int
    columns: int
    steps: int = 1
    streams: int = 1


class Step(NamedTuple):
    """What one launch does with its rows."""

    x: Rows
    entries: Any  # a `Rows`, or whatever `LOAD` takes. Triton keeps the name `values` for itself.
    tile: Tile
    total: Any = None  # the dtype in which rows combine
    reducer: Any = None
    reads_x: bool = False
    # For atomics.
    atomic: str | None = None
    nan_shift: int = 0  # unless it is 0, x holds floats as integers of the same order
    # For sorted runs.
    edges: Rows | None = None
    final: bool = False
    identity: Any = 0
    gives_position: bool = False
    per_batch: int = 1
    pair_stride: int = 0


class Source(NamedTuple):
    """How a kernel comes by its rows: its first input, the layout of that, and the function that loads."""

    updates: Any
    rows: Any
    load: Any
    dtype: np.dtype
    fuses: bool = True


def _stored(array: jax.Array, rows: Rows) -> Source:
    from jaxops._backends.triton.rows.kernels import stored_rows

    return Source(array, rows, stored_rows, array.dtype)


def loadable(array: jax.Array) -> jax.Array:
    """Triton's pointers do not reach bools, 8-bit floats or integers of under a byte alike on all GPUs."""
    if array.dtype in KERNEL_FLOATS or array.dtype.kind in "iu":
        return array
    return cast(array, jnp.float32 if jnp.issubdtype(array.dtype, jnp.floating) else jnp.int8)


def total_dtype(dtype: np.dtype) -> np.dtype:
    if jnp.issubdtype(dtype, jnp.floating):
        return accumulator_dtype(dtype)
    return np.dtype("int32") if dtype.itemsize < 4 else dtype


def sorted_in_blocks(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The keys in order within each block, and where each came from. Added padding stays at the end."""
    block = min(LOCAL_SORT, keys.size)
    blocks = jnp.pad(keys, (0, -keys.size % block), constant_values=jnp.iinfo(keys.dtype).max)
    keys, order = sort_keys(blocks.reshape(-1, block))
    return keys.ravel(), order.ravel()


@dataclasses.dataclass(frozen=True)
class Scattering:
    spec: Nest
    layout: KeyedRows
    tiles: RowTiles
    launcher: Launcher

    def _launch(
        self, kernel: Any, source: Source, inputs: list[Any], total: np.dtype, *scratch: Any, **fields: Any
    ) -> Any:
        """The last of `inputs` is x. `fields` are those of the `Step`."""
        tiles, width, x, reduction = self.tiles, self.layout.width, inputs[-1], self.spec.reduction
        tile = Tile(width, tiles.rows, tiles.columns, tiles.steps, tiles.streams)
        combining = reducer(reduction) if reduction in REDUCTIONS else None
        step = Step(self.layout.x, source.rows, tile, triton_dtype(total), combining, **fields)
        constants = {"S": step, "LOAD": source.load}
        programs, outputs = tiles.programs(source.rows.length, width), (ArrayType(x.shape, x.dtype), *scratch)
        launch = Launch(kernel, programs, outputs, constants, tiles.warps, in_place=True, fuses=source.fuses)
        return self.launcher(launch, [source.updates, *inputs])

    def store(self, x: Any, source: Source, keys: Any, reads_x: bool) -> jax.Array:
        from jaxops._backends.triton.rows.kernels import jaxops_scatter_unique

        (x,) = self._launch(jaxops_scatter_unique, source, [keys, x], total_dtype(x.dtype), reads_x=reads_x)
        return x

    def with_atomics(self, x: Any, source: Source, keys: Any) -> jax.Array:
        from jaxops._backends.triton.rows.kernels import jaxops_scatter_atomic

        reduction, total = self.spec.reduction, total_dtype(x.dtype)
        if self.spec.old is Old.REPLACED:
            clearing = dataclasses.replace(self, tiles=copy_tilings(self.layout, STORES)[0])
            identity, everywhere = reduction.identity(x.dtype), Rows(source.rows.length, (), (), 0, False)
            x = clearing.store(x, _stored(jnp.asarray(identity), everywhere), keys, reads_x=False)
        as_integers = reduction.compares and jnp.issubdtype(total, jnp.floating)
        shift = _nan_shift(total, reduction) if as_integers else 0
        wide = _ordered_bits(cast(x, total), shift) if as_integers else cast(x, total)
        inputs, atomic = [*sorted_in_blocks(keys), wide], REDUCTIONS[reduction].atomic
        (wide,) = self._launch(jaxops_scatter_atomic, source, inputs, total, atomic=atomic, nan_shift=shift)
        if as_integers:
            wide = lax.bitcast_convert_type(_flip_negatives(wide - shift), total)
        return cast(wide, x.dtype) if self.spec.is_blank else narrowed_onto(x, wide)

    def by_runs(self, x: Any, source: Source, keys: Any, order: Any) -> jax.Array:
        from jaxops._backends.triton.rows.kernels import jaxops_scatter_sorted

        reduction, layout = self.spec.reduction, self.layout
        total = total_dtype(source.dtype if reduction.gives_position else x.dtype)
        second, seconds, current = x.dtype if reduction.gives_position else total, None, self
        while True:
            chunks = ceil_div(source.rows.length, current.tiles.chunk)
            edges, shape = dense_rows(2 * chunks, layout.width), (2 * chunks, layout.width)
            x, keys, totals, seconds = current._launch(
                jaxops_scatter_sorted,
                source,
                [seconds, keys, order, x],
                total,
                ArrayType(shape[:1], keys.dtype),
                ArrayType(shape, total),
                ArrayType(shape, second) if reduction.leader else None,
                reads_x=self.spec.reads_old,
                edges=edges,
                final=chunks == 1,
                identity=reduction.identity(total).item(),
                gives_position=reduction.gives_position,
                per_batch=layout.per_batch,
                pair_stride=layout.pair_stride,
            )
            if chunks == 1:
                return x
            source, order = _stored(totals, edges), None
            current = dataclasses.replace(self, tiles=edge_tiles(RUNS, edges.length, layout.width))

    def stored_by_runs(self, x: Any, updates: Any, keys: Any, order: Any = None) -> jax.Array:
        if self.tiles.method == SORTED_RUNS:
            keys, order = sort_keys(keys)
        elif order is not None:
            keys = keys.at[order := order.ravel()].get(mode="clip")
        return self.by_runs(x, _stored(updates, self.layout.values), keys, order)


def _flip_negatives(bits: jax.Array) -> jax.Array:
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _nan_shift(dtype: np.dtype, reduction: Reduction) -> int:
    """It wraps the NaNs at the losing end round to the winning one, and can be undone."""
    nans = (1 << jnp.finfo(dtype).nmant) - 1
    return -nans if reduction is MAX else nans


def _ordered_bits(x: jax.Array, nan_shift: int) -> jax.Array:
    """The encoding of the kernel's function of this name. Atomics compare integers only."""
    bits = lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))
    return _flip_negatives(bits) + nan_shift


def scatter(problem: Problem[Nest], tiles: RowTiles, launcher: Launcher, *operands: jax.Array) -> jax.Array:
    spec, layout, x = problem.spec, keyed_rows(problem), operands[0]
    (updates,), indices, orders = spec.unpack(operands)
    scattering = Scattering(spec, layout, tiles, launcher)
    keys = layout.space.keys(indices, layout.order)
    old, x, updates = x, loadable(x), loadable(updates)
    if tiles.method == STORES:
        if not spec.addressing.is_unique:
            keys = jnp.where(is_last(keys, layout.space.count, spec.addressing.is_sorted), keys, PADDING)
        x = scattering.store(x, _stored(updates, layout.values), keys, spec.reads_old)
    elif tiles.method == ATOMICS:
        x = scattering.with_atomics(x, _stored(updates, layout.values), keys)
    else:
        x = scattering.stored_by_runs(x, updates, keys, next((x for x in orders if x is not None), None))
    return cast(x, old.dtype) if spec.is_blank else narrowed_onto(old, x)


def gather(problem: Problem[Nest], tiles: RowTiles, launcher: Launcher, *operands: jax.Array) -> jax.Array:
    from jaxops._backends.triton.rows.kernels import jaxops_gather

    (x,), indices, _ = problem.spec.unpack(operands)
    layout, addressing = keyed_rows(problem), problem.spec.addressing
    inside = clamped(addressing, x.shape, indices)[1] if addressing.in_bounds else indices
    x, fill = loadable(x), loadable(jnp.asarray(problem.spec.empty))
    constants = {"S": Step(layout.x, layout.values, Tile(layout.width, tiles.rows, tiles.columns))}
    programs = tiles.programs(layout.values.length, layout.width)
    launch = Launch(
        jaxops_gather, programs, (ArrayType(problem.result.shape, x.dtype),), constants, tiles.warps
    )
    (out,) = launcher(launch, [x, layout.space.keys(inside, layout.order), fill])
    return cast(out, problem.result.dtype)
