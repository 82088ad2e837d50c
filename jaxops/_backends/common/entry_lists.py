"""The arrays of a join's lists, in the flat form that every backend walks."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.arrays import align
from jaxops._ir.join import EntryList
from jaxops._ir.labels import Label, Term
from jaxops._ir.nest import Index
from jaxops._ops.index.keys import PADDING

Positions = dict[Label, jax.Array]  # of some entries, or of some tuples of entries, along each label


def positions_of(
    entries: EntryList, indices: Sequence[Index], arrays: Sequence[Any], sizes: Mapping[Label, int]
) -> Positions:
    """An entry that gives one label two different positions is padding."""
    shape = [sizes[label] for label in entries.term]
    found = {label: lax.broadcasted_iota(jnp.int32, shape, axis) for axis, label in enumerate(entries.term)}
    for at in entries.indices:
        label, own = indices[at].label, align(arrays[at], indices[at].term, entries.term)
        found[label] = jnp.where(own == found[label], own, PADDING) if label in found else own
    return {label: jnp.broadcast_to(array, shape).ravel() for label, array in found.items()}


def in_range(positions: Positions, labels: Term, sizes: Mapping[Label, int]) -> jax.Array:
    inside = ((positions[label] >= 0) & (positions[label] <= sizes[label] - 1) for label in labels)
    return functools.reduce(jnp.logical_and, inside)
