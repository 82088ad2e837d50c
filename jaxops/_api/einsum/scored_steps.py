"""Take the steps of an einsum whose reduction is max, min or logsumexp."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._api.einsum.algebra import Algebra
from jaxops._api.einsum.loops import Hot
from jaxops._api.einsum.sparse_step import Selector, Stepper
from jaxops._core.arrays import Labelled, cast
from jaxops._core.labels import Term, distinct, fresh_label
from jaxops._core.primitive import bind
from jaxops._core.reductions import EXP
from jaxops._core.sharding import restricted_sharding
from jaxops._ops.index.exponentials import as_reference, logsumexp_of
from jaxops._ops.sparse.primitive import sparse_p
from jaxops._ops.sparse.scored import Extreme


@dataclasses.dataclass(frozen=True)
class ScoredStepper:
    stepper: Stepper
    algebra: Algebra

    def contract(
        self, values: Sequence[Labelled | Selector], output: Term, dtype: np.dtype, placed: Any = None
    ) -> jax.Array:
        """In `dtype`, which holds every factor: a gradient must find the unrounded result among the terms."""
        (combine, reduction), options = self.algebra, self.stepper.options
        factors = [value for value in values if isinstance(value, Labelled)]
        indices, index_arrays = self.stepper.indices([x for x in values if isinstance(x, Selector)])
        is_smooth = jnp.issubdtype(dtype, jnp.inexact)
        arrays = [
            x if is_smooth and jnp.issubdtype(x.dtype, jnp.inexact) else cast(x, dtype) for x, _ in factors
        ]
        terms, judge = tuple(factor.term for factor in factors), reduction.leader or reduction
        spec = Extreme(terms, indices, output, dtype, self.stepper.precision, combine, judge, len(terms))
        if reduction is not EXP:
            return bind(sparse_p, [*arrays, *index_arrays], spec, options, placed)
        # The result does not depend on the shift, so that has no derivative.
        highest = bind(sparse_p, [*lax.stop_gradient(arrays), *index_arrays], spec, options, placed)
        operands = [*arrays, as_reference(highest), *index_arrays]
        return logsumexp_of(highest, bind(sparse_p, operands, spec.weighted(EXP), options, placed))

    def presence(self, selectors: Sequence[Selector], result: Labelled) -> Selector:
        """A one-hot of a single class, which is padding where a step's result had no term.

        The result is the reduction's identity there, and a later factor could turn that into a number.
        """
        labels = distinct(*(selector.term for selector in selectors))
        term, sharding = tuple(x for x in result.term if x in labels), jax.typeof(result.array).sharding
        placed = restricted_sharding(sharding, result.term, term) if sharding.mesh.explicit_axes else None
        has_term = self.stepper.contract(selectors, term, np.dtype("bool"), placed)
        self.stepper.sizes[label := fresh_label("present", self.stepper.sizes)] = 1
        return Selector(Hot(term, label, 1), cast(has_term, jnp.int32) - 1, None)
