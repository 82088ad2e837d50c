"""The sequences of launches that make up a gather or a scatter on the Triton kernels."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._backends.triton.launch import KERNEL_FLOATS, Launch, Launcher, triton_dtype
from jaxops._backends.triton.rows.layout import KeyedRows, Rows, dense_rows, keyed_rows
from jaxops._backends.triton.rows.tiling import Tiles, copy_tilings, edge_tiles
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
    """What one launch of a scatter does with its rows."""

    reduction: str
    reads_x: bool
    ordered: bool = False  # rows are reached through a sort's order
    paired: bool = False
    has_seconds: bool = False
    final: bool = False
    identity: Any = 0
    per_batch: int = 1
    pair_stride: int = 0


class Source(NamedTuple):
    """A kernel, and how it comes by its rows: its first inputs, their layout, and the function that loads."""

    arrays: tuple[Any, ...]
    rows: Any
    load: Any
    kernel: Any


def _stored(array: jax.Array, rows: Rows, kernel: Any) -> Source:
    from jaxops._backends.triton.rows.kernels import stored_rows

    return Source((array,), rows, stored_rows, kernel)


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
    tiles: Tiles
    launcher: Launcher

    def launch(
        self,
        kernel: Any,
        inputs: list[Any],
        rows: Rows,
        step: Step,
        total: np.dtype,
        scratch: Any = (),
        **more: Any,
    ) -> Any:
        tiles, width, x = self.tiles, self.layout.width, inputs[-1]
        tile = Tile(width, tiles.rows, tiles.columns, tiles.steps, tiles.streams)
        constants = {
            "X": self.layout.x,
            "VALUES": rows,
            "TILE": tile,
            "STEP": step,
            "TOTAL": triton_dtype(total),
            **more,
        }
        outputs = (ArrayType(x.shape, x.dtype), *scratch)
        programs = tiles.programs(rows.length, width)
        return self.launcher(Launch(kernel, programs, outputs, constants, tiles.warps, in_place=True), inputs)

    def store(self, x: Any, updates: Any, keys: Any, rows: Rows, reads_x: bool) -> jax.Array:
        from jaxops._backends.triton.rows.kernels import jaxops_scatter_unique

        step = Step(self.spec.reduction.name, reads_x)
        return self.launch(jaxops_scatter_unique, [updates, keys, x], rows, step, total_dtype(x.dtype))[0]

    def with_atomics(self, x: Any, source: Source, keys: Any) -> jax.Array:
        reduction, rows, total = self.spec.reduction, source.rows, total_dtype(x.dtype)
        if self.spec.old is Old.REPLACED:
            clearing = dataclasses.replace(self, tiles=copy_tilings(self.layout, STORES)[0])
            everywhere = Rows(rows.length, (), (), 0, False)
            x = clearing.store(x, jnp.asarray(reduction.identity(x.dtype)), keys, everywhere, reads_x=False)
        keys, order = sorted_in_blocks(keys)
        as_integers = reduction.compares and jnp.issubdtype(total, jnp.floating)
        wide = _ordered_bits(cast(x, total), reduction) if as_integers else cast(x, total)
        inputs = [*source.arrays, keys, order, wide]
        (wide,) = self.launch(
            source.kernel, inputs, rows, Step(reduction.name, True), total, LOAD=source.load
        )
        if as_integers:
            wide = lax.bitcast_convert_type(_flip_negatives(wide - _nan_shift(total, reduction)), total)
        return cast(wide, x.dtype) if self.spec.is_blank else narrowed_onto(x, wide)

    def by_runs(self, x: Any, source: Source, keys: Any, order: Any) -> jax.Array:
        from jaxops._backends.triton.rows.kernels import jaxops_scatter_sorted

        reduction, layout = self.spec.reduction, self.layout
        is_arg = reduction.gives_position
        total = total_dtype(source.arrays[0].dtype if is_arg else x.dtype)
        second = x.dtype if is_arg else total
        step = Step(
            reduction.name,
            self.spec.reads_old,
            paired=reduction.leader is not None,
            identity=reduction.identity(total).item(),
            per_batch=layout.per_batch,
            pair_stride=layout.pair_stride,
        )
        seconds, current = None, self
        while not step.final:
            chunks = ceil_div(source.rows.length, current.tiles.chunk)
            step = step._replace(
                ordered=order is not None, has_seconds=seconds is not None, final=chunks == 1
            )
            edges, shape = dense_rows(2 * chunks, layout.width), (2 * chunks, layout.width)
            scratch = [(shape[:1], keys.dtype), (shape, total), (shape if step.paired else (1,), second)]
            x, keys, totals, seconds = current.launch(
                source.kernel,
                [*source.arrays, seconds, keys, order, x],
                source.rows,
                step,
                total,
                [ArrayType(*array) for array in scratch],
                LOAD=source.load,
                EDGES=edges,
                SECOND=triton_dtype(second),
            )
            source, order = _stored(totals, edges, jaxops_scatter_sorted), None
            current = dataclasses.replace(self, tiles=edge_tiles(RUNS, edges.length, layout.width))
        return x

    def stored_by_runs(self, x: Any, updates: Any, keys: Any, order: Any = None) -> jax.Array:
        from jaxops._backends.triton.rows.kernels import jaxops_scatter_sorted

        if self.tiles.method == SORTED_RUNS:
            keys, order = sort_keys(keys)
        elif order is not None:
            keys = keys.at[order := order.ravel()].get(mode="clip")
        return self.by_runs(x, _stored(updates, self.layout.values, jaxops_scatter_sorted), keys, order)


def _flip_negatives(bits: jax.Array) -> jax.Array:
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _nan_shift(dtype: np.dtype, reduction: Reduction) -> int:
    """It wraps the NaNs at the losing end round to the winning one, and can be undone."""
    nans = (1 << jnp.finfo(dtype).nmant) - 1
    return -nans if reduction is MAX else nans


def _ordered_bits(x: jax.Array, reduction: Reduction) -> jax.Array:
    """The encoding of the kernel's function of this name. Atomics compare integers only."""
    bits = lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))
    return _flip_negatives(bits) + _nan_shift(x.dtype, reduction)


