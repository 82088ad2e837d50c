"""Order an einsum by its costs. A value of the plan is a set of operands, as the bits of a number."""

import functools
import heapq
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxops._ir.labels import Label, Term, distinct, volume
from jaxops._plan.costs import TEMPORARY, hiding_time, marking_time, price
from jaxops._plan.loops import Network

# Every plan of this many values is tried: for a whole equation, and for a part of a larger one.
SEARCHED, SEARCHED_PART = 6, 5
# Up to this many, a search also starts from one fused step and takes parts out of it.
SPLIT = 14
# The share of a step's time that counts, beside the memory that it frees, in a greedy choice.
GREEDY_TIME_SHARE = 1 / 8
OVERSIZE = 1e6  # how much dearer a step is if it holds too much

Values = tuple[int, ...]
Path = list[tuple[int, ...]]  # as in opt_einsum, but a step with a one-hot has any number of operands


class Tree(NamedTuple):
    cost: float
    steps: tuple[Values, ...] = ()  # each after those that make its inputs

    def then(self, other: "Tree") -> "Tree":
        return Tree(self.cost + other.cost, self.steps + other.steps)


def _union(values: Iterable[int]) -> int:
    return functools.reduce(operator.or_, values, 0)


def _replaced(values: Values, step: Values) -> Values:
    return tuple(sorted((*(value for value in values if value not in step), _union(step))))


def _partitions(values: Values) -> Iterator[list[Values]]:
    if not values:
        yield []
        return
    for blocks in _partitions(values[1:]):
        yield [(values[0],), *blocks]
        for at, block in enumerate(blocks):
            yield [(values[0], *block), *blocks[:at], *blocks[at + 1 :]]


