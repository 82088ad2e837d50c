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
from jaxops._core.arrays import Labelled, align, cast
from jaxops._core.labels import Term, fresh_label
from jaxops._core.primitive import bind
from jaxops._core.reductions import EXP
from jaxops._core.sharding import in_agreement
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

    def selector_of(self, mask: Labelled) -> Selector:
        """A one-hot of a single class, which is padding where the mask is false."""
        self.stepper.sizes[label := fresh_label("present", self.stepper.sizes)] = 1
        return Selector(Hot(mask.term, label, 1), cast(mask.array, jnp.int32) - 1, None)

    def masked(
        self, values: Sequence[Any], filled: Sequence[Labelled], used: Sequence[Labelled]
    ) -> list[Any]:
        """A step's values, less the terms that are not `filled`, and with no NaN from those not `used`.

        An empty result is the reduction's identity, which a later factor could turn into a number. An unused
        result has no cotangent, but the derivative of an exponential would multiply that 0 by a NaN.
        """
        used, values = used if self.algebra.reduction is EXP else (), list(values)
        for mask in used:
            holders = [
                at for at, x in enumerate(values) if isinstance(x, Labelled) and set(mask.term) <= set(x.term)
            ]
            for at in holders:
                array, keeps = in_agreement([values[at], mask])
                values[at] = Labelled(
                    jnp.where(align(keeps, mask.term, values[at].term), array, 0), values[at].term
                )
            filled = [*filled, *[mask] * (not holders)]
        return [*values, *map(self.selector_of, filled)]
