"""What one step of a plan costs in time and in memory. The unit of time is one element moved.

A plan is made before the device is known, so the prices lie between a CPU's and a GPU's.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxops._ir.body import Body
from jaxops._ir.cells import Cell, cell_of
from jaxops._ir.labels import Label, Term, distinct, innermost, volume
from jaxops._ir.nest import Nest
from jaxops._ir.patterns import grouping_of, inner_entries
from jaxops._plan.joins import join_time, needs_join
from jaxops._plan.loops import Hot, Loops

STEP = 4096
MATMUL_TERMS = 32  # multiply-adds in the time that one element takes to move
MATMUL_LANES = 8  # a shorter side of a matmul costs as much as this
LANES = 8  # of a fused step's vectors
VECTOR = 0.6  # to load and multiply one, or a number that lies apart from its neighbours
LOOKUP = 1  # to read, check and follow an index
SCATTERED = 3  # for each element
SCATTERED_ROW = 8
SORTED = 64
CROSSED, STREAMS = 6, 64  # for each element of a row, if it lies in more places than a cache can follow
FOUND = 4  # to mark the row that an entry reads
TEMPORARY = 3  # beyond its write and its read, for the memory that it holds until the gradient
CACHED = 1 << 16  # elements, which cost nothing to read again
_ANY_DTYPE = np.dtype("float32")


class Price(NamedTuple):
    time: float
    # The index arrays that it must make, where a one-hot is a mask or is itself looked up.
    made: tuple[Term, ...] = ()


def _touched(spec: Nest, term: Term, sizes: Mapping[Label, int]) -> int:
    """How many of a tensor's elements go to or from memory. Indices that stay in a small part reuse it."""
    families: dict[Term, list[Label]] = {}
    for label in term:
        families.setdefault(spec.given[label].term if label in spec.given else (), []).append(label)
    own, chosen = families.pop((), []), {*spec.reach(term)} - {*spec.entries}
    part = volume((label for label in own if label in chosen), sizes)
    walked = [label for label in own if label in spec.entries]
    for entries, labels in sorted(families.items(), key=lambda family: volume(family[1], sizes)):
        if volume(labels, sizes) < volume(entries, sizes) and part * volume(labels, sizes) <= CACHED:
            part *= volume(labels, sizes)
        else:
            walked += entries
    return min(part * volume(set(walked), sizes), volume(spec.reach(term), sizes))


def _crossing(spec: Nest, term: Term, sizes: Mapping[Label, int]) -> int:
    """If a tensor's entries lie along memory, each number of a long row has a cache line of its own."""
    is_across = any(label in spec.entries for label in innermost(term, sizes))
    return CROSSED if is_across and volume((x for x in term if x in spec.window), sizes) > STREAMS else 1


def _arithmetic(spec: Nest, sizes: Mapping[Label, int]) -> float:
    """Vectors run along the result's last label, or along a sum."""
    entries, terms = volume(spec.entries, sizes), volume((*spec.entries, *spec.window), sizes)
    lasts = [innermost(term, sizes) for term in spec.tensors]
    columns = [label for label in spec.output if label in spec.window and sizes[label] > 1][-1:]
    sums = [x for last in lasts[:-1] for x in last if x in spec.window and x not in spec.output]

    def along(label: Label) -> float:
        holders = [last for term, last in zip(spec.tensors, lasts) if label in term]
        vectors = terms / sizes[label] * math.ceil(sizes[label] / LANES)
        return sum(vectors if last == (label,) else terms for last in holders) + vectors

    loads = min(map(along, [*columns, *sums]), default=0) + entries * len(spec.factors)
    return VECTOR * loads + LOOKUP * entries * len(spec.indices)


def _cell_work(spec: Nest, cell: Cell, sizes: Mapping[Label, int]) -> float:
    """A cell loads each of its numbers once, and in vectors where they lie side by side."""

    def moves(term: Term) -> float:
        last = innermost(term, sizes)
        lanes = min(sizes[last[0]], LANES) if last and last[0] in cell.inner else 1
        return volume((x for x in spec.reach(term) if x in cell.inner), sizes) / lanes

    lookups = sum(volume((x for x in index.term if x in cell.inner), sizes) for index in spec.indices)
    products = volume(cell.inner, sizes) / min(max((sizes[x] for x in cell.inner), default=1), LANES)
    stores = moves(spec.output) * (SCATTERED if cell.shares_places else 1)
    each = VECTOR * (sum(map(moves, spec.factors)) + products + stores) + LOOKUP * lookups
    return each * volume(cell.outer, sizes)


