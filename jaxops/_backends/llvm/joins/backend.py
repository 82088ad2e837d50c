"""When the kernels for joins and patterns serve, and their launches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._backends.common.entry_lists import Positions, in_range, positions_of
from jaxops._backends.common.results import each_result, run_apart
from jaxops._backends.llvm.joins.route import Key, Offer, Route, key_of, offer
from jaxops._backends.llvm.joins.work import JoinWork, PlacesWork, choose_work, stored_dtype
from jaxops._backends.llvm.rows.operations import lacking
from jaxops._backends.llvm.tables import Launcher, RowsOfEntries, Starts, sorted_table, table
from jaxops._core.arrays import cast
from jaxops._core.backend import Kernel, Verdict
from jaxops._core.devices import Cpu
from jaxops._core.operation import Problem
from jaxops._ir.join import MOST_PLACES, Meeting, Pattern, lists_of, meetings
from jaxops._ir.labels import show, volume
from jaxops._ir.nest import Nest
from jaxops._ops.index.keys import MOST_ENTRIES, PADDING

MOST_ARRAYS = 60  # which a call can take


def _declines(problem: Problem[Any]) -> str | None:
    lists, sizes = lists_of(problem.spec.indices), problem.sizes
    longest = (volume(each.term, sizes) for each in lists)
    if max(*longest, *(index.classes for index in problem.spec.indices)) > MOST_ENTRIES:
        return "the kernels count in int32"
    return (
        f"the kernels take {MOST_ARRAYS} arrays"
        if 2 * len(lists) + len(problem.operands) > MOST_ARRAYS
        else None
    )


def verdict(problem: Problem[Any], _: Any) -> Verdict:
    return Verdict(True, "it walks the rows that meet, where XLA searches for each pair")


def _numbers(key: Key, positions: Positions, route: Route) -> jax.Array:
    """Each entry's key, or one that is out of range."""
    if not key.labels:
        return jnp.zeros_like(next(iter(positions.values())))
    if len(key.settles) == 1:
        return positions[key.labels[0]]
    weighted = (
        cast(positions[x], jnp.uint32) * jnp.uint32(weight) for x, weight in zip(key.labels, key.weights)
    )
    numbers = cast(sum(weighted, jnp.uint32(0)) >> (0 if key.is_exact else key.dropped_bits), jnp.int32)
    return jnp.where(in_range(positions, key.labels, route.sizes), numbers, PADDING)


def _route_operands(
    problem: Problem[Any], meeting: Meeting, route: Route, launch: Launcher, indices: Sequence[Any]
) -> list[jax.Array]:
    operands = []
    for each, visit in zip(meeting.lists, route.visits):
        positions = positions_of(each, problem.spec.indices, indices, route.sizes)
        keys = _numbers(visit.table, positions, route)
        if visit.is_sorted:
            found = table(launch, Starts(len(keys), visit.table.slots), visit.table.slots + 1, keys)
        else:
            found = sorted_table(launch, keys, visit.table.slots)
        operands.append(found)
        if visit.has_flag:
            operands.append((found[-len(keys) :] != jnp.arange(len(keys), dtype=jnp.int32)).any())
        operands += [positions[label] for label in visit.given]
    return operands


def tilings(problem: Problem[Nest]) -> list[JoinWork] | str:
    if name := lacking(problem.spec.body.plain):
        return f"the kernels have no {name}"
    return _declines(problem) or [choose_work(each_result(problem)[0])[0]]


def _join(problem: Problem[Nest], launch: Launcher, operands: Sequence[Any]) -> jax.Array:
    (factors, indices, _), (work, meeting) = problem.spec.unpack(operands), choose_work(problem)
    read = work.body.operands
    arrays = _route_operands(problem, meeting, work.route, launch, indices)
    arrays += [
        cast(cast(x, read[at]), stored_dtype(read[at])) if at in read else x for at, x in enumerate(factors)
    ]
    like = jax.ShapeDtypeStruct(problem.result.shape, work.body.dtype)
    return cast(launch(work, like, *arrays), problem.spec.dtype)


def run(problem: Problem[Nest], tiles: JoinWork, launch: Launcher, *operands: Any) -> jax.Array:
    return run_apart(_join, problem, launch, operands)


class PatternWalk(NamedTuple):
    """The first axes of the result are the root, and the rest make the column."""

    offer: Offer
    column: Key

    def __str__(self) -> str:
        return f"{self.offer.route}, marking {show(self.column.labels) or 'each root'}"


def _pattern_tilings(problem: Problem[Pattern], cpu: Cpu) -> list[PatternWalk] | str:
    axes, sizes = problem.spec.axes, problem.sizes
    if reason := _declines(problem):
        return reason
    walks = [
        PatternWalk(
            offer(problem.spec.indices, meeting, axes[:split], sizes), key_of(axes[split:], meeting, sizes, 1)
        )
        for split in range(max(len(axes) - 1, 1), 0, -1)
        for meeting in meetings(problem.spec.indices, sizes)
        if set(axes[:split]) <= set(meeting.lists[0].labels)
    ]
    exact = [walk for walk in walks if walk.column.is_exact and walk.offer.route.root.is_exact]
    reason = "a table of the result's rows or columns would be far larger than the operands"
    return sorted(exact, key=lambda walk: walk.offer.cost)[:1] or reason


def _coordinates(numbers: jax.Array, key: Key, route: Route) -> list[jax.Array]:
    if len(key.labels) == 1:
        return [numbers]
    sizes = (route.sizes[label] for label in key.labels)
    return [jnp.where(numbers < key.slots, numbers // x % size, size) for x, size in zip(key.weights, sizes)]


def _run_pattern(problem: Problem[Pattern], walk: PatternWalk, launch: Launcher, *indices: Any) -> jax.Array:
    (_, meeting, route), nse = walk.offer, problem.spec.nse
    arrays = _route_operands(problem, meeting, route, launch, indices)
    listing = table(launch, work := PlacesWork(route, walk.column, nse), route.listing_length(nse), *arrays)
    roots = route.root.slots
    count = jnp.where(listing[roots] == MOST_PLACES, -MOST_PLACES, listing[roots])[None]
    if not nse:
        return count
    rows = _coordinates(table(launch, RowsOfEntries(1, roots + 1, nse), nse, listing), route.root, route)
    columns = table(launch, work._replace(arranges=True), nse, listing)
    return jnp.concatenate([*rows, *_coordinates(columns, walk.column, route), count])


PATTERN: Kernel[Pattern, PatternWalk, Cpu] = Kernel(_pattern_tilings, verdict, _run_pattern)
