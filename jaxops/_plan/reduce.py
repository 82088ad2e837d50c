"""Reduce an einsum's terms under any algebra, by the contractions that it comes down to."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.arrays import Labelled, align, cast
from jaxops._core.sharding import in_agreement, restricted_sharding
from jaxops._ir.labels import Label, Term, distinct, volume
from jaxops._ir.reductions import ADD, MEAN, MUL
from jaxops._plan.algebra import PLAIN, Algebra
from jaxops._plan.contract import Contractor
from jaxops._plan.indexed_steps import Selector
from jaxops._plan.steps import checked_path


@dataclasses.dataclass(frozen=True)
class Reducer:
    """Results are in the contractor's working dtype, along its output's distinct labels."""

    contractor: Contractor
    sizes: dict[Label, Any]
    nbytes: float | None
    error: Callable[[str], Exception]

    @property
    def output(self) -> Term:
        return distinct(self.contractor.output)

    def _contracted(self, values: list[Any], output: Term, optimize: Hashable, **changes: Any) -> Labelled:
        placed = restricted_sharding(self.contractor.out_sharding, self.contractor.output, output)
        contractor = dataclasses.replace(self.contractor, output=output, out_sharding=placed, **changes)
        plan, values = contractor.plan(values, self.sizes, optimize, self.nbytes, self.error)
        if plan.steps:
            return Labelled(contractor.run(plan, values, self.sizes), output)
        array, term = values[0]
        return Labelled(cast(align(array, term, output), contractor.dtype), output)

    def _sum(self, values: Sequence[Any], reduced: Sequence[Label], optimize: Hashable = "auto") -> Labelled:
        """That of the values' product over `reduced`, which may hold labels that they lack."""
        wide, labels = self.contractor.working, distinct(*(value.term for value in values))
        output = tuple(label for label in self.output if label in labels)
        total = (
            self._contracted(list(values), output, optimize, algebra=PLAIN).array
            if values
            else jnp.ones((), wide)
        )
        repeats = volume((label for label in reduced if label not in labels), self.sizes)
        if not isinstance(repeats, int):
            return Labelled(total * cast(jnp.asarray(repeats), wide), output)
        return Labelled(total if repeats == 1 else total * np.array(repeats).astype(wide), output)

    def _alike(self, *values: Labelled) -> list[jax.Array]:
        contractor = self.contractor
        arrays = in_agreement(values, contractor.out_sharding, contractor.output)
        return [align(array, value.term, self.output) for array, value in zip(arrays, values)]

    def _has_term(self, selectors: list[Selector]) -> Labelled:
        counter = dataclasses.replace(self.contractor, working=np.dtype("float32"), dtype=np.dtype("float32"))
        count = dataclasses.replace(self, contractor=counter)._sum(selectors, ())
        return Labelled(count.array > 0, count.term)

    def _linear(self, values: list[Any], reduced: Term, optimize: Hashable) -> jax.Array:
        (combine, reduction), wide = self.contractor.algebra, self.contractor.working
        selectors = [value for value in values if isinstance(value, Selector)]
        # A sum of sums takes each factor apart, once for every term that it is in.
        parts = (
            [self._sum(values, reduced, optimize)]
            if combine is MUL
            else [self._sum([x, *selectors], reduced) for x in values if isinstance(x, Labelled)]
        )
        counts = [self._sum(selectors, reduced)] if reduction is MEAN else []
        arrays = self._alike(*parts, *counts)
        total = functools.reduce(
            operator.add, arrays[: len(parts)] or [jnp.zeros((1,) * len(self.output), wide)]
        )
        if counts:
            total = MEAN.finish(total, arrays[-1])
        return jnp.broadcast_to(total, [self.sizes[label] for label in self.output])

    def _scored(self, values: list[Any], optimize: Hashable) -> jax.Array:
        algebra = self.contractor.algebra
        if sum(not isinstance(value, Selector) for value in values) == 1:  # there is nothing to combine
            algebra = Algebra(ADD, algebra.reduction)
        return self._contracted(values, self.output, optimize, algebra=algebra).array

    def reduced(self, values: list[Any], optimize: Hashable) -> tuple[jax.Array, Callable[[], Any]]:
        """The result, and a function that says which of its elements have a term."""
        if isinstance(optimize, tuple) and optimize:  # even where the algebra leaves no use for it
            checked_path(optimize, len(values))
        reduction, shape = self.contractor.algebra.reduction, [self.sizes[label] for label in self.output]
        reduced = tuple(x for x in distinct(*(value.term for value in values)) if x not in self.output)
        if any(isinstance(self.sizes[label], int) and not self.sizes[label] for label in reduced):
            return jnp.full(shape, reduction.identity(self.contractor.working)), lambda: False
        result = (
            self._scored(values, optimize) if reduction.compares else self._linear(values, reduced, optimize)
        )
        selectors = [value for value in values if isinstance(value, Selector)]

        def has_term() -> Any:
            return (
                self._alike(Labelled(result, self.output), self._has_term(selectors))[1]
                if selectors
                else True
            )

        return result, has_term
