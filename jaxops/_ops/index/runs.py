"""Sort the entries of a scatter into a run for each place, and multiply along the runs."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.arrays import align
from jaxops._ir.labels import Term
from jaxops._ops.index.factors import Polynomial, multiply, polynomial
from jaxops._ops.index.keys import KeySpace, sort_keys
from jaxops._ops.index.primitive import Places


def key_space(places: Places, x: Any) -> KeySpace:
    space = KeySpace(places.addressing, places.sizes(x))
    if not space.is_representable:
        raise ValueError(
            "scatter: products among 2^31 or more places need unique_indices=True or jax_enable_x64"
        )
    return space


@dataclasses.dataclass(frozen=True)
class Runs:
    """The entries in the order of their places. Those of one place keep their order."""

    space: KeySpace
    keys: jax.Array
    origin: jax.Array

    @classmethod
    def of(cls, places: Places, x: Any) -> "Runs":
        space = key_space(places, x)
        return cls(space, *sort_keys(space.keys(places.indices, space.entries)))

    @property
    def _term(self) -> Term:
        return (*self.space.entries, *self.space.addressing.window)

    def sort(self, values: jax.Array) -> jax.Array:
        """From the layout of what is read, to a row for each entry."""
        values, entries = align(values, self.space.addressing.read, self._term), len(self.space.entries)
        rows = values.reshape(math.prod(values.shape[:entries]), *values.shape[entries:])
        return jnp.take(rows, self.origin, 0, mode="clip")

    def unsort(self, rows: jax.Array) -> jax.Array:
        rank = jnp.zeros_like(self.origin).at[self.origin].set(self._ranks, unique_indices=True)
        values = jnp.take(rows, rank, 0, mode="clip").reshape(
            [self.space.sizes[label] for label in self._term]
        )
        return align(values, self._term, self.space.addressing.read)

    @property
    def _ranks(self) -> jax.Array:
        return lax.iota(jnp.int32, self.keys.size)

    def _has_neighbour(self, offset: Any) -> jax.Array:
        at = self._ranks + offset
        return (at >= 0) & (at < self.keys.size) & (jnp.take(self.keys, at, mode="clip") == self.keys)

    def neighbours(self, factors: Polynomial, offset: Any) -> Polynomial:
        """For each entry, the factor `offset` further on in its run, or 1."""
        like = factors[0].mantissa
        one = polynomial(
            jnp.ones((), like.dtype), [jnp.zeros((), like.dtype)] * (len(factors).bit_length() - 1)
        )
        exists = lax.expand_dims(self._has_neighbour(offset), range(1, like.ndim))
        moved = jax.tree.map(
            functools.partial(jnp.take, indices=self._ranks + offset, axis=0, mode="clip"), factors
        )
        return jax.tree.map(functools.partial(jnp.where, exists), moved, one)

    def products(self, factors: Polynomial, direction: int) -> Polynomial:
        """Each factor times all before it in its run, if `direction` is -1, or all after it, if 1.

        Each step doubles the span, so the steps number the logarithm of the longest run.
        """
        return lax.while_loop(
            lambda state: self._has_neighbour(state[0]).any(),
            lambda state: (2 * state[0], multiply(state[1], self.neighbours(state[1], state[0]))),
            (jnp.int32(direction), factors),
        )[1]