def _fused_time(spec: Nest, sizes: Mapping[Label, int]) -> float:
    moved = [_touched(spec, term, sizes) * _crossing(spec, term, sizes) for term in spec.tensors]
    indices = sum(volume(index.term, sizes) for index in spec.indices)
    if cell := cell_of(spec, sizes):
        moved[-1] = moved[-1] * spec.scatters + volume(spec.output, sizes) * (
            1 + SCATTERED * cell.shares_places
        )
        return sum(moved) + _cell_work(spec, cell, sizes) + indices
    if spec.scatters:
        rows = set(spec.reach(spec.output)).intersection(spec.entries).difference(inner_entries(spec, sizes))
        moved[-1] = SCATTERED * moved[-1] + SCATTERED_ROW * volume(rows, sizes) + volume(spec.output, sizes)
    else:
        moved[-1] = volume(spec.output, sizes)
    if len(spec.factors) > 1 and (grouping := grouping_of(spec, sizes)):
        rows_count, batch = volume(grouping.rows, sizes), volume(grouping.batch, sizes)
        moved[grouping.matrix] = volume(spec.tensors[grouping.matrix], sizes)
        # Each row is read and written on its own, also where entries share it.
        passes = rows_count * batch * (volume(grouping.depth, sizes) + volume(grouping.column, sizes))
        work = volume((*spec.entries, *spec.window), sizes) / MATMUL_TERMS + passes + SORTED * rows_count
    else:
        work = _arithmetic(spec, sizes)
    return sum(moved) + work + indices


def _pair_time(lhs: Term, rhs: Term, result: Term, sizes: Mapping[Label, int]) -> float:
    moved = sum(volume(term, sizes) for term in (lhs, rhs, result))
    longest = max(volume(set(own) - set(other), sizes) for own, other in ((lhs, rhs), (rhs, lhs)))
    return moved + volume(distinct(lhs, rhs), sizes) / MATMUL_TERMS * max(MATMUL_LANES / longest, 1)


def hiding_time(term: Term, unseen: Iterable[Hot], sizes: Mapping[Label, int]) -> float:
    """To zero what only padding reaches in a step's array, for the one-hots that this step lacks."""
    families = {hot.entries for hot in unseen if set(hot.term).intersection(term)}
    return sum(STEP + FOUND * volume(entries, sizes) + volume(term, sizes) for entries in families)


def marking_time(hots: Sequence[Hot], result: Term, sizes: Mapping[Label, int]) -> float:
    """To mark the places of a scatter's result that have a term, for the step that multiplies it."""
    if not any(hot.label in result for hot in hots):
        return 0
    marked = volume((x for x in result if any(x in hot.term for hot in hots)), sizes)
    return (
        STEP + (SCATTERED + SCATTERED_ROW) * volume(distinct(*(hot.entries for hot in hots)), sizes) + marked
    )


def price(factors: Sequence[Term], hots: Sequence[Hot], result: Term, sizes: Mapping[Label, int]) -> Price:
    if not hots and len(factors) == 2:
        return Price(STEP + _pair_time(factors[0], factors[1], result, sizes))
    if needs_join(hots, sizes):
        return Price(STEP + join_time(factors, hots, result, sizes))
    indices = _indices(tuple(hots))
    spec = Nest(tuple(factors), indices, result, _ANY_DTYPE, Body.product(len(factors), _ANY_DTYPE))
    made = tuple(x.term for x, hot in zip(indices, hots) if (x.label, x.term) != (hot.label, hot.entries))
    own = {x: sizes.get(x, 1) for x in distinct(*spec.inputs, result, spec.given)}
    making = (1 + TEMPORARY) * sum(volume(term, sizes) for term in made)
    return Price(STEP + making + _fused_time(spec, own), made)


@functools.lru_cache(1024)
def _indices(hots: tuple[Hot, ...]) -> tuple:
    return Loops(hots).indices([])