class _Search:
    def __init__(self, network: Network, most: float) -> None:
        terms, hots, self.output, self.sizes = network
        self.terms, self.most = terms, most
        self.hots, self.everything = {1 << at: hot for at, hot in hots.items()}, (1 << len(terms)) - 1
        self.holders = dict.fromkeys(distinct(*terms), 0)
        for at, term in enumerate(terms):
            self.holders.update({label: self.holders[label] | 1 << at for label in term})
        self.known = {1 << at: term for at, term in enumerate(terms)}
        self.step, self.exact = functools.cache(self._step), functools.cache(self._exact)

    def result(self, inputs: Values) -> Term:
        if (whole := _union(inputs)) == self.everything:
            return self.output
        if whole not in self.known or len(inputs) == 1:
            labels = distinct(*(self.known[value] for value in inputs))
            kept = tuple(x for x in labels if self.holders[x] & ~whole or x in self.output)
            return self.known.setdefault(whole, kept) if len(inputs) > 1 else kept
        return self.known[whole]

    def _step(self, inputs: Values) -> Tree:
        hots, result = [self.hots[x] for x in inputs if x in self.hots], self.result(inputs)
        if not hots and len(inputs) != 2:  # a dense step is a pair
            return Tree(math.inf, (inputs,))
        time, made = price([self.known[x] for x in inputs if x not in self.hots], hots, result, self.sizes)
        for value in (x for x in inputs if x not in self.hots):
            unseen = (hot for x, hot in self.hots.items() if x not in inputs and not x & value)
            time += hiding_time(self.known[value], unseen, self.sizes)
        held = volume(result, self.sizes) * (_union(inputs) != self.everything)
        time += marking_time(hots, result, self.sizes) if held and len(hots) < len(inputs) else 0
        excess = max([held, *(volume(term, self.sizes) for term in made)]) / self.most
        return Tree((time + TEMPORARY * held) * (OVERSIZE if excess > 1 else 1), (inputs,))

    def _ending_in(self, blocks: list[Values], bound: float = math.inf) -> Tree:
        """The best way to make each block, and then one step on them all."""
        last = tuple(sorted(map(_union, blocks)))
        if len(last) > 2 and not any(value in self.hots for value in last):
            return Tree(math.inf)
        before = functools.reduce(Tree.then, map(self.exact, blocks))
        return before.then(self.step(last)) if before.cost < bound else Tree(math.inf)

    def _exact(self, values: Values) -> Tree:
        best = Tree(math.inf if len(values) > 1 else 0)
        for blocks in (blocks for blocks in _partitions(values) if len(blocks) > 1):
            best = min(best, self._ending_in(blocks, best.cost))
        return best

    def _by_label(self, values: Iterable[int]) -> dict[Label, list[int]]:
        holders: dict[Label, list[int]] = {}
        for value in values:
            for label in self.known[value]:
                holders.setdefault(label, []).append(value)
        return holders

    def _nearby(self, label: Label, holders: Mapping[Label, list[int]]) -> Iterator[Values]:
        """Pairs that share it; all that meet at a one-hot's entries; and those with the data they address."""
        sharing = holders[label]
        yield from (
            itertools.combinations(sharing, 2) if len(sharing) <= SEARCHED else itertools.pairwise(sharing)
        )
        if hots := [self.hots[x] for x in sharing if x in self.hots and label in self.hots[x].entries]:
            addressed = (x for hot in hots for x in holders[hot.label] if x not in self.hots)
            steps = {tuple(sorted(step)) for step in (sharing, {*sharing, *addressed})}
            yield from (step for step in steps if len(step) > 1)

    def size(self, value: int) -> int:
        return volume(self.hots[value].entries if value in self.hots else self.known[value], self.sizes)

    def greedy(self, values: Values, until: int) -> Tree:
        """Take the step that frees the most memory, until few values are left, and then search."""
        live, holders, tree = set(values), self._by_label(values), Tree(0)
        offers: list[tuple[float, Values]] = []

        def offer(labels: Iterable[Label]) -> None:
            for step in {tuple(sorted(step)) for label in labels for step in self._nearby(label, holders)}:
                time = GREEDY_TIME_SHARE * self.step(step).cost
                growth = volume(self.result(step), self.sizes) - sum(map(self.size, step))
                heapq.heappush(offers, (growth + time, step))

        offer(holders)
        while len(live) > until:
            step = heapq.heappop(offers)[1] if offers else tuple(sorted(sorted(live, key=self.size)[:2]))
            if live.issuperset(step):
                tree, whole = tree.then(self.step(step)), _union(step)
                live = live.difference(step) | {whole}
                for label in distinct(*(self.known[value] for value in step)):
                    holders[label] = [x for x in holders[label] if x in live]
                    holders[label] += [whole] * (label in self.result(step))
                offer(self.result(step) if len(live) > 1 else ())
        return tree.then(self.exact(tuple(sorted(live))))

    def _at_once(self, values: Values) -> Tree:
        return self.step(values) if any(value in self.hots for value in values) else self.greedy(values, 2)

    def split(self, values: Values, tries: int = 2) -> Tree:
        """Start from one step, and take out of it the part that saves the most."""
        if len(values) <= SEARCHED_PART:
            return self.exact(values)
        holders = self._by_label(values)
        parts = {
            tuple(sorted(part))
            for label in holders
            for part in (*self._nearby(label, holders), holders[label])
        }
        parts |= {
            tuple(x for x in values if x not in part) for part in (*parts, *((value,) for value in values))
        }
        proper = sorted(part for part in parts if 1 < len(part) < len(values))

        def in_two(part: Values) -> float:
            return self._at_once(part).cost + self._at_once(_replaced(values, part)).cost

        best = heapq.nsmallest(tries, proper, key=in_two)
        return min(
            [
                self._at_once(values),
                *(self.split(x, 1).then(self.split(_replaced(values, x), 1)) for x in best),
            ]
        )

    def refined(self, tree: Tree) -> Tree:
        """Plan again each few neighbouring steps. If there are one-hots, only those near one."""
        makers = {_union(step): step for step in tree.steps}
        for whole in list(makers):
            opened, frontier = [whole], set(makers.get(whole, ()))
            while larger := [
                x for x in frontier & makers.keys() if len(frontier) + len(makers[x]) <= SEARCHED_PART + 1
            ]:
                opened.append(dearest := max(larger, key=lambda x: self.step(makers[x]).cost))
                frontier = frontier - {dearest} | set(makers[dearest])
            if (frontier & self.hots.keys() or not self.hots) and len(frontier) <= SEARCHED_PART:
                for value in opened:
                    del makers[value]
                makers.update({_union(step): step for step in self.exact(tuple(sorted(frontier))).steps})
        steps = sorted(makers.values(), key=_union)  # a part is a smaller number than its whole
        return Tree(sum(self.step(step).cost for step in steps), tuple(steps))

    def counted(self, values: Iterable[int]) -> Tree:
        """Turn these one-hots into histograms."""
        tree = Tree(0)
        for value in values:
            tree, self.known[value] = tree.then(self._step((value,))), self.result((value,))
            del self.hots[value]
        return tree

    def following(self, path: Path) -> Tree:
        values, tree = [1 << at for at in range(len(self.terms))], Tree(0)
        for positions in path:
            first, *others = (values[at] for at in positions)
            values = [value for at, value in enumerate(values) if at not in positions]
            for other in others:
                tree, first = tree.then(self.step(tuple(sorted((first, other))))), first | other
            values.append(first)
        return tree

    def trees(self, starts: Sequence[Path], are_several: bool) -> list[Tree]:
        """The best is among them. If `are_several`, so is the best for each last step of a small equation."""
        values = tuple(1 << at for at in range(len(self.terms)))
        if len(values) <= SEARCHED:
            others = (self._ending_in(x) for x in _partitions(values) if len(x) > 1) if are_several else ()
            return [self.exact(values), *others]
        found = [*map(self.following, starts), self.greedy(values, SEARCHED_PART)]
        found += [self.split(values)] if self.hots and len(values) <= SPLIT else []
        return [*map(self.refined, found), *found, *([self._at_once(values)] if are_several else [])]


