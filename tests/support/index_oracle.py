"""Indexing by NumPy and a plain loop."""

import math

import numpy as np

from tests.support.backends import widened

REDUCTIONS = {
    "update": lambda values: values[-1],
    "add": sum,
    "mul": math.prod,
    "mean": lambda values: (
        sum(values) // len(values) if isinstance(values[0], int) else sum(values) / len(values)
    ),
    "min": np.min,
    "max": np.max,
}


def positions_of(x):
    return np.arange(np.size(x)).reshape(np.shape(x))


def take_positions(x, indices, axis=0, mode="fill", wrap=True):
    """The flat position in x of everything that `gather` reads, or -1."""
    size = np.shape(x)[axis]
    moved = [index + size if wrap and index < 0 else index for index in np.ravel(indices).tolist()]
    moved = [min(max(i, 0), size - 1) if mode == "clip" else i if 0 <= i < size else size for i in moved]
    padding = [(0, int(other == axis % np.ndim(x))) for other in range(np.ndim(x))]
    padded = np.pad(positions_of(x), padding, constant_values=-1)
    return padded.take(np.array(moved, int).reshape(np.shape(indices)), axis)


def read_at(x, positions, fill):
    return np.append(np.ravel(x), np.array(fill, x.dtype))[positions]


def write_at(x, positions, updates, reduction, include_self=True):
    exact = x.dtype.kind in "iub"
    result, updates = (
        (array.astype(np.int64) if exact else widened(array)) for array in (x, np.asarray(updates))
    )
    landed = {}
    for position, update in zip(
        np.ravel(positions), np.broadcast_to(updates, np.shape(positions)).ravel().tolist()
    ):
        landed.setdefault(position, []).append(update)
    landed.pop(-1, None)
    for position, values in landed.items():
        result.flat[position] = REDUCTIONS[reduction]([result.flat[position].item()] * include_self + values)
    return result.astype(x.dtype) if exact else result


def numerical_gradient(function, x, step=1e-5):
    """Central differences of a float64 function, which may itself return a gradient."""
    steps = np.eye(x.size).reshape(-1, *x.shape) * step
    slopes = [(function(x + delta) - function(x - delta)) / (2 * step) for delta in steps]
    return np.reshape(slopes, x.shape + np.shape(slopes[0]))
