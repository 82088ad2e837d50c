"""`coo`: sparse arrays from their coordinates, and from the formats of JAX and SciPy."""

import operator
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._api.indices import as_indices, narrowed
from jaxops._api.operands.compressed import Compressed
from jaxops._api.operands.coo import COO
from jaxops._api.operands.one_hot import OneHot, TransposedOneHot, one_hot
from jaxops._api.operands.operand import Dense, Operand
from jaxops._core.arrays import as_operand
from jaxops._core.options import check_flag, current_options
from jaxops._core.primitive import bind
from jaxops._ir.patterns import MOST_KNOWN
from jaxops._ops.pointers import RowIds, row_ids_p

# For SciPy's formats that keep their entries in order, the axis along which they do.
_SORTED_AXES = {"csr": 0, "csc": 1}
_SCIPY = "a SciPy sparse array"


def _assembled(
    values: Any, coordinates: Sequence[Any], shape: Sequence[Any], sorted_axis: int | None, batch: int = 0
) -> COO:
    """`sorted_axis` counts the coordinates. It ascends within each member of a batch."""
    hots = tuple(
        one_hot(narrowed(array, size, "coo"), size, indices_are_sorted=axis == sorted_axis and not batch)
        for axis, (array, size) in enumerate(zip(coordinates, shape[batch:]))
    )
    values = jnp.asarray(values)
    if values.shape[:batch] != tuple(shape[:batch]):  # JAX lets members share their data
        values = jnp.broadcast_to(values, (*shape[:batch], *values.shape[batch:]))
    return COO(values, hots, values.ndim - 1 - batch)


def _wrapped(indices: Any, size: Any) -> jax.Array:
    """JAX's formats count a negative index from the end."""
    indices = narrowed(indices, size, "coo")
    return jnp.where(indices < 0, indices + size, indices)


def _from_bcoo(matrix: Any) -> COO:
    sizes = matrix.shape[matrix.n_batch :][: matrix.n_sparse]
    coordinates = [_wrapped(matrix.indices[..., axis], size) for axis, size in enumerate(sizes)]
    sorted_axis = 0 if matrix.indices_sorted else None
    assembled = _assembled(matrix.data, coordinates, matrix.shape, sorted_axis, matrix.n_batch)
    # Wrapping can undo the order. That of a one-hot which is rebuilt from its leaves is checked.
    return jax.tree.map(lambda leaf: leaf, assembled)


def _from_bcsr(matrix: Any) -> COO | Compressed:
    pointers, options = narrowed(matrix.indptr, matrix.nse, "coo"), current_options()
    if not matrix.n_batch:
        columns = narrowed(matrix.indices, matrix.shape[1], "coo")
        return Compressed(matrix.data, columns, pointers, matrix.shape, 0, options)
    spec = RowIds(tuple(f"batch{axis}" for axis in range(matrix.n_batch)), matrix.nse)
    rows = bind(row_ids_p, [pointers], spec, options)
    return _assembled(matrix.data, [rows, matrix.indices], matrix.shape, 0, matrix.n_batch)


def _from_scipy(matrix: Any) -> COO | Compressed:
    axis = _SORTED_AXES.get(matrix.format) if matrix.ndim == 2 else None
    # A kernel may be compiled for the coordinates of a small one.
    if axis is not None and MOST_KNOWN < len(matrix.data) < 2**31:
        indices = narrowed(matrix.indices, matrix.shape[1 - axis], "coo")
        values, pointers = as_operand(matrix.data, _SCIPY), narrowed(matrix.indptr, len(indices), "coo")
        return Compressed(values, indices, pointers, matrix.shape, axis, current_options())
    entries = matrix.tocoo(copy=False)  # this keeps their order, stored zeros and repeats
    return _assembled(as_operand(entries.data, _SCIPY), entries.coords, matrix.shape, axis)


_FORMATS = (
    ("jax.experimental.sparse", "BCOO", _from_bcoo),
    ("jax.experimental.sparse", "BCSR", _from_bcsr),
    ("scipy.sparse", "sparray", _from_scipy),
    ("scipy.sparse", "spmatrix", _from_scipy),
)