def _to_count(search: _Search) -> Iterable[Values]:
    """Where nothing else looks at a one-hot's entries, it may be counted first. That pays if it shrinks."""
    kept, is_alone = {value: search.result((value,)) for value in search.hots}, len(search.terms) == 1
    pooled = [x for x, hot in search.hots.items() if hot.label in kept[x] and len(kept[x]) < len(hot.term)]
    unseen = [x for x in search.hots if is_alone or (x in pooled and len(kept[x]) == 1)]
    shrinking = [
        x for x in kept if is_alone or (x in pooled and volume(kept[x], search.sizes) < search.size(x))
    ]
    return dict.fromkeys(map(tuple, ([x for x in unseen if x in shrinking], unseen, shrinking)))


def _path_of(tree: Tree, count: int) -> Path:
    values, path = [1 << at for at in range(count)], []
    for step in tree.steps:
        path.append(tuple(map(values.index, step)))
        values = [*(value for value in values if value not in step), _union(step)]
    return path


def _trees(network: Network, most: float, starts: Sequence[Path], are_several: bool) -> Iterator[Tree]:
    for counted in _to_count(_Search(network, most)):
        search = _Search(network, most)
        yield from map(search.counted(counted).then, search.trees(starts, are_several))


def cheapest_path(network: Network, most: float = math.inf, starts: Sequence[Path] = ()) -> Path:
    """It avoids any array of more than `most` elements if it can. `starts` are dense paths to improve on."""
    return _path_of(min(_trees(network, most, starts, False)), len(network.terms))


def promising_paths(network: Network, most: float) -> list[Path]:
    """The cheapest first."""
    trees = sorted(set(_trees(network, most, (), True)))
    return [_path_of(tree, len(network.terms)) for tree in trees if tree.cost < math.inf]
