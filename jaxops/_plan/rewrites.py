"""Equal equations that may have cheaper plans. Labels that they add are added to `sizes`."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.arrays import Labelled
from jaxops._core.sharding import is_sharded
from jaxops._ir.labels import Label, Term, fresh_label, volume
from jaxops._ops.index.keys import MOST_ENTRIES, PADDING
from jaxops._plan.indexed_steps import Selector
from jaxops._plan.loops import Hot

SORTING = 1024  # for each entry, in elements moved


class Rewrite(NamedTuple):
    """`values` may lack their arrays, which cost `time` to make and are there in what `finished` gives."""

    values: list[Any]
    time: float
    finished: Callable[[], list[Any]]


def unchanged(values: list[Any]) -> Rewrite:
    return Rewrite(values, 0, lambda: values)


def _with_copies(values: list[Any], sizes: dict[Label, Any]) -> Iterator[Rewrite]:
    """Give each array that a one-hot selects from its own copy of it.

    A plan uses an operand once, but ec,ci,cj equals ec,ci,ed,dj, in which the two can be gathered apart.
    """
    copied = list(values)
    for selector in (value for value in values if isinstance(value, Selector)):
        label = selector.hot.label
        holders = [at for at, x in enumerate(copied) if isinstance(x, Labelled) and label in x.term]
        for at in holders[1:]:
            sizes[own := fresh_label(label, sizes)] = sizes[label]
            copied[at] = Labelled(copied[at].array, tuple(own if x == label else x for x in copied[at].term))
            copied.append(selector._replace(hot=selector.hot._replace(label=own)))
    if len(copied) > len(values):
        yield unchanged(copied)


def _whole(indices: jax.Array) -> jax.Array:
    """Flat, and all on each device: a few words an entry, where no join would cost a dense array."""
    everywhere = jax.typeof(indices).sharding.update(spec=jax.P())
    return (jax.reshard(indices, everywhere) if is_sharded([indices]) else indices).ravel()


def _laid_out_like(indices: jax.Array, flat: jax.Array) -> jax.Array:
    array = flat.reshape(indices.shape)
    return jax.reshard(array, jax.typeof(indices).sharding) if is_sharded([indices]) else array


def _numbered(families: Sequence[Sequence[Selector]]) -> list[jax.Array]:
    """For each entry of each family, a number that it shares with those that have the same coordinates."""
    columns = [jnp.concatenate([_whole(x.indices) for x in same]) for same in zip(*families)]
    checks = ((column >= 0) & (column < x.hot.classes) for column, x in zip(columns, families[0]))
    is_live, positions = functools.reduce(jnp.logical_and, checks), lax.iota(jnp.int32, len(columns[0]))
    *ordered, origin = lax.sort([*columns, positions], num_keys=len(columns))
    differs = functools.reduce(jnp.logical_or, (column != jnp.roll(column, 1) for column in ordered))
    ranks = lax.cummax(jnp.where(differs, positions, 0))
    numbers = jnp.where(is_live, jnp.zeros_like(ranks).at[origin].set(ranks, unique_indices=True), PADDING)
    ends = list(itertools.accumulate(family[0].indices.size for family in families))
    return [_laid_out_like(x[0].indices, part) for part, x in zip(jnp.split(numbers, ends[:-1]), families)]


def _joined(
    values: list[Any], families: list[list[Selector]], output: Term, sizes: dict[Label, Any]
) -> Rewrite:
    """ei,ej,fi,fj is 1 where e and f have the same coordinates. So is ec,fc, where c numbers those in use."""
    count = sum(family[0].indices.size for family in families)
    sizes[label := fresh_label("joined", sizes)] = count
    members = {id(selector) for family in families for selector in family}
    rest = [value for value in values if id(value) not in members]
    needed = {*output, *(label for value in rest for label in value.term)}
    rest += [selector for selector in families[0] if selector.hot.label in needed]

    def with_numbers(arrays: Sequence[Any]) -> list[Any]:
        return [
            *rest,
            *(
                Selector(Hot(x[0].hot.entries, label, count), array, None)
                for x, array in zip(families, arrays)
            ),
        ]

    return Rewrite(
        with_numbers([None] * len(families)), SORTING * count, lambda: with_numbers(_numbered(families))
    )


def _with_joins(values: list[Any], output: Term, sizes: dict[Label, Any]) -> Iterator[Rewrite]:
    families: dict[Term, dict[Label, Selector]] = {}
    for value in values:
        if isinstance(value, Selector):
            families.setdefault(value.hot.entries, {}).setdefault(value.hot.label, value)
    entries = {label for term in families for label in term}
    pairs = itertools.combinations(families.values(), 2)
    for shared in dict.fromkeys(tuple(x for x in a if x in b and x not in entries) for a, b in pairs):
        members = [
            [family[x] for x in shared] for family in families.values() if family.keys() >= set(shared)
        ]
        places, count = volume(shared, sizes), sum(family[0].indices.size for family in members if shared)
        if isinstance(places * count, int) and 0 < count <= MOST_ENTRIES and places > SORTING // 16 * count:
            yield _joined(values, members, output, sizes)


def rewrites(values: list[Any], output: Term, sizes: dict[Label, Any]) -> list[Rewrite]:
    return [unchanged(values), *_with_copies(values, sizes), *_with_joins(values, output, sizes)]