def _recognised(matrix: Any) -> COO | Compressed | None:
    """Whoever holds another library's sparse array has imported that library, so it is only looked up."""
    for module, name, convert in _FORMATS:
        if isinstance(matrix, getattr(sys.modules.get(module), name, ())):
            return convert(matrix)
    return matrix if isinstance(matrix, COO | Compressed) else None


def _converted(matrix: Any) -> COO | None:
    if isinstance(found := _recognised(matrix), Compressed):
        return COO(jnp.asarray(found.values), found.one_hots, found.ndim - 2)
    return found


def as_sparse(value: Any) -> COO | None:
    """Any sparse operand as a `COO`. A one-hot has an entry of 1 for each index."""
    if isinstance(value, TransposedOneHot):
        return (matrix := as_sparse(value.T)) and matrix.T
    if not isinstance(value, OneHot):
        return _converted(value)
    positions = [axis.ravel() for axis in jnp.indices(value.indices.shape)]
    ones = jnp.ones(value.indices.size)
    return _assembled(ones, [*positions, value.indices.ravel()], value.shape, 0 if positions else None)


def as_einsum_operand(value: Any, name: str) -> Operand:
    if isinstance(value, jax.Array):  # the common case, at once
        return Dense(value)
    if isinstance(value, OneHot | TransposedOneHot | Dense):
        return value
    return _recognised(value) or Dense(as_operand(value, name))


def _checked_shape(shape: Any) -> tuple[Any, ...]:
    try:
        sizes = tuple(size if jax.export.is_symbolic_dim(size) else operator.index(size) for size in shape)
    except TypeError:
        raise TypeError(f"coo: shape must be a tuple of integers, static under jit, not {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"coo: shape cannot hold a negative size, but is {sizes}")
    return sizes


def _checked_coordinates(coordinates: Any, shape: tuple[Any, ...]) -> list[Any]:
    if not isinstance(coordinates, tuple | list):
        raise TypeError(
            "coo: coordinates must be a tuple with an index array for each sparse axis, "
            f"as in (rows, columns), not {type(coordinates).__name__}"
        )
    if len(coordinates) > len(shape):
        raise ValueError(f"coo: there are {len(coordinates)} arrays of coordinates for the shape {shape}")
    arrays = [as_indices(array, f"coo: the coordinates of axis {at}") for at, array in enumerate(coordinates)]
    if any(array.ndim != 1 or array.shape != arrays[0].shape for array in arrays):
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise ValueError(f"coo: the coordinates must be 1-D and of one length, but their shapes are {shapes}")
    return arrays


def coo(values: Any, coordinates: Any = None, shape: Any = None, *, indices_are_sorted: bool = False) -> COO:
    """The sparse array that is `values[e]` at `(coordinates[0][e], coordinates[1][e], ...)`, of any rank.

    `coordinates` address the leading axes of `shape`; the others are dense, and are the further axes of
    `values`. Repeated coordinates add, and an entry with one out of range is padding. `indices_are_sorted`
    promises that the first coordinate ascends. `coo(matrix)` converts a BCOO, a BCSR or a SciPy sparse array.

    >>> a = jaxops.coo(jnp.array([1.0, 2.0, 4.0]), ([0, 1, 0], [2, 0, 2]), (2, 3))
    >>> print(a @ jnp.array([1.0, 10.0, 100.0]))
    [500.   2.]
    """
    is_sorted = check_flag("indices_are_sorted", indices_are_sorted)
    if coordinates is None and shape is None:
        if is_sorted:
            raise ValueError("coo: a matrix brings its own order, so leave out indices_are_sorted")
        if converted := _converted(values):
            return converted
        raise TypeError(
            "coo takes values, coordinates and a shape, or else a BCOO, a BCSR or a SciPy sparse array, "
            f"not {type(values).__name__} alone"
        )
    shape = _checked_shape(shape)
    arrays, values = _checked_coordinates(coordinates, shape), as_operand(values, "coo: values")
    entries = arrays[0].shape if arrays else np.shape(values)[:1] or (1,)
    if np.shape(values) != (wanted := (*entries, *shape[len(arrays) :])):
        raise ValueError(
            f"coo: for {entries[0]} entries along {len(arrays)} axes of the shape {shape}, "
            f"values must have the shape {wanted}, not {np.shape(values)}"
        )
    return _assembled(values, arrays, shape, 0 if is_sorted else None)
