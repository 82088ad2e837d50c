"""Dense contractions for the tests: random ones, and those written as an equation and its sizes."""

import functools

import numpy as np

import jaxops
from tests.support.backends import abstract, shapes_of, widened


def sized(text):
    return {label: int(size) for label, size in (word.split("=") for word in text.split())}


def call_of(equation, sizes, dtype="float32", **kwargs):
    operands = (abstract(shape, dtype) for shape in shapes_of(equation, sized(sizes)))
    return functools.partial(jaxops.einsum, equation, **kwargs), *operands


def nearest_tf32(x):
    fraction, exponent = np.frexp(widened(x))
    return np.ldexp(np.trunc(fraction * 2**11 + np.sign(fraction) / 2) / 2**11, exponent)


def random_contraction(rng, choices=((1, 1), (9,), (17,), (3, 5), (4, 6), (8, 2), (2, 3, 2))):
    """Rows, columns and a sum of several labels each, and maybe a batch, in random orders."""
    letters, sizes, groups = iter("abcdefghijklmnop"), {}, []
    for options in (((), (), (3,), (2, 5)), choices, choices, choices):
        group = {next(letters): size for size in options[rng.integers(len(options))]}
        sizes |= group
        groups.append(list(group))
    batch, rows, columns, summed = groups
    terms = (batch + rows + summed, batch + summed + columns, batch + rows + columns)
    return "{},{}->{}".format(*("".join(rng.permutation(term)) for term in terms)), sizes
