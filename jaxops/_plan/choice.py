"""Choose the plan of a contraction, among its equal forms and their paths."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.arrays import Labelled
from jaxops._core.sharding import is_sharded, mesh_of
from jaxops._core.tuned_plans import chosen_plan
from jaxops._ir.cells import cell_of
from jaxops._ir.labels import Label, Term, distinct, show_equation, volume
from jaxops._ir.nest import Nest
from jaxops._ir.types import accumulator_dtype
from jaxops._plan.algebra import PLAIN, Algebra
from jaxops._plan.applied import Applied
from jaxops._plan.batches import Batches
from jaxops._plan.indexed_steps import arrays_of, hots_of
from jaxops._plan.joins import needs_join
from jaxops._plan.limits import DEFAULT_BYTES, Limit, Plan, best_plan
from jaxops._plan.loops import Network
from jaxops._plan.rewrites import Rewrite, rewrites, unchanged
from jaxops._plan.search import SPLIT, promising_paths
from jaxops._plan.steps import Step, known_sizes

MOST_DENSE_TERMS = 256  # of a cell, beyond which matmuls are quicker
TRIED = 4  # plans, by the tuner
MOST_DOUBT = 4  # how many times dearer than the best a plan may seem, and still be tried


class Offer(NamedTuple):
    plan: Plan
    form: Rewrite

    @property
    def time(self) -> float:
        return self.plan.time + self.form.time


@dataclasses.dataclass(frozen=True)
class Planner:
    output: Term
    sizes: dict[Label, Any]
    algebra: Algebra
    batches: Batches
    is_interpreted: bool = False  # no plan is then worth timing

    @property
    def _sizes(self) -> dict[Label, Any]:
        return self.sizes | self.batches.sizes

    def _as_mapped(self, values: Sequence[Any]) -> Network:
        """With the labels of the batches."""
        batches = list(map(self.batches.of_value, values))
        hots = {
            at: hot._replace(entries=(*batches[at], *hot.entries), known=None) if batches[at] else hot
            for at, hot in hots_of(values).items()
        }
        terms = [(*batch, *x.term) for batch, x in zip(batches, values)]
        return Network(terms, hots, distinct(*batches, self.output), known_sizes(self._sizes))

    def default_limit(self, values: Sequence[Any], itemsize: int, optimize: Hashable) -> Limit:
        """It is of the whole array where that is sharded, and so grows with the devices."""
        arrays, is_dense = [array for array, _ in arrays_of(values)], not hots_of(values)
        devices = mesh_of(map(jax.typeof, arrays)).size
        # On an automatic mesh, a slice might cut across shards that the types do not show.
        if is_dense and (optimize != "auto" or not 2 < len(values) <= SPLIT or devices > 1):
            return Limit(math.inf, itemsize)
        # Sums are wider than 16-bit operands.
        held = [
            x.size * volume(self.batches.of_array(x), self._sizes) * accumulator_dtype(x.dtype).itemsize
            for x in arrays
        ]
        held.append(volume(self._as_mapped(values).output, self._sizes) * itemsize)
        least = DEFAULT_BYTES * (devices if is_sharded(arrays) else 1)
        return Limit(
            max([least, *(x for x in held if isinstance(x, int))]), itemsize, is_binding=not is_dense
        )

    def _offer(self, form: Rewrite, optimize: Hashable, limit: Limit) -> Offer:
        functions = [at for at, value in enumerate(form.values) if isinstance(value, Applied)]
        return Offer(best_plan(self._as_mapped(form.values), optimize, limit, self.algebra, functions), form)

    def _runners_up(self, forms: Sequence[Rewrite], limit: Limit) -> Iterator[Offer]:
        for form in forms:
            paths = promising_paths(self._as_mapped(form.values), limit.elements)
            yield from (self._offer(form, tuple(path), limit) for path in paths[:TRIED])

    def _tuned(self, best: Offer, forms: Sequence[Rewrite], limit: Limit) -> Offer:
        @functools.cache
        def offers() -> dict[str, Offer]:
            found = {str(best.plan): best}
            for offer in sorted(self._runners_up(forms, limit), key=lambda offer: offer.time):
                if len(found) < TRIED and offer.plan.fits(limit) and offer.time <= MOST_DOUBT * best.time:
                    found.setdefault(str(offer.plan), offer)
            return found

        def question() -> tuple[str, Any]:
            terms, hots, output, _ = self._as_mapped(forms[0].values)
            sizes = ", ".join(f"{x}={self._sizes[x]}" for x in distinct(*terms))
            dtypes = [array.dtype.name for array, _ in arrays_of(forms[0].values)]
            bodies = [x.body for x in forms[0].values if isinstance(x, Applied)]
            details = (tuple(hots.items()), tuple(dtypes), tuple(bodies), self.algebra, limit.nbytes)
            return f"{show_equation(terms, output)} with {sizes}", details

        name = chosen_plan(question, lambda: list(offers()))
        return offers()[name] if name else best

    def _in_cells(self, form: Rewrite) -> list[Offer]:
        """A dense equation as one step, if it is a long batch of tiny ones, as for 3 x 3 matrices."""
        terms, hots, output, sizes = self._as_mapped(form.values)
        is_real = (
            isinstance(x, Labelled) and jnp.issubdtype(x.array.dtype, jnp.floating) for x in form.values
        )
        if self.algebra != PLAIN or len(terms) < 3 or not all(is_real):
            return []
        step = Step(tuple(range(len(terms))), output)
        cell = cell_of(Nest.sum_of_products(terms, (), output, np.dtype("float32")), sizes)
        is_small = cell and volume(cell.inner, sizes) <= MOST_DENSE_TERMS
        return [Offer(Plan(terms, hots, sizes, [step]), form)] if is_small else []

    def best(self, values: list[Any], optimize: Hashable, limit: Limit) -> Offer:
        """One that does not fit is returned only if none does."""
        # A path counts the operands as they were given.
        is_fixed = isinstance(optimize, tuple) or not self.algebra.splits
        forms = [unchanged(values)] if is_fixed else rewrites(values, self.output, self.sizes)
        offers = [self._offer(form, optimize, limit) for form in forms]
        if not is_fixed and needs_join(
            [*hots_of(values).values()], self.sizes
        ):  # a long search may miss this
            offers.append(self._offer(forms[0], (tuple(range(len(values))),), limit))
        offers += self._in_cells(forms[0]) if optimize == "auto" else []
        if len(offers) > 1:
            offers.sort(key=lambda offer: (not offer.plan.fits(limit), offer.time))
        is_open = not is_fixed and 2 < len(values) <= SPLIT and (optimize == "auto" or bool(hots_of(values)))
        return self._tuned(offers[0], forms, limit) if is_open and not self.is_interpreted else offers[0]

    def for_one_member(self, plan: Plan) -> Plan:
        """As it is carried out under vmap."""
        steps = [
            Step(x.inputs, tuple(y for y in x.output if y not in self.batches.sizes)) for x in plan.steps
        ]
        return dataclasses.replace(plan, steps=steps)
