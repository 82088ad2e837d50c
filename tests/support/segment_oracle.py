"""The segment functions, by NumPy and SciPy."""

import functools

import numpy as np
import scipy.special

import jaxops
from tests.support.backends import widened

ORACLES = {
    "sum": (np.sum, 0),
    "prod": (np.prod, 1),
    "min": (np.min, np.inf),
    "max": (np.max, -np.inf),
    "mean": (np.mean, 0),
    "logsumexp": (scipy.special.logsumexp, -np.inf),
    "argmin": (np.argmin, None),
    "argmax": (np.argmax, None),
}


def oracle(name, data, ids, count):
    data = widened(data)
    members = [np.flatnonzero(ids == segment) for segment in range(count)]
    if name == "softmax":
        result = np.zeros_like(data)
        for rows in filter(len, members):
            result[rows] = scipy.special.softmax(data[rows], 0)
        return result
    reduce, empty = ORACLES[name]
    if empty is None:
        return np.stack(
            [
                rows[reduce(data[rows], 0)] if len(rows) else np.full(data.shape[1:], len(data))
                for rows in members
            ]
        )
    return np.stack(
        [reduce(data[rows], 0) if len(rows) else np.full(data.shape[1:], empty) for rows in members]
    )


def segment(name, count, **settings):
    return functools.partial(getattr(jaxops, f"segment_{name}"), num_segments=count, **settings)