def scatter(problem: Problem[Nest], tiles: Tiles, launcher: Launcher, *operands: jax.Array) -> jax.Array:
    from jaxops._backends.triton.rows.kernels import jaxops_scatter_atomic

    spec, layout, x = problem.spec, keyed_rows(problem), operands[0]
    (updates,), indices, orders = spec.unpack(operands)
    scattering = Scattering(spec, layout, tiles, launcher)
    keys = layout.space.keys(indices, layout.order)
    old, x, updates = x, loadable(x), loadable(updates)
    if tiles.method == STORES:
        if not spec.addressing.is_unique:
            keys = jnp.where(is_last(keys, layout.space.count, spec.addressing.is_sorted), keys, PADDING)
        x = scattering.store(x, updates, keys, layout.values, spec.reads_old)
    elif tiles.method == ATOMICS:
        x = scattering.with_atomics(x, _stored(updates, layout.values, jaxops_scatter_atomic), keys)
    else:
        x = scattering.stored_by_runs(x, updates, keys, next((x for x in orders if x is not None), None))
    return cast(x, old.dtype) if spec.is_blank else narrowed_onto(old, x)


def gather(problem: Problem[Nest], tiles: Tiles, launcher: Launcher, *operands: jax.Array) -> jax.Array:
    from jaxops._backends.triton.rows.kernels import jaxops_gather

    (x,), indices, _ = problem.spec.unpack(operands)
    layout, addressing = keyed_rows(problem), problem.spec.addressing
    inside = clamped(addressing, x.shape, indices)[1] if addressing.in_bounds else indices
    x, fill = loadable(x), loadable(jnp.asarray(problem.spec.empty))
    constants = {
        "X": layout.x,
        "VALUES": layout.values,
        "TILE": Tile(layout.width, tiles.rows, tiles.columns),
    }
    programs = tiles.programs(layout.values.length, layout.width)
    launch = Launch(
        jaxops_gather, programs, (ArrayType(problem.result.shape, x.dtype),), constants, tiles.warps
    )
    (out,) = launcher(launch, [x, layout.space.keys(inside, layout.order), fill])
    return cast(out, problem.result.dtype)
