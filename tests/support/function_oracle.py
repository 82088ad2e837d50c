"""An einsum with a function inside, by listing its terms. Plain JAX reduces them, and differentiates that."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.support.backends import normal, widened


def _reduced(terms, places, count, reduction):
    """0 where there is no term."""
    counts = np.bincount(places, minlength=count)
    if reduction in ("add", "mean"):
        total = jax.ops.segment_sum(terms, places, count)
        return total if reduction == "add" else total / np.maximum(counts, 1)
    extreme = jax.ops.segment_min if reduction == "min" else jax.ops.segment_max
    best = jnp.where(counts > 0, extreme(terms, places, count), 0)
    if reduction != "logsumexp":
        return best
    best = jax.lax.stop_gradient(best)
    return best + jnp.log(jax.ops.segment_sum(jnp.exp(terms - best[places]), places, count) + (counts == 0))


@dataclasses.dataclass(frozen=True)
class Layer:
    """The equation's first operands are one-hots of `indices`, and the rest are the data."""

    equation: str
    sizes: dict[str, int]
    function: Callable
    indices: Sequence[np.ndarray] = ()
    reduction: str = "add"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def terms(self):
        return self.equation.replace("->", ",").split(",")

    def shape(self, term):
        return tuple(self.sizes[label] for label in term)

    def _positions(self):
        """For each label, its value in every term."""
        labels = sorted(set("".join(self.terms)))
        grid = dict(zip(labels, np.indices(self.shape(labels), sparse=True)))
        is_term = np.ones(self.shape(labels), bool)
        for ids, term in zip(self.indices, self.terms):
            is_term &= ids[tuple(grid[label] for label in term[:-1])] == grid[term[-1]]
        return dict(zip(labels, np.nonzero(is_term)))

    def data(self, rng, dtype="float32", unused=np.nan):
        """What no term reads is `unused`."""
        at, arrays = self._positions(), []
        for term in self.terms[len(self.indices) : -1]:
            array, is_read = normal(rng, self.shape(term), dtype), np.zeros(self.shape(term), bool)
            is_read[tuple(at[label] for label in term)] = True
            arrays.append(np.where(is_read, array, unused).astype(array.dtype))
        return arrays

    def ours(self, *data, indices=None, **keywords):
        given = self.indices if indices is None else indices
        hots = [jaxops.one_hot(ids, self.sizes[term[-1]]) for ids, term in zip(given, self.terms)]
        keywords = {"combine": self.function, "reduction": self.reduction} | keywords
        if self.reduction not in ("add", "mean"):
            keywords["fill_value"] = 0
        return jaxops.einsum(self.equation, *hots, *data, **keywords)

    def plain(self, *data):
        at, (*terms, output) = self._positions(), self.terms[len(self.indices) :]
        shape, places = self.shape(output), np.zeros_like(next(iter(at.values())))
        for label in output:
            places = places * self.sizes[label] + at[label]
        read = (
            jnp.broadcast_to(jnp.asarray(x)[tuple(at[label] for label in term)], places.shape)
            for x, term in zip(data, terms)
        )
        values = jax.vmap(lambda _, *scalars: self.function(*scalars))(places, *read)
        return _reduced(values, places, math.prod(shape), self.reduction).reshape(shape)


def in_float64(function, *arguments):
    wide = [widened(x) if jnp.issubdtype(x.dtype, jnp.inexact) else x for x in arguments]
    with jax.enable_x64():
        return jax.tree.map(np.asarray, jax.jit(function)(*wide))


def with_gradients(function):
    """The value, and the gradients for a cotangent that differs from place to place."""

    def both(*data):
        value, pull_back = jax.vjp(function, *data)
        weights = np.arange(value.size).reshape(value.shape) % 5 / 2 - 0.75
        return value, pull_back(jnp.zeros_like(value) + weights.astype(value.dtype))

    return both


def padded_ids(rng, count, classes):
    """The first and the last class are never named, and some entries are padding."""
    ids = rng.integers(1, classes - 1, count).astype(np.int32)
    ids[rng.choice(count, 2, replace=False)] = -1, classes
    return ids
