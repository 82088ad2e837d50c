"""NumPy's indexing: `getitem` and `setitem`."""

import math
import numbers
from collections.abc import Iterator
from typing import Any, Unpack

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxops._api.indexing.access import ReadSettings, Selection, WriteSettings, read, write
from jaxops._api.indexing.bounds import check_mode, out_of_range
from jaxops._api.indexing.selections import numbered
from jaxops._api.indexing.windows import Block, DynamicSlice, Window, dynamic_window, symbolic_window
from jaxops._api.indices import as_indices, stacked, static_integer
from jaxops._core.arrays import as_operand
from jaxops._core.options import check_flag, current_options
from jaxops._ir.addressing import Addressing, Slice

_BASIC = (slice, DynamicSlice, type(None), type(...))
# An eager call that selects up to so many elements lists the positions of its slices, so as to compile once.
_MOST_LISTED = 1 << 14


def _classified(caller: str, item: Any) -> Any:
    """None, ..., a slice, a `jax.ds`, a Python integer, a NumPy mask or an integer array."""
    if isinstance(item, _BASIC):
        return item
    if isinstance(item, numbers.Integral) and not isinstance(item, bool):
        return int(item)
    if isinstance(item, list) and any(isinstance(part, _BASIC) for part in item):
        raise TypeError(f"{caller}: a list is one index array; to index several axes, make the key a tuple")
    leaves = jax.tree.leaves(item)
    if not leaves or not all(getattr(leaf, "dtype", type(leaf)) == np.dtype(bool) for leaf in leaves):
        return as_indices(item, f"{caller}: indices")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise TypeError(
            f"{caller}: a boolean mask must be concrete, since it decides a shape. Under jit or vmap use "
            "jnp.where(mask, a, b), or index with jnp.nonzero(mask, size=...)"
        )
    return stacked(item, f"{caller}: a mask") if isinstance(item, list | tuple) else np.asarray(item)


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == bool


def _with_axes(caller: str, shape: tuple[Any, ...], key: Any) -> Iterator[tuple[int | None, Any]]:
    """Each item with the axis of x that it takes. Masks become arrays, and ... is followed by its slices."""
    items = [_classified(caller, item) for item in (key if isinstance(key, tuple) else (key,))]
    if (ellipses := sum(item is Ellipsis for item in items)) > 1:
        raise IndexError(f"{caller}: a key may hold only one ellipsis")
    consumed = sum(x.ndim if _is_mask(x) else x is not None and x is not Ellipsis for x in items)
    if consumed > len(shape):
        raise IndexError(f"{caller}: the key indexes {consumed} axes, but x has shape {shape}")
    axes = iter(range(len(shape)))
    for item in items if ellipses else [*items, Ellipsis]:
        if item is None or item is Ellipsis:
            yield None, item
            yield from (
                (next(axes), slice(None)) for _ in range((len(shape) - consumed) * (item is Ellipsis))
            )
        elif not _is_mask(item):
            yield next(axes), item
        elif item.ndim == 0:  # True and False index a new axis of size 1, once or not at all
            yield None, np.zeros(int(item), np.int32)
        else:
            masked = [next(axes) for _ in item.shape]
            covered = tuple(shape[axis] for axis in masked)
            if any(own not in (0, size) for own, size in zip(item.shape, covered)):  # as in NumPy
                raise IndexError(
                    f"{caller}: a mask of shape {item.shape} cannot index axes of sizes {covered}"
                )
            yield from zip(masked, item.nonzero())


def _slice(caller: str, item: slice, size: Any) -> Window | None:
    """None if it takes the whole axis."""
    parts = (item.start, item.stop, item.step)
    if all(part is None for part in parts):
        return None
    name = f"{caller}: a slice bound"
    if any(isinstance(x, jax.core.Tracer) for x in parts[:2]):
        raise TypeError(
            f"{name} must be a Python integer (static under jit); for a traced start use jax.ds(start, size)"
        )
    start, stop = (x if x is None else static_integer(x, name, may_be_symbolic=True) for x in parts[:2])
    if (step := 1 if item.step is None else static_integer(item.step, name)) == 0:
        raise ValueError(f"{caller}: a slice's step cannot be zero")
    if not all(isinstance(x, int | None) for x in (start, stop, size)):
        return symbolic_window(slice(start, stop, step), size)
    positions = range(size)[start:stop:step]
    if len(positions) < 2:  # the step is never taken, and may be too large for an index
        positions = range(positions[0], positions[0] + 1) if positions else range(0)
    return None if positions == range(size) else Window(positions.start, positions.step, len(positions))


def _may_hold(size: Any, index: int, wrap: bool) -> bool:
    """An index into a symbolic axis is left to `mode`."""
    return jax.export.is_symbolic_dim(size) or -size * wrap <= index < size


def _repays_cutting(shape: tuple[Any, ...], indexed: list[Any], entries: Any) -> bool:
    """Whether to cut a window out before indexing. Listing its positions is several times slower."""
    if None in indexed:  # True and False add axes
        return False
    places = math.prod(shape[axis] for axis in indexed)
    return isinstance(places, int) and isinstance(entries, int) and places <= 4 * entries


