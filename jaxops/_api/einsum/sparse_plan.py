"""Order an einsum that has one-hots, costing each by its entries. The unit is one element moved."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from jaxops._api.einsum.loops import Hot, Loops
from jaxops._core.labels import Label, Term, distinct, volume
from jaxops._ops.sparse.grouping import grouping_of
from jaxops._ops.sparse.spec import Sparse

# The plan is made before the device is known, so these lie between a CPU's and a GPU's.
STEP = 4096
MATMUL_TERMS = 32  # multiply-adds in the time that one element takes to move
VECTOR_TERMS = 4
SCATTERED = 3
SORTED = 64
TEMPORARY = 3  # beyond its write and its read, for the memory that it holds until the gradient
# With more values than this left, the cheapest nearby step is taken with no look ahead.
SEARCHED = 6
# Of arrays, and of one-hots. Each is a stream of memory that the step's loop must follow at once.
WIDEST_STEP = 4

# A value of the plan: the operands that went into it.
Value = frozenset[int]
Steps = tuple[tuple[Value, ...], ...]


def _partitions(values: Sequence[Value]) -> Iterator[list[tuple[Value, ...]]]:
    if not values:
        yield []
        return
    for blocks in _partitions(values[1:]):
        yield [(values[0],), *blocks]
        for at, block in enumerate(blocks):
            yield [(values[0], *block), *blocks[:at], *blocks[at + 1 :]]


def _sparse_cost(spec: Sparse, sizes: Mapping[Label, int]) -> float:
    if max(len(spec.factors), len(spec.indices)) > WIDEST_STEP:
        return math.inf
    sizes = {**sizes, **{index.label: sizes.get(index.label, 1) for index in spec.indices}}
    terms = volume((*spec.entries, *spec.window), sizes)
    moved = [volume(spec.reach(term), sizes) for term in spec.tensors]
    if spec.scatters:
        moved[-1] = SCATTERED * moved[-1] + volume(spec.output, sizes)
    work = terms * max(len(spec.factors), 1) / VECTOR_TERMS
    if grouping := grouping_of(spec, sizes):
        rows, batch = volume(grouping.rows, sizes), volume(grouping.batch, sizes)
        moved[grouping.matrix] = volume(spec.tensors[grouping.matrix], sizes)
        # Each row is read and written on its own, also where entries share it.
        passes = rows * batch * (volume(grouping.depth, sizes) + volume(grouping.column, sizes))
        work = terms / MATMUL_TERMS + passes + SORTED * rows
    return sum(moved) + work + sum(volume(index.term, sizes) for index in spec.indices)


@dataclasses.dataclass
class _Search:
    terms: Sequence[Term]
    hots: dict[Value, Hot]
    output: Term
    sizes: Mapping[Label, int]

    def __post_init__(self) -> None:
        self.kept, self.best = functools.cache(self._kept), functools.cache(self._best)

    def term(self, value: Value) -> Term:
        return self.hots[value].term if value in self.hots else self.kept(value)

    def _kept(self, value: Value) -> Term:
        outside = set(self.output).union(*(term for at, term in enumerate(self.terms) if at not in value))
        return tuple(
            label for label in distinct(*(self.terms[at] for at in sorted(value))) if label in outside
        )

    def cost(self, inputs: Sequence[Value]) -> float:
        whole = Value().union(*inputs)
        hots = [self.hots[value] for value in inputs if value in self.hots]
        factors, result = tuple(self.term(x) for x in inputs if x not in self.hots), self.term(whole)
        if hots:
            indices = Loops(hots).indices([tuple(self.sizes)])
            any_precision = (lax.Precision.DEFAULT,) * 2
            cost = _sparse_cost(Sparse(factors, indices, result, np.dtype("f"), any_precision), self.sizes)
        elif len(factors) == 2:
            moved = sum(volume(term, self.sizes) for term in (*factors, result))
            cost = moved + volume(distinct(*factors), self.sizes) / MATMUL_TERMS
        else:
            return math.inf
        return STEP + cost + TEMPORARY * volume(result, self.sizes) * (len(whole) < len(self.terms))

    def _best(self, values: tuple[Value, ...]) -> tuple[float, Steps]:
        if len(values) == 1:
            return 0, ()
        plans = []
        for blocks in _partitions(values):
            if len(blocks) > 1:
                inputs = tuple(Value().union(*block) for block in blocks)
                costs, steps = zip(*map(self.best, blocks))
                plans.append((sum(costs) + self.cost(inputs), (*itertools.chain(*steps), inputs)))
        return min(plans, key=lambda plan: plan[0])

    def nearby_steps(self, values: Sequence[Value]) -> Iterator[tuple[Value, ...]]:
        """Pairs that share a label; and all that meet at a one-hot's entries, with the data they address."""
        holders: dict[Label, list[Value]] = {}
        for value in values:
            for label in self.term(value):
                holders.setdefault(label, []).append(value)
        yield tuple(values[:2])
        for label, sharing in holders.items():
            yield from itertools.pairwise(sharing)
            if hots := [self.hots[x] for x in sharing if x in self.hots and label in self.hots[x].entries]:
                addressed = (x for hot in hots for x in holders[hot.label] if x not in self.hots)
                if len(step := tuple(dict.fromkeys((*sharing, *addressed)))) > 1:
                    yield step


class SparsePlan(NamedTuple):
    path: list[tuple[int, ...]]  # as in opt_einsum, but a step with a one-hot has any number of operands
    cost: float


def sparse_plan(
    terms: Sequence[Term], hots: Mapping[int, Hot], output: Term, sizes: Mapping[Label, int]
) -> SparsePlan:
    values = [Value([at]) for at in range(len(terms))]
    search = _Search(terms, {values[at]: hot for at, hot in hots.items()}, output, sizes)
    path: list[tuple[int, ...]] = []
    costs: list[float] = []

    def take(step: Sequence[Value]) -> None:
        path.append(tuple(map(values.index, step)))
        costs.append(search.cost(step))
        values[:] = [*(value for value in values if value not in step), Value().union(*step)]

    for value, hot in list(search.hots.items()):
        # Where nothing else looks at its entries, a one-hot is a histogram.
        is_histogram = search.kept(value) == (hot.label,) and sizes[hot.label] < volume(hot.entries, sizes)
        if is_histogram or len(terms) == 1:
            take([value])
            del search.hots[value]
    while len(values) > SEARCHED:
        take(min(search.nearby_steps(values), key=lambda step: search.cost(step) / (len(step) - 1) ** 2))
    for step in search.best(tuple(values))[1]:
        take(step)
    return SparsePlan(path, sum(costs))
