"""Choose the cheapest plan whose intermediates keep to a limit, by fusing steps or by slicing labels.

A step's cotangents run through the same terms, and make arrays of the same sizes. So a plan that is cheap and
fits has a gradient that is cheap and fits.
"""

import dataclasses
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxops._core.arrays import ceil_div
from jaxops._ir.labels import Label, Term, show, show_equation, volume
from jaxops._plan.algebra import PLAIN, Algebra
from jaxops._plan.costs import STEP, TEMPORARY, hiding_time, marking_time, price
from jaxops._plan.loops import Hot, Network
from jaxops._plan.steps import Step, function_first, plan_steps, without_outer_steps

DEFAULT_BYTES = 256 << 20
MOST_SLICES = 1 << 20
WORTH_FITTING = 1.5  # how many times dearer a plan may be, to keep to a limit that is not binding


class Limit(NamedTuple):
    nbytes: float
    itemsize: int  # of the intermediates
    whole: Collection[Label] = ()  # labels that cannot be sliced
    is_binding: bool = True

    @property
    def elements(self) -> float:
        return self.nbytes / self.itemsize


@dataclasses.dataclass(frozen=True)
class Plan:
    """The steps are taken once for each slice of the labels in `lengths`."""

    terms: Sequence[Term]
    hots: Mapping[int, Hot]
    sizes: Mapping[Label, int]
    steps: Sequence[Step]
    lengths: Mapping[Label, int] = dataclasses.field(default_factory=dict)

    @property
    def slices(self) -> int:
        return math.prod(ceil_div(self.sizes[label], length) for label, length in self.lengths.items())

    def __str__(self) -> str:
        values = [*self.terms, *(step.output for step in self.steps)]
        steps = (show_equation([values[at] for at in step.inputs], step.output) for step in self.steps)
        return "; ".join([*steps, *(f"{show([x])} in slices of {n}" for x, n in self.lengths.items())])

    def _priced(self) -> Iterator[tuple[Step, float, list[Term]]]:
        """Each step, with its time and the arrays that it makes, for one slice."""
        sizes, output = {**self.sizes, **self.lengths}, self.steps[-1].output
        values = [*self.terms, *(step.output for step in self.steps)]
        waiting = dict(self.hots)
        for step in self.steps:
            hots = [self.hots[at] for at in step.inputs if at in self.hots]
            dense = [at for at in step.inputs if at not in self.hots]
            time, made = price([values[at] for at in dense], hots, step.output, sizes)
            waiting = {at: hot for at, hot in waiting.items() if at not in step.inputs}
            absent = [hot for at, hot in self.hots.items() if at not in step.inputs]
            time += sum(
                hiding_time(values[at], absent if at < len(self.terms) else waiting.values(), sizes)
                for at in dense
            )
            time += marking_time(hots, step.output, sizes) if dense and step is not self.steps[-1] else 0
            # An operand is copied to be sliced, or to be cleared of padding that this step cannot see.
            unseen = {label for hot in absent for label in hot.term}
            given = (self.terms[at] for at in dense if at < len(self.terms))
            copied = [term for term in given if unseen.union(self.lengths).intersection(term)]
            copied += [hot.entries for hot in hots if self.lengths.keys() & hot.term]
            held = [step.output] * bool(step is not self.steps[-1] or self.lengths)
            time += TEMPORARY * sum(volume(term, sizes) for term in held) + STEP * len(self.lengths)
            is_summed = step is self.steps[-1] and self.lengths.keys() - set(output)
            yield step, time + 2 * volume(output, sizes) * bool(is_summed), [*held, *made, *copied]

    @property
    def time(self) -> float:
        return self.slices * sum(time for _, time, _ in self._priced())

    def largest(self) -> tuple[int, Term, Step]:
        """The elements of the largest intermediate, its labels, and the step that makes it."""
        sizes = {**self.sizes, **self.lengths}
        arrays = ((volume(term, sizes), term, step) for step, _, terms in self._priced() for term in terms)
        return max(arrays, key=lambda array: array[0], default=(0, (), self.steps[-1]))

    def sliced(self, limit: Limit) -> "Plan":
        """Cut labels of the largest intermediate until all fit, or none can be cut."""
        elements, term, _ = self.largest()

        def cut(label: Label) -> "Plan":
            longest = max(int(self.lengths.get(label, self.sizes[label]) * limit.elements / elements), 1)
            length = ceil_div(self.sizes[label], ceil_div(self.sizes[label], longest))
            return dataclasses.replace(self, lengths={**self.lengths, label: length})

        def promise(plan: "Plan") -> float:
            return plan.time * max(plan.largest()[0] / limit.elements, 1) ** 0.25

        labels = [x for x in term if x not in limit.whole and self.lengths.get(x, self.sizes[x]) > 1]
        plans = (
            [plan for plan in map(cut, labels) if plan.slices <= MOST_SLICES]
            if elements > limit.elements
            else []
        )
        return min(plans, key=promise).sliced(limit) if plans else self

    def fits(self, limit: Limit) -> bool:
        return math.isinf(limit.nbytes) or not self.steps or self.largest()[0] <= limit.elements

    def complaint(self, limit: Limit) -> str:
        elements, term, step = dataclasses.replace(self, lengths={}).largest()
        values = [*self.terms, *(step.output for step in self.steps)]
        fixed = [label for label in term if label in limit.whole]
        cause = (
            f"{show(fixed)} cannot be sliced, being sharded, symbolic or mapped by vmap"
            if fixed
            else f"{MOST_SLICES:,} slices would not be enough"
        )
        equation = show_equation([values[at] for at in step.inputs], step.output)
        return (
            f"no plan keeps to a memory_limit of {int(limit.nbytes):,} bytes. The step "
            f"{equation} needs an array {show(term)} of "
            f"{elements * limit.itemsize:,} bytes, and {cause}. Raise memory_limit, or pass smaller operands"
        )


def best_plan(
    network: Network,
    optimize: Hashable,
    limit: Limit,
    algebra: Algebra = PLAIN,
    functions: Collection[int] = (),
) -> Plan:
    """One that does not fit is returned only if none does. `functions` are among the terms, by position."""
    terms, hots, output, sizes = network

    def planned(most: float) -> Plan:
        steps = [Step(tuple(range(len(terms))), output)]
        if not hots and (
            early := function_first(network, optimize, functions, DEFAULT_BYTES / limit.itemsize)
        ):
            return Plan(terms, hots, sizes, early)
        if algebra.splits and not (functions and len(terms) == 1):
            steps = plan_steps(network, optimize, most)
        if algebra.reduction.compares or functions:
            steps = without_outer_steps(steps, network, functions)
        return Plan(terms, hots, sizes, steps)

    free = planned(math.inf)
    if free.fits(limit):
        return free
    is_searched = not isinstance(optimize, tuple) and (hots or optimize == "auto")
    plans = [plan.sliced(limit) for plan in (free, *([planned(limit.elements)] if is_searched else []))]
    best = min(plans, key=lambda plan: (not plan.fits(limit), plan.time))
    return best if limit.is_binding or (best.fits(limit) and best.time <= WORTH_FITTING * free.time) else free
