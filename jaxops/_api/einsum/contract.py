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

from jaxops._api.einsum.algebra import PLAIN, Algebra
from jaxops._api.einsum.epilogue import Epilogue
from jaxops._api.einsum.limits import Limit, Plan, best_plan
from jaxops._api.einsum.plan import Step, stored_outer_products
from jaxops._api.einsum.rewrites import rewrites, unchanged
from jaxops._api.einsum.scored_steps import ScoredStepper
from jaxops._api.einsum.slices import sliced
from jaxops._api.einsum.sparse_step import Selector, Stepper, hots_of
from jaxops._core.arrays import Labelled, cast
from jaxops._core.labels import Label, Term, distinct
from jaxops._core.options import Options
from jaxops._core.precision import Precision
from jaxops._core.primitive import bind
from jaxops._core.sharding import passing_sharding, restricted_sharding, shard_counts
from jaxops._ops.dense.primitive import einsum_p
from jaxops._ops.dense.spec import Contraction, StoredProduct


def _as_array(value: Labelled | Selector) -> Labelled:
    return Labelled(value.indices, value.hot.entries) if isinstance(value, Selector) else value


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

    def _trimmed(self, values: list[Any], sizes: dict[Label, Any]) -> list[Any]:
        """Reduce the labels that only one dense value has."""
        uses = collections.Counter(x for term in (*(v.term for v in values), self.output) for x in set(term))
        scorer = ScoredStepper(stepper := Stepper(sizes, self.precision, self.options), self.algebra)
        selectors = [value for value in values if isinstance(value, Selector)]

        def trimmed(value: Labelled) -> Labelled:
            if (kept := tuple(label for label in value.term if uses[label] > 1)) == value.term:
                return value
            return Labelled(
                scorer.contract([stepper.hide_padding(value, selectors, [])], kept, self.working), kept
            )

        return [value if isinstance(value, Selector) else trimmed(value) for value in values]

    def _whole_labels(self, values: Sequence[Any], sizes: dict[Label, Any]) -> set[Label]:
        shardings = [(term, jax.typeof(array).sharding) for array, term in map(_as_array, values)]
        shardings += [(self.output, self.out_sharding)] if self.out_sharding else []
        split = {label for term, sharding in shardings for label in shard_counts(term, sharding)}
        return split.union(label for label, size in sizes.items() if not (isinstance(size, int) and size))

    def plan(
        self,
        values: list[Any],
        sizes: dict[Label, Any],
        optimize: Hashable,
        nbytes: float,
        error: Callable[[str], Exception],
    ) -> tuple[Plan, list[Any]]:
        """The cheapest plan within `nbytes`, and the values that it takes: these, or some that equal them."""
        output = distinct(self.output)
        if self.algebra.reduction.compares and self.algebra.splits:
            values = self._trimmed(values, sizes)
        # A path counts the operands as they were given.
        is_fixed = isinstance(optimize, tuple) or not self.algebra.splits
        forms = [unchanged(values)] if is_fixed else rewrites(values, output, sizes)
        limit = Limit(
            nbytes, self.working.itemsize, self._whole_labels(values, sizes) if nbytes < math.inf else ()
        )

        def planned(values: list[Any]) -> Plan:
            terms = [value.term for value in values]
            return best_plan(terms, hots_of(values), output, sizes, optimize, limit, self.algebra)

        offers = [(planned(form.values), form) for form in forms]
        if len(offers) > 1:
            offers.sort(key=lambda offer: (not offer[0].fits(limit), offer[0].time + offer[1].time))
        plan, form = offers[0]
        if not plan.fits(limit):
            raise error(plan.complaint(limit))
        return plan, form.finished()

    def run(self, plan: Plan, values: list[Any], sizes: dict[Label, Any]) -> jax.Array:
        if not plan.lengths:
            return self._take(plan.steps, values, sizes)
        unrounded = dataclasses.replace(self, dtype=self.working)
        take = functools.partial(unrounded._take, plan.steps)
        contract = sliced(take, plan.lengths, distinct(self.output), self.algebra.reduction)
        return cast(contract(values, sizes), self.dtype)

    def _take(self, steps: Sequence[Step], given: list[Any], sizes: dict[Label, Any]) -> jax.Array:
        values, hots = list(given), hots_of(given)
        selectors = waiting = {at: values[at] for at in hots}
        stored = set() if hots else stored_outer_products(steps, [value.term for value in given], sizes)
        stepper = Stepper(sizes, self.precision, self.options)
        scorer, masks = ScoredStepper(stepper, self.algebra), dict[int, Selector]()
        for step in steps:
            dtype = self.dtype if (is_last := step is steps[-1]) else self.working
            placed = restricted_sharding(self.out_sharding, self.output, step.output)
            inputs = present = [values[at] for at in step.inputs if at in hots]
            for at in (at for at in step.inputs if at not in hots):
                # A step's result is already clear of the padding of the one-hots that went into it.
                relevant = selectors if at < len(given) else waiting
                inputs = [*inputs, stepper.hide_padding(values[at], list(relevant.values()), present)]
            if not is_last:
                placed = passing_sharding(list(map(_as_array, inputs)), step.output, placed)
            waiting = {at: selector for at, selector in waiting.items() if at not in step.inputs}
            if self.algebra.reduction.compares:
                own = [masks[at] for at in step.inputs if at in masks]
                result = scorer.contract([*inputs, *own], step.output, dtype, placed)
                if (present or own) and not is_last:
                    masks[len(values)] = scorer.presence([*present, *own], Labelled(result, step.output))
            # Steps that are no work for matrix units stay with the primitive that the one-hots need anyway.
            elif present or (hots and (dtype.itemsize == 1 or not jnp.issubdtype(dtype, jnp.inexact))):
                result = stepper.contract(inputs, step.output, dtype, placed)
            else:
                kind = StoredProduct if step in stored else Contraction
                spec = kind(inputs[0].term, inputs[1].term, step.output, dtype, self.precision)
                operands = [value.array for value in inputs]
                if self.epilogue and is_last:
                    spec, operands = self.epilogue.added_to(spec), [*operands, *self.epilogue.operands()]
                result = bind(einsum_p, operands, spec, self.options, placed, self.weak_type)
            values.append(Labelled(result, step.output))
        if hots and not self.algebra.reduction.compares:
            return stepper.hide_padded_results(values[-1], selectors.values(), present).array
        return values[-1].array
