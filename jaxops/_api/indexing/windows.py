"""Slices whose place is a run-time value: `jax.ds`, those of a symbolic axis, and those of eager calls."""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._api.indexing.bounds import apply_mode, raise_if_outside
from jaxops._api.indices import as_indices, narrowed, static_integer
from jaxops._ops.index.bits import moved, replaced

DynamicSlice: Any = type(jax.ds(0, 1))  # JAX does not export the class


class Window(NamedTuple):
    """Positions start, start + step, ... within an axis. Unless it `fits`, all count as out of range."""

    start: Any
    step: int
    size: Any
    fits: Any = None

    @property
    def moves(self) -> bool:
        return not isinstance(self.start, int)

    def as_indices(self, axis_size: Any) -> Any:
        if not self.moves:
            return self.start + self.step * np.arange(self.size)
        start = self.start if self.fits is None else jnp.where(self.fits, self.start, axis_size)
        return start + self.step * jnp.arange(self.size, dtype=jnp.result_type(start))


def dynamic_window(caller: str, item: Any, axis: int, axis_size: Any, mode: str, wrap: bool) -> Window:
    """That of `jax.ds`. As in JAX, `mode` moves or drops it as a whole."""
    size = static_integer(item.size, f"{caller}: the size of a jax.ds", may_be_symbolic=True)
    step = static_integer(item.stride, f"{caller}: the stride of a jax.ds", may_be_symbolic=True)
    start = jnp.asarray(item.start) if jax.export.is_symbolic_dim(item.start) else item.start
    if (start := as_indices(start, f"{caller}: the start of a jax.ds")).ndim:
        raise ValueError(f"{caller}: the start of a jax.ds must be a scalar, but its shape is {start.shape}")
    if step < 1 or (isinstance(size, int) and size < 0):
        raise ValueError(f"{caller}: a jax.ds needs a size of 0 or more and a stride of 1 or more")
    if size == 0:
        return Window(0, 1, 0)
    reach = (size - 1) * step
    if isinstance(reach - axis_size, int) and reach >= axis_size:
        raise IndexError(f"{caller}: a jax.ds that spans {reach + 1} exceeds axis {axis} of size {axis_size}")
    if mode == "raise":
        start = raise_if_outside(start, caller, axis, axis_size, wrap)
    start = apply_mode(jnp.asarray(narrowed(start, axis_size, caller)), axis_size, "fill", wrap)
    if mode == "raise":
        start = raise_if_outside(start + reach, caller, axis, axis_size, False) - reach
    inside = apply_mode(start, axis_size - reach, "clip", False)
    return Window(inside, step, size, inside == start if mode == "fill" else None)


def symbolic_window(item: slice, axis_size: Any) -> Window:
    """That of a slice whose bounds or axis are symbolic. Its size is the expression that JAX would form."""
    (size,) = jax.eval_shape(lambda axis: axis[item], jax.ShapeDtypeStruct((axis_size,), bool)).shape
    step = item.step or 1
    start = jnp.asarray(-(step < 0) if item.start is None else item.start)
    return Window(apply_mode(start, axis_size, "clip", True), step, size)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["starts", "fits"], meta_fields=["shape"])
@dataclasses.dataclass(frozen=True)
class Block:
    """The part of an array that some windows of step 1 cover."""

    starts: Mapping[int, Any]
    fits: Any
    shape: tuple[Any, ...]

    @classmethod
    def of(cls, windows: Mapping[int, Window], shape: tuple[Any, ...]) -> "Block":
        fits = [window.fits for window in windows.values() if window.fits is not None]
        return cls(
            {axis: window.start for axis, window in windows.items()},
            functools.reduce(operator.and_, fits) if fits else None,
            tuple(windows[axis].size if axis in windows else size for axis, size in enumerate(shape)),
        )

    def _corner(self) -> list[jax.Array]:
        dtype = jax.dtypes.canonicalize_dtype(int)
        return [lax.convert_element_type(self.starts.get(axis, 0), dtype) for axis in range(len(self.shape))]

    def cut_from(self, x: jax.Array) -> jax.Array:
        def cut(x: jax.Array, _: Any, corner: Any) -> jax.Array:
            return lax.dynamic_slice(x, corner, self.shape, allow_negative_indices=False)

        return moved(cut, x, x, self._corner())

    def where_it_fits(self, part: jax.Array, otherwise: Any) -> jax.Array:
        return part if self.fits is None else jnp.where(self.fits, part, otherwise)

    def put_into(self, x: jax.Array, part: jax.Array) -> jax.Array:
        part = part if self.fits is None else replaced(self.cut_from(x), part, self.fits)
        put = functools.partial(lax.dynamic_update_slice, allow_negative_indices=False)
        return moved(put, x, part, self._corner())
