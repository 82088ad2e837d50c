"""NumPy's indexing: `getitem`, `setitem` and `at`."""

import dataclasses
import numbers
from collections.abc import Iterator
from typing import Any, Unpack

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxops._api.indexing.access import ReadSettings, Selection, WriteSettings, read, write
from jaxops._api.indexing.bounds import out_of_range
from jaxops._api.indexing.selections import numbered, static_integer
from jaxops._api.indices import as_indices
from jaxops._core.arrays import as_operand
from jaxops._core.options import check_flag
from jaxops._ops.index.spec import Addressing, Slice


def _classified(caller: str, item: Any) -> Any:
    """None, ..., a slice, a Python integer, a NumPy mask or an integer array."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, numbers.Integral) and not isinstance(item, bool):
        return int(item)
    if isinstance(item, list) and any(
        part is None or part is ... or isinstance(part, slice) for part in item
    ):
        raise TypeError(f"{caller}: a list is one index array; to index several axes, make the key a tuple")
    leaves = jax.tree.leaves(item)
    if not leaves or not all(getattr(leaf, "dtype", type(leaf)) == np.dtype(bool) for leaf in leaves):
        return as_indices(item, f"{caller}: indices")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise TypeError(
            f"{caller}: a boolean mask must be concrete, since it decides a shape. Under jit or vmap use "
            "jnp.where(mask, a, b), or index with jnp.nonzero(mask, size=...)"
        )
    return np.asarray(item)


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


def _slice(caller: str, item: slice, label: str, size: Any) -> Slice | None:
    parts = (item.start, item.stop, item.step)
    if all(part is None for part in parts):
        return None
    bounds = [None if part is None else static_integer(part, f"{caller}: a slice bound") for part in parts]
    if bounds[2] == 0:
        raise ValueError(f"{caller}: a slice's step cannot be zero")
    if jax.export.is_symbolic_dim(size):
        raise ValueError(f"{caller}: cannot slice an axis of symbolic size {size}; slice x beforehand")
    positions = range(size)[slice(*bounds)]
    if len(positions) < 2:  # the step is never taken, and may be too large for an index
        positions = range(positions[0], positions[0] + 1) if positions else range(0)
    return None if positions == range(size) else Slice(label, positions.start, positions.step, len(positions))


def _selection(caller: str, x: Any, key: Any, wrap: bool) -> tuple[Any, Selection]:
    """x, with a leading axis for each True or False in the key, and what the key selects of it."""
    x = as_operand(x, f"{caller}: x")
    shape, wrap = np.shape(x), check_flag("wrap_negative_indices", wrap)
    items = list(_with_axes(caller, shape, key))
    advanced = [
        at for at, (_, item) in enumerate(items) if not isinstance(item, slice | type(None) | type(...))
    ]
    arrays = [as_indices(items[at][1], caller) for at in advanced]
    try:
        rank = len(jax.lax.broadcast_shapes((), *(array.shape for array in arrays)))
    except ValueError:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise IndexError(f"{caller}: index arrays of shapes {shapes} do not broadcast together") from None

    labels, entries = numbered("a", len(shape)), numbered("i", rank)
    picks: list[int | Slice | None] = []
    added: list[int] = []
    shown: list[str] = []
    # NumPy leaves the indexed axes where they were if they are neighbours, and else puts them first.
    entries_at = advanced[0] if advanced and advanced[-1] - advanced[0] < len(advanced) else 0
    for at, (axis, item) in enumerate(items):
        shown += entries * (at == entries_at)
        if axis is None:
            shown += [f"new{at}"] * (item is None)
            added += [advanced.index(at)] if at in advanced else []
        elif isinstance(item, slice):
            picks.append(pick := _slice(caller, item, f"s{axis}", shape[axis]))
            shown.append(pick.label if pick else labels[axis])
        else:
            if isinstance(item, int) and not -shape[axis] * wrap <= item < shape[axis]:
                raise out_of_range(caller, item, axis, shape[axis])
            picks.append(advanced.index(at))
    terms = tuple(entries[rank - array.ndim :] for array in arrays)
    read_term = tuple(label for label in shown if not label.startswith("new"))
    addressing = Addressing((*numbered("new", len(added)), *labels), (*added, *picks), terms, read_term)
    x = jax.lax.expand_dims(x, range(len(added))) if added else x
    return x, Selection(caller, addressing, arrays, tuple(shown))


def getitem(x: ArrayLike, key: Any, **settings: Unpack[ReadSettings]) -> jax.Array:
    """`x[key]` as in NumPy. Keywords and determinism as `gather`.

    A key holds integers, slices, `...`, None, integer arrays or lists, and concrete boolean masks.
    A Python integer out of range is an IndexError in every mode.

    >>> print(jaxops.getitem(jnp.arange(6).reshape(2, 3), np.s_[[1, 0], ::-2]))
    [[5 3]
     [2 0]]
    """
    indexed, selection = _selection("getitem", x, key, settings.get("wrap_negative_indices", True))
    return read(selection, indexed, **settings)


def setitem(
    x: ArrayLike, key: Any, updates: ArrayLike, reduction: str = "update", **settings: Unpack[WriteSettings]
) -> jax.Array:
    """`x` with `updates` combined into `x[key]`. Reductions, keywords and determinism as `scatter`.

    >>> print(jaxops.setitem(jnp.zeros(3, int), [0, 2, 0], jnp.array([1, 2, 3])))
    [3 0 2]
    """
    indexed, selection = _selection("setitem", x, key, settings.get("wrap_negative_indices", True))
    return write(selection, indexed, updates, reduction, **settings).reshape(np.shape(x))


@dataclasses.dataclass(frozen=True, eq=False)
class IndexedArray:
    """`at(x)[key]`. Each method is `getitem` or `setitem` with a reduction, and takes their keywords."""

    x: ArrayLike
    key: Any

    def get(self, **settings: Unpack[ReadSettings]) -> jax.Array:
        return getitem(self.x, self.key, **settings)

    def set(self, values: ArrayLike, **settings: Unpack[WriteSettings]) -> jax.Array:
        return setitem(self.x, self.key, values, "update", **settings)

    def add(self, values: ArrayLike, **settings: Unpack[WriteSettings]) -> jax.Array:
        return setitem(self.x, self.key, values, "add", **settings)

    def multiply(self, values: ArrayLike, **settings: Unpack[WriteSettings]) -> jax.Array:
        return setitem(self.x, self.key, values, "mul", **settings)

    def min(self, values: ArrayLike, **settings: Unpack[WriteSettings]) -> jax.Array:
        return setitem(self.x, self.key, values, "min", **settings)

    def max(self, values: ArrayLike, **settings: Unpack[WriteSettings]) -> jax.Array:
        return setitem(self.x, self.key, values, "max", **settings)

    def mean(self, values: ArrayLike, **settings: Unpack[WriteSettings]) -> jax.Array:
        return setitem(self.x, self.key, values, "mean", **settings)


@dataclasses.dataclass(frozen=True, eq=False)
class at:
    """`at(x)[key].add(v)` and its like: `getitem` and `setitem`, spelled as `x.at[key]` is.

    >>> print(jaxops.at(jnp.zeros(3))[[0, 0]].add(1.0))
    [2. 0. 0.]
    """

    x: ArrayLike
    __iter__ = None  # else Python would iterate for ever through __getitem__

    def __getitem__(self, key: Any) -> IndexedArray:
        return IndexedArray(self.x, key)
