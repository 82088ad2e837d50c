"""Plan a contraction of prepared values, and take its steps."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxops._core.arrays import Labelled, cast
from jaxops._core.options import Options
from jaxops._core.primitive import bind
from jaxops._core.sharding import passing_sharding, restricted_sharding, shard_counts
from jaxops._ir.contraction import Contraction
from jaxops._ir.labels import Label, Term, distinct
from jaxops._ir.reductions import EXP
from jaxops._ir.types import Precision
from jaxops._ops.dense.primitive import einsum_p
from jaxops._plan.algebra import PLAIN, Algebra
from jaxops._plan.applied import Applied
from jaxops._plan.batches import Batches
from jaxops._plan.choice import Planner
from jaxops._plan.epilogue import Epilogue
from jaxops._plan.indexed_steps import Selector, Stepper, arrays_of, hots_of
from jaxops._plan.limits import Limit, Plan
from jaxops._plan.lone_labels import with_read_rows
from jaxops._plan.presence import Presence, projected
from jaxops._plan.scored_steps import ScoredStepper
from jaxops._plan.slices import sliced
from jaxops._plan.steps import Step, stored_outer_products
from jaxops._plan.unary import keep_only


@dataclasses.dataclass(frozen=True)
class Contractor:
    output: Term  # which may repeat labels; the result does not
    working: np.dtype  # of every step but the last
    dtype: np.dtype
    precision: Precision
    options: Options
    out_sharding: NamedSharding | None = None
    weak_type: bool = False
    epilogue: Epilogue | None = None
    algebra: Algebra = PLAIN  # or one that compares
    batches: Batches = dataclasses.field(default_factory=Batches)

    def _trimmed(self, values: list[Any], sizes: dict[Label, Any]) -> list[Any]:
        """Take the dense values' diagonals and, if the algebra allows, reduce labels that only one has."""
        uses = collections.Counter(x for term in (*(v.term for v in values), self.output) for x in set(term))
        scorer = ScoredStepper(stepper := Stepper(sizes, self.precision, self.options), self.algebra)
        selectors = [value for value in values if isinstance(value, Selector)]

        sums = not self.algebra.reduction.compares
        needed = {label for label, count in uses.items() if count > 1 or not sums}

        def trimmed(value: Labelled) -> Labelled:
            order = self.output if len(values) == 1 and sums else value.term
            value = keep_only(value, needed, order, self.working, self.options)
            if (kept := tuple(x for x in value.term if uses[x] > 1)) == value.term or not self.algebra.splits:
                return value
            # Each list of entries is asked apart, since together they might need a plan of their own.
            lists = {
                x.hot.entries: [y for y in selectors if y.hot.entries == x.hot.entries] for x in selectors
            }
            used = (
                mask for family in lists.values() for mask in projected(stepper, family, kept) if mask.term
            )
            return Labelled(scorer.contract(scorer.masked([value], [], list(used)), kept, self.working), kept)

        def diagonals(value: Applied) -> Applied:
            parts = (keep_only(x, x.term, x.term, x.array.dtype, self.options) for x in value.parts)
            return value._replace(parts=tuple(parts))

        return [
            trimmed(x) if isinstance(x, Labelled) else diagonals(x) if isinstance(x, Applied) else x
            for x in values
        ]

    def _whole_labels(self, values: Sequence[Any], sizes: dict[Label, Any]) -> set[Label]:
        shardings = [(term, jax.typeof(array).sharding) for array, term in arrays_of(values)]
        shardings += [(self.output, self.out_sharding)] if self.out_sharding else []
        split = {label for term, sharding in shardings for label in shard_counts(term, sharding)}
        return split.union(label for label, size in sizes.items() if not (isinstance(size, int) and size))

    def plan(
        self,
        values: list[Any],
        sizes: dict[Label, Any],
        optimize: Hashable,
        nbytes: float | None,
        error: Callable[[str], Exception],
    ) -> tuple[Plan, list[Any]]:
        """The cheapest plan within `nbytes`, and the values that it takes: these, or some that equal them."""
        planner, itemsize = (
            Planner(distinct(self.output), sizes, self.algebra, self.batches, self.options.interpret),
            self.working.itemsize,
        )
        limit = (
            planner.default_limit(values, itemsize, optimize) if nbytes is None else Limit(nbytes, itemsize)
        )
        if self.algebra == PLAIN and nbytes is None:
            stepper = Stepper(sizes, self.precision, self.options)
            values = with_read_rows(values, self.output, stepper, self.batches, self.working)
        values = self._trimmed(values, sizes)
        if limit.nbytes < math.inf:
            limit = limit._replace(whole=self._whole_labels(values, sizes).union(self.batches.sizes))
        plan, form = planner.best(values, optimize, limit)
        if limit.is_binding and not plan.fits(limit):
            raise error(plan.complaint(limit))
        return planner.for_one_member(plan), form.finished()

    def run(self, plan: Plan, values: list[Any], sizes: dict[Label, Any]) -> jax.Array:
        if not plan.lengths:
            return self._take(plan.steps, values, sizes)
        unrounded = dataclasses.replace(self, dtype=self.working)
        take = functools.partial(unrounded._take, plan.steps)
        contract = sliced(take, plan.lengths, distinct(self.output), self.algebra.reduction)
        return cast(contract(values, sizes), self.dtype)

    def _for_matmul(
        self, value: Any, other: Any, step: Step, scorer: ScoredStepper, presence: Presence, number: int
    ) -> Any:
        """A function that a matmul would read many times is stored first, if one operand is as large."""
        is_small = isinstance(value, Applied) and any(set(x.term) == set(value.term) for x in value.parts)
        if not (is_small and set(other.term) - set(value.term) and set(value.term) - set(step.output)):
            return value
        masks = projected(scorer.stepper, presence.masks(number), value.term)
        inputs = [value, *map(scorer.selector_of, masks)]
        return Labelled(scorer.contract(inputs, value.term, self.working), value.term)

    def _take(self, steps: Sequence[Step], given: list[Any], sizes: dict[Label, Any]) -> jax.Array:
        values, hots = list(given), hots_of(given)
        stored = set() if hots else stored_outer_products(steps, [value.term for value in given], sizes)
        stepper = Stepper(sizes, self.precision, self.options)
        scorer, presence = ScoredStepper(stepper, self.algebra), Presence(stepper, given, steps)
        for number, step in enumerate(steps, len(given)):
            dtype = self.dtype if (is_last := step is steps[-1]) else self.working
            placed = restricted_sharding(self.out_sharding, self.output, step.output)
            inputs = [values[at] for at in sorted(step.inputs, key=lambda at: at not in hots)]
            if not is_last:
                placed = passing_sharding(arrays_of(inputs), step.output, placed)
            is_smooth, factors = jnp.issubdtype(dtype, jnp.inexact), len(set(step.inputs) - set(hots))
            multiplies = hots and is_smooth and factors > 1 and not self.algebra.reduction.compares
            if len(inputs) == 2 and not hots.keys() & step.inputs and not self.algebra.reduction.compares:
                inputs = [
                    self._for_matmul(x, y, step, scorer, presence, number) for x, y in (inputs, inputs[::-1])
                ]
            has_function = any(isinstance(value, Applied) for value in inputs)
            masks = presence.for_product(number) if multiplies and not has_function else ()
            if has_function:
                present = map(scorer.selector_of, presence.masks(number))
                result = scorer.contract([*inputs, *present], step.output, dtype, placed)
            elif self.algebra.reduction.compares:
                used = presence.used(number) if self.algebra.reduction is EXP else ()
                result = scorer.contract(
                    scorer.masked(inputs, presence.filled(number), used), step.output, dtype, placed
                )
            # Steps that are no work for matrix units stay with the primitive that the one-hots need anyway.
            elif not factors == len(inputs) == 2 or (hots and (dtype.itemsize == 1 or not is_smooth)):
                result = stepper.contract(inputs, step.output, dtype, placed, masks)
            else:
                spec = Contraction(
                    inputs[0].term,
                    inputs[1].term,
                    step.output,
                    dtype,
                    self.precision,
                    is_stored=step in stored,
                )
                operands = [value.array for value in inputs]
                if self.epilogue and is_last:
                    spec, operands = self.epilogue.added_to(spec), [*operands, *self.epilogue.operands()]
                result = bind(einsum_p, operands, spec, self.options, placed, self.weak_type, masks)
            values.append(Labelled(result, step.output))
        return values[-1].array
