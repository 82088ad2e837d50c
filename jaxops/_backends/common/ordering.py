"""Bring together the entries that address the same row of a tensor, sorting only where they are apart."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.arrays import Labelled, align, ceil_div
from jaxops._ir.labels import Label, Term, distinct, volume
from jaxops._ir.nest import Index, Nest
from jaxops._ops.index.keys import PADDING, KeySpace, sort_keys


class Pieces(NamedTuple):
    """Each piece is the ranks [start, stop) of one group. Every group has a first piece, even if empty."""

    group: jax.Array
    start: jax.Array
    stop: jax.Array

    def in_steps(self, together: int) -> "Pieces":
        """With a leading axis of steps, the last filled up with empty pieces."""
        return Pieces(*(jnp.pad(part, (0, -len(part) % together)).reshape(-1, together) for part in self))


@dataclasses.dataclass(frozen=True)
class Ordering:
    """The positions of `labels`, by the row of the tensor `term` that each addresses."""

    spec: Nest
    sizes: dict[Label, int]
    term: Term
    labels: Term

    @functools.cached_property
    def _own(self) -> Term:
        return tuple(label for label in self.spec.place(self.term).walked if label in self.labels)

    @functools.cached_property
    def _varying(self) -> list[Index]:
        """The tensor's indices that change while its own labels stand still."""
        indices = (index for index in self.spec.indices if index.label in self.term)
        return [index for index in indices if not set(index.term) <= set(self._own)]

    @functools.cached_property
    def _leader(self) -> Index | None:
        """The index whose known order serves."""
        if len(self._varying) != 1 or (along := (index := self._varying[0]).sorted_along) is None:
            return None
        is_cut_up = index.is_permuted and set(along) & set(self._own)
        return index if set(index.term) <= {*self._own, *along} and not is_cut_up else None

    @property
    def needs_sort(self) -> bool:
        return bool(self._varying) and self._leader is None and not self.spec.promises.is_sorted

    @property
    def entries(self) -> Term:
        """The order of labels in which entries are numbered."""
        along = () if self._leader is None else self._leader.sorted_along or ()
        return (
            self.labels if self.needs_sort and not self.spec.old else distinct(self._own, along, self.labels)
        )

    @property
    def length(self) -> int:
        return volume(self.labels, self.sizes)

    @property
    def space(self) -> KeySpace:
        return KeySpace(self.spec.place(self.term, self.entries), self.sizes)

    def keys(self, indices: Sequence[Any]) -> jax.Array:
        return self.space.keys(self.spec.indices_of(self.term, indices), self.entries)

    @property
    def pointed(self) -> int | None:
        """The position of the index whose pointers say where the entries of each key start, if one does."""
        if (leader := self._leader) is None or not leader.has_pointers or len(leader.order or ()) > 1:
            return None
        is_key = self.entries == leader.term and [self.term[axis] for axis, _ in self.space.axes] == [
            leader.label
        ]
        return self.spec.indices.index(leader) if is_key else None

    def known_order(self, orders: Sequence[Any]) -> jax.Array | None:
        """Where nothing `needs_sort`: the entry at each rank, or None if none has moved."""
        if (leader := self._leader) is None or leader.order is None or leader.has_pointers:
            return None
        leading = (*self._own, *(leader.sorted_along or ()))
        outer, inner = volume(self._own, self.sizes), self.length // volume(leading, self.sizes)
        within = align(orders[self.spec.indices.index(leader)], leader.order, leading)
        within = jnp.broadcast_to(within, [self.sizes[label] for label in leading]).reshape(outer, -1, 1)
        first = lax.iota(jnp.int32, outer).reshape(-1, 1, 1) * within.shape[1]
        return ((first + within) * inner + lax.iota(jnp.int32, inner)).ravel()

    def in_order(self, indices: Sequence[Any], orders: Sequence[Any]) -> tuple[jax.Array, jax.Array | None]:
        """The keys with equal ones together, and the entry at each rank, or None if none has moved."""
        keys = self.keys(indices)
        if self.needs_sort:
            return sort_keys(keys)
        order = self.known_order(orders)
        return keys if order is None else keys.at[order].get(mode="clip"), order

    def pieces(self, keys: jax.Array, longest: int) -> Pieces:
        """Cut ordered keys into pieces. How many depends on shapes alone, so the last may be empty."""
        groups = self.space.count
        if not self.needs_sort:  # padding may lie anywhere between runs; it joins the run before
            keys = lax.cummax(jnp.where(keys < groups, keys, PADDING))
        bounds = jnp.searchsorted(keys, lax.iota(keys.dtype, groups + 1), method="scan_unrolled")
        counts = jnp.maximum(ceil_div(jnp.diff(bounds), longest), 1)
        firsts = jnp.cumsum(counts) - counts
        piece = lax.iota(firsts.dtype, groups + (self.length - 1) // longest)
        group = jnp.searchsorted(firsts, piece, side="right", method="scan_unrolled") - 1
        number, end = piece - firsts[group], bounds[group + 1]
        start = jnp.minimum(bounds[group] + jnp.minimum(number, counts[group]) * longest, end)
        stop = start + jnp.minimum(end - start, longest)
        return Pieces(*(part.astype(jnp.int32) for part in (group, start, stop)))

    def of_groups(self, group: Labelled) -> dict[Label, Labelled]:
        """The position along each label that chooses a row, for some keys."""
        axes = [self.term[axis] for axis, _ in self.space.axes]
        return {x: Labelled(at, group.term) for x, at in _digits(group.array, axes, self.sizes).items()}

    def of_pieces(
        self, pieces: Pieces, longest: int, term: Term, indices: Sequence[Any], order: Any
    ) -> tuple[dict[Label, Labelled], jax.Array]:
        """The position along every label for each slot of some pieces, and whether an entry fills it."""
        rank = pieces.start[:, None] + lax.iota(jnp.int32, longest)
        filled, rank = rank < pieces.stop[:, None], jnp.minimum(rank, self.length - 1)
        at = _digits(rank if order is None else order.at[rank].get(mode="clip"), self.entries, self.sizes)
        for index, array in zip(self.spec.indices, indices):
            chosen = array.at[tuple(at[label] for label in index.term)].get(mode="clip")
            at[index.label] = jnp.broadcast_to(chosen, rank.shape)
            filled &= (chosen >= 0) & (chosen < index.classes)
        return {label: Labelled(array, term) for label, array in at.items()}, filled


def _digits(count: jax.Array, labels: Sequence[Label], sizes: dict[Label, int]) -> dict[Label, jax.Array]:
    digits = {}
    for label in reversed(labels):
        size = jnp.array(sizes[label], count.dtype)
        digits[label], count = lax.rem(count, size), lax.div(count, size)
    return digits
