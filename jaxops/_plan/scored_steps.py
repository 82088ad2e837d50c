"""Take the steps that are no sums of products: those with a function, or with max, min or logsumexp."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._core.arrays import Labelled, align, cast
from jaxops._core.sharding import in_agreement
from jaxops._ir.labels import Term, fresh_label
from jaxops._ir.nest import Nest
from jaxops._ir.reductions import ADD, EXP
from jaxops._ir.types import arithmetic_dtype
from jaxops._ops.index.exponentials import as_reference
from jaxops._ops.scores import exponentials, score
from jaxops._plan.algebra import Algebra
from jaxops._plan.applied import Applied, joined
from jaxops._plan.indexed_steps import Selector, Stepper, arrays_of
from jaxops._plan.loops import Hot


@dataclasses.dataclass(frozen=True)
class ScoredStepper:
    stepper: Stepper
    algebra: Algebra

    def contract(self, values: Sequence[Any], output: Term, dtype: np.dtype, placed: Any = None) -> jax.Array:
        """In `dtype`, which holds every factor: a gradient must find the unrounded result among the terms."""
        (combine, reduction), bind = self.algebra, functools.partial(self.stepper.bind, placed=placed)
        dense = [value for value in values if not isinstance(value, Selector)]
        indices, index_arrays = self.stepper.indices([x for x in values if isinstance(x, Selector)])
        is_smooth, extreme = jnp.issubdtype(dtype, jnp.inexact), reduction.leader or reduction

        def converted(value: Any) -> Any:
            is_read = isinstance(value, Applied) or (
                is_smooth and jnp.issubdtype(value.array.dtype, jnp.inexact)
            )
            return value if is_read else Labelled(cast(value.array, dtype), value.term)

        factors = arrays_of(dense := list(map(converted, dense)))
        terms, arrays = tuple(x.term for x in factors), [x.array for x in factors]
        wide = arithmetic_dtype(
            dtype, *(x.body.dtype if isinstance(x, Applied) else x.array.dtype for x in dense)
        )
        has_function = any(isinstance(value, Applied) for value in dense)
        scores = joined(dense, combine, wide) if has_function else score(combine, extreme, len(terms), wide)
        spec = Nest(terms, indices, output, dtype, scores, extreme, self.stepper.precision)
        if reduction is not EXP:
            return bind(spec, [*arrays, *index_arrays])
        highest = bind(spec, [*lax.stop_gradient(arrays), *index_arrays])
        weights = dataclasses.replace(
            spec, factors=(*terms, output), body=exponentials(scores, len(terms)), reduction=ADD
        )
        return EXP.finish(highest, bind(weights, [*arrays, as_reference(highest), *index_arrays]))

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
