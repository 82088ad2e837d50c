"""Take the tuples of entries that meet in a join, a chunk at a time, in a loop for each list.

How many there are is known only at run time. Each list is sorted by the labels that it shares with those
before it, so the matches of a tuple are one run, which a binary search finds.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._backends.common.entry_lists import Positions, in_range, positions_of
from jaxops._ir.join import Meeting
from jaxops._ir.labels import Label, Term, volume
from jaxops._ir.nest import Index
from jaxops._ops.index.keys import PADDING, ends_a_run

CPU_CHUNK, CHUNK = 1 << 15, 1 << 20  # to stay in a core's cache, and to outlast a launch
LONGEST_CHUNK = 1 << 23  # float32 counts this far exactly

State = TypeVar("State")


class Chunk(NamedTuple):
    """Tuples, of which those that are not live are padding."""

    positions: Positions
    is_live: jax.Array


class _Sorted(NamedTuple):
    entries: Chunk
    keys: list[jax.Array]  # ascending together, with the padding first
    run_ends: jax.Array | None


def chunk_length(platform: str, at_least: int) -> int:
    return min(max(CPU_CHUNK if platform == "cpu" else CHUNK, at_least), LONGEST_CHUNK)


def _sorted(entries: Chunk, labels: Term) -> _Sorted:
    if not labels:
        return _Sorted(entries, [], None)
    first, *others = (entries.positions[label] for label in labels)
    ranks = lax.iota(jnp.int32, len(first))
    *keys, order = lax.sort(
        [jnp.where(entries.is_live, first, PADDING), *others, ranks], num_keys=len(labels)
    )
    is_last = functools.reduce(jnp.logical_or, map(ends_a_run, keys))
    run_ends = lax.cummin(jnp.where(is_last, ranks + 1, len(ranks)), reverse=True)
    return _Sorted(_taken(entries, order), keys, run_ends)


def _taken(arrays: Any, at: jax.Array) -> Any:
    return jax.tree.map(lambda array: array.at[at].get(mode="clip", wrap_negative_indices=False), arrays)


def _runs(entries: _Sorted, wanted: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Where the entries with each of the wanted keys start and stop."""
    count = len(entries.keys[0])

    def halve(_: Any, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        start, step = state
        pairs = list(zip(_taken(entries.keys, start + step - 1), wanted))
        is_less = pairs[-1][0] < pairs[-1][1]
        for key, sought in pairs[-2::-1]:
            is_less = (key < sought) | ((key == sought) & is_less)
        return jnp.where(is_less & (step <= count - start), start + step, start), step // 2

    first = jnp.zeros(wanted[0].shape, jnp.int32), jnp.int32(1 << count.bit_length() - 1)
    start, _ = lax.fori_loop(0, count.bit_length(), halve, first)
    keys, stop = _taken((entries.keys, entries.run_ends), start)
    return start, jnp.where(functools.reduce(jnp.logical_and, map(jnp.equal, keys, wanted)), stop, start)


def _first_matches(start: jax.Array, stop: jax.Array, length: int) -> tuple[jax.Array, ...]:
    """For `length` matches: whose each is, its rank, and whether it exists. Then the starts of the rest."""
    # The sum of all the runs may not fit int32. In float32 it is exact for as far as it is needed.
    ends = jnp.minimum(jnp.cumsum((stop - start).astype(jnp.float32)), length).astype(jnp.int32)
    begins, slots = jnp.pad(ends[:-1], (1, 0)), lax.iota(jnp.int32, length)
    owners = jnp.cumsum(jnp.zeros(length, jnp.int32).at[ends].add(1, mode="drop"), dtype=jnp.int32)
    return owners, _taken(start - begins, owners) + slots, slots < ends[-1], start + ends - begins


@dataclasses.dataclass(frozen=True)
class Pairs:
    meeting: Meeting
    sizes: Mapping[Label, int]
    longest: int

    def length(self, level: int) -> int:
        """Of a chunk of tuples from the lists up to this one."""
        lists = self.meeting.lists[: level + 1]
        return min(volume((label for each in lists for label in each.term), self.sizes), self.longest)

    @property
    def last_length(self) -> int:
        return self.length(len(self.meeting.lists) - 1)

    def fold(
        self,
        indices: Sequence[Index],
        arrays: Sequence[Any],
        absorb: Callable[[State, Chunk], State],
        state: State,
        leading: Term = (),
    ) -> State:
        """Absorb every chunk of whole tuples. They come in the order of the first list's `leading` labels."""
        # XLA would sort constants while compiling, which takes it far longer.
        lists, arrays = [], lax.optimization_barrier(arrays)
        for level, each in enumerate(self.meeting.lists):
            positions = positions_of(each, indices, arrays, self.sizes)
            entries = Chunk(positions, in_range(positions, each.given, self.sizes))
            lists.append(_sorted(entries, self.meeting.shared(level) if level else leading))

        def extend(level: int, state: State, chunk: Chunk) -> State:
            if level == len(lists):
                return absorb(state, chunk)
            own = lists[level]
            if shared := self.meeting.shared(level):
                start, stop = _runs(own, [chunk.positions[x] for x in shared])
            else:
                start = jnp.zeros(chunk.is_live.shape, jnp.int32)
                stop = start + len(own.entries.is_live)
            stop = jnp.where(chunk.is_live, stop, start)

            def take_chunk(carried: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
                owners, ranks, exists, rest = _first_matches(carried[0], stop, self.length(level))
                met = _taken(own.entries, ranks)
                longer = Chunk(_taken(chunk.positions, owners) | met.positions, exists & met.is_live)
                return rest, extend(level + 1, carried[1], longer)

            return lax.while_loop(lambda carried: (carried[0] < stop).any(), take_chunk, (start, state))[1]

        return extend(0, state, Chunk({}, jnp.ones(1, bool)))