def _is_eager(values: Any, settings: Any) -> bool:
    """Whether the call compiles by itself, and may be rearranged so that it does not for each slice."""
    leaves = jax.tree.leaves(values)
    return not (
        any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        or any(len(leaf.sharding.device_set) > 1 for leaf in leaves if isinstance(leaf, jax.Array))
        or settings.get("out_sharding") is not None
        or current_options().backend != "auto"
    )


def _select(caller: str, x: Any, key: Any, settings: Any, updates: Any = None) -> tuple[Any, Selection]:
    """x, with a leading axis for each True or False in the key, and what the key selects of it."""
    x = as_operand(x, f"{caller}: x")
    shape, mode = np.shape(x), check_mode(settings.get("mode"), caller)
    if updates is not None and mode == "promise_in_bounds":  # as in JAX, a write drops a stray window
        mode = "fill"
    wrap = check_flag("wrap_negative_indices", settings.get("wrap_negative_indices", True))
    items = list(_with_axes(caller, shape, key))
    advanced = [at for at, (_, item) in enumerate(items) if not isinstance(item, _BASIC)]
    arrays = [as_indices(items[at][1], caller) for at in advanced]
    try:
        entry_shape = jax.lax.broadcast_shapes((), *(array.shape for array in arrays))
    except ValueError:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise IndexError(f"{caller}: index arrays of shapes {shapes} do not broadcast together") from None
    windows = {
        axis: _slice(caller, item, shape[axis])
        if isinstance(item, slice)
        else dynamic_window(caller, item, axis, shape[axis], mode, wrap)
        for axis, item in items
        if axis is not None and isinstance(item, slice | DynamicSlice)
    }
    volume = math.prod([*entry_shape, *(w.size if w else shape[axis] for axis, w in windows.items())])
    is_eager = any(windows.values()) and isinstance(volume, int) and _is_eager((x, arrays, updates), settings)
    cuts_moving = _repays_cutting(shape, [items[at][0] for at in advanced], math.prod(entry_shape))
    cuts_moving &= settings.get("out_sharding") is None
    cuts_fixed = is_eager and not advanced

    labels, entries = numbered("a", len(shape)), numbered("i", len(entry_shape))
    terms = [entries[len(entries) - array.ndim :] for array in arrays]
    picks: list[int | Slice | None] = []
    added: list[int] = []
    shown: list[str] = []
    cut: dict[int, Window] = {}
    # NumPy leaves the indexed axes where they were if they are neighbours, and else puts them first.
    entries_at = advanced[0] if advanced and advanced[-1] - advanced[0] < len(advanced) else 0
    for at, (axis, item) in enumerate(items):
        shown += entries * (at == entries_at)
        if axis is None:
            shown += [f"new{at}"] * (item is None)
            added += [advanced.index(at)] if at in advanced else []
        elif at in advanced:
            if isinstance(item, int) and not _may_hold(shape[axis], item, wrap):
                raise out_of_range(caller, item, axis, shape[axis])
            picks.append(advanced.index(at))
        elif not (window := windows[axis]) or (
            window.step == 1 and (cuts_moving if window.moves else cuts_fixed)
        ):
            cut |= {axis: window} if window else {}
            picks.append(None)
            shown.append(labels[axis])
        elif window.moves or (is_eager and 0 < volume <= _MOST_LISTED):
            picks.append(len(arrays))
            shown.append(f"s{axis}")
            arrays.append(window.as_indices(shape[axis]))
            terms.append((shown[-1],))
        else:
            picks.append(Slice(f"s{axis}", window.start, window.step, window.size))
            shown.append(f"s{axis}")
    if len(arrays) > len(advanced):  # the caller's promise does not cover the windows
        check_flag("indices_are_sorted", settings.pop("indices_are_sorted", False))
    read_term = tuple(label for label in shown if not label.startswith("new"))
    x_term = (*numbered("new", len(added)), *labels)
    addressing = Addressing(x_term, (*added, *picks), tuple(terms), read_term, is_unique=not entries)
    x = jax.lax.expand_dims(x, range(len(added))) if added else x
    return x, Selection(caller, addressing, arrays, tuple(shown), block=Block.of(cut, shape) if cut else None)


def getitem(x: ArrayLike, key: Any, **settings: Unpack[ReadSettings]) -> jax.Array:
    """`x[key]` as in NumPy. Keywords and determinism as `gather`.

    A key holds integers, slices, `jax.ds`, `...`, None, integer arrays or lists, and concrete boolean masks.
    `mode` treats a `jax.ds` as a whole. A Python integer out of range is an IndexError in every mode.

    >>> print(jaxops.getitem(jnp.arange(6).reshape(2, 3), np.s_[[1, 0], ::-2]))
    [[5 3]
     [2 0]]
    """
    indexed, selection = _select("getitem", x, key, settings)
    return read(selection, indexed, **settings)


def setitem(
    x: ArrayLike, key: Any, updates: ArrayLike, reduction: str = "update", **settings: Unpack[WriteSettings]
) -> jax.Array:
    """`x` with `updates` combined into `x[key]`. Reductions, keywords and determinism as `scatter`.

    >>> print(jaxops.setitem(jnp.zeros(3, int), [0, 2, 0], jnp.array([1, 2, 3])))
    [3 0 2]
    """
    indexed, selection = _select("setitem", x, key, settings, updates)
    return write(selection, indexed, updates, reduction, **settings).reshape(np.shape(x))
