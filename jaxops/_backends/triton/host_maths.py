"""In NumPy, the GPU's functions that Triton's interpreter lacks, or gives another meaning."""

import math
from collections.abc import Callable

import numpy as np


def maximum(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Unlike NumPy, a GPU holds -0 to be less than 0."""
    return np.where((x == y) & np.signbit(x), y, np.where(x == y, x, np.maximum(x, y)))


def minimum(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return -maximum(-x, -y)


def _round_away(x: np.ndarray) -> np.ndarray:
    return np.trunc(x + np.copysign(np.nextafter(x.dtype.type(0.5), 0), x))


_NAMED_ALIKE = ("cbrt", "copysign", "cos", "exp", "exp2", "expm1", "fmod", "log", "log1p", "rint", "sin")
LIBDEVICE: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in (*_NAMED_ALIKE, "sqrt", "tan", "tanh")},
    "atan2": np.arctan2,
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "fma": lambda x, y, z: x * y + z,
    "pow": np.power,
    "round": _round_away,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
