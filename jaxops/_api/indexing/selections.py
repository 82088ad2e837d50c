"""The three ONNX-style spellings of indexing, as selections."""

from typing import Any

import numpy as np

from jaxops._api.indexing.access import Selection
from jaxops._api.indexing.one_hots import indices_of
from jaxops._api.indices import as_indices, static_integer
from jaxops._api.operands.one_hot import OneHot
from jaxops._core.arrays import as_operand
from jaxops._ir.addressing import Addressing, Slice
from jaxops._ir.labels import Term


def numbered(stem: str, count: int) -> Term:
    return tuple(f"{stem}{number}" for number in range(count))


def _arguments(caller: str, x: Any, indices: Any) -> tuple[tuple[Any, ...], Any]:
    return np.shape(as_operand(x, f"{caller}: x")), as_indices(indices, f"{caller}: indices")


def _check_axis(caller: str, axis: Any, shape: tuple[Any, ...]) -> int:
    if not -len(shape) <= (axis := static_integer(axis, f"{caller}: axis")) < len(shape):
        raise ValueError(f"{caller}: axis {axis} is out of range for x of shape {shape}")
    return axis % len(shape)


def along_axis(
    caller: str, x: Any, indices: Any, axis: Any, settings: Any, updates: Any = None
) -> tuple[Selection, Any]:
    """The selection, and the caller's keywords with what a one-hot adds to them."""
    if not isinstance(indices, OneHot):
        return slices(caller, *_arguments(caller, x, indices), axis), settings
    array, order, settings = indices_of(caller, indices, [x, updates], settings)
    shape, array = _arguments(caller, x, array)
    if shape[_check_axis(caller, axis, shape)] != indices.num_classes:
        raise ValueError(
            f"{caller}: the one_hot has {indices.num_classes} classes, "
            f"but axis {axis} of x, of shape {shape}, has {shape[axis]} places"
        )
    return slices(caller, shape, array, axis)._replace(order=order), settings


def slices(caller: str, shape: tuple[Any, ...], indices: Any, axis: Any) -> Selection:
    axis = _check_axis(caller, axis, shape)
    labels, entries = numbered("a", len(shape)), numbered("i", indices.ndim)
    picks = tuple(0 if other == axis else None for other in range(len(shape)))
    read = (*labels[:axis], *entries, *labels[axis + 1 :])
    return Selection(caller, Addressing(labels, picks, (entries,), read), [indices], read)


def elements(caller: str, x: Any, indices: Any, axis: Any) -> Selection:
    shape, indices = _arguments(caller, x, indices)
    axis = _check_axis(caller, axis, shape)
    shapes = f"indices of shape {indices.shape} and x of shape {shape}"
    if indices.ndim != len(shape):
        raise ValueError(
            f"{caller}: {shapes} must have the same rank; to select whole slices, leave out _elements"
        )
    labels, read = numbered("a", len(shape)), list(numbered("i", len(shape)))
    picks: list[int | Slice | None] = []
    for other, (size, wanted) in enumerate(zip(shape, indices.shape)):
        if other == axis:
            picks.append(0)
        elif wanted == size:
            picks.append(None)
            read[other] = labels[other]
        elif wanted < size:
            picks.append(Slice(read[other], 0, 1, wanted))
        else:
            raise ValueError(
                f"{caller}: with {shapes}, indices may be the longer on axis {axis} only, not on {other}"
            )
    return Selection(
        caller, Addressing(labels, tuple(picks), (tuple(read),), tuple(read)), [indices], tuple(read)
    )


def coordinates(caller: str, x: Any, indices: Any, batch_dims: Any) -> Selection:
    shape, indices = _arguments(caller, x, indices)
    batch = static_integer(batch_dims, f"{caller}: batch_dims")
    shapes = f"indices of shape {indices.shape} and x of shape {shape}"
    if indices.ndim == 0:
        raise ValueError(f"{caller}: indices need a last axis, which holds the coordinates")
    if not 0 <= batch < indices.ndim or indices.shape[:batch] != shape[:batch]:
        raise ValueError(
            f"{caller}: with batch_dims={batch}, {shapes} must share that many axes, before the coordinates"
        )
    if not 0 < (depth := indices.shape[-1]) <= len(shape) - batch:
        raise ValueError(
            f"{caller}: with {shapes}, the last axis of indices must hold "
            f"1 to {len(shape) - batch} coordinates"
        )
    labels = numbered("a", len(shape))
    entries = (*labels[:batch], *numbered("i", indices.ndim - 1 - batch))
    picks = tuple(axis - batch if batch <= axis < batch + depth else None for axis in range(len(shape)))
    read = (*entries, *labels[batch + depth :])
    columns = [indices[..., column] for column in range(depth)]
    return Selection(caller, Addressing(labels, picks, (entries,) * depth, read), columns, read)
