"""Functions in extended precision that NumPy lacks, and the distance of a float from such a value."""

import numpy as np

_ROOT_OF_PI = np.sqrt(4 * np.arctan(np.longdouble(1)))


def _series(x):
    """erf, for |x| up to 1.5."""
    total = np.zeros_like(x)
    for n in range(40, 0, -1):
        total = (total + 1) * 2 * x * x / (2 * n + 1)
    return 2 / _ROOT_OF_PI * x * np.exp(-x * x) * (total + 1)


def _continued_fraction(x):
    """erfc, for x from 1.5."""
    total = x
    for n in range(150, 0, -1):
        total = x + n / 2 / total
    return np.exp(-x * x) / _ROOT_OF_PI / total


def _by_size(x, if_small, if_large):
    is_small, result = abs(x) < 1.5, np.empty_like(x)
    result[is_small] = if_small(_series(x[is_small]))
    large = x[~is_small]
    result[~is_small] = if_large(large, _continued_fraction(np.minimum(abs(large), 40)))
    return result


def erf(x):
    return _by_size(x, lambda value: value, lambda x, tail: np.copysign(1 - tail, x))


def erfc(x):
    return _by_size(x, lambda value: 1 - value, lambda x, tail: np.where(x < 0, 2 - tail, tail))


def units_in_the_last_place(found, exact):
    """Infinite for a wrong NaN, infinity or sign of zero. What is subnormal may be flushed to zero."""
    info, rounded = np.finfo(found.dtype), exact.astype(found.dtype)
    unit = np.ldexp(np.longdouble(1), np.frexp(np.maximum(abs(exact), info.tiny))[1] - info.nmant - 1)
    errors = np.nan_to_num(abs(found - exact) / unit, nan=np.inf, posinf=np.inf)
    errors[np.isinf(rounded)] = np.inf
    errors[(np.isinf(found) & (found == rounded)) | (np.isnan(found) & np.isnan(exact))] = 0
    errors[np.maximum(abs(found), abs(exact)) <= info.tiny * (1 + 8 * info.eps)] = 0
    errors[(found == 0) & (np.signbit(found) != np.signbit(exact))] = np.inf
    return errors
