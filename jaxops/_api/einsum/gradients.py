"""A fused step's cotangents are equations of their own, and are planned like any other."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._api.einsum.contract import Contractor
from jaxops._api.einsum.costs import price
from jaxops._api.einsum.loops import Hot
from jaxops._api.einsum.sparse_step import Selector
from jaxops._core.arrays import Labelled, accumulator_dtype
from jaxops._core.options import Options
from jaxops._core.sharding import mesh_of
from jaxops._ops.sparse import primitive
from jaxops._ops.sparse.spec import Sparse

# One step keeps no intermediate and compiles once, so several must promise this share of its time or less.
WORTHWHILE = 0.5


def _planned(spec: Sparse, operands: Sequence[Any], options: Options) -> jax.Array | None:
    sizes, (factors, indices, orders) = spec.sizes(operands), spec.unpack(operands)
    is_fixed = all(isinstance(size, int) and size for size in sizes.values())
    is_local = mesh_of(map(jax.typeof, operands)).empty
    is_plain = all(x.order in (None, x.term) and x.sorted_along in (None, x.term) for x in spec.indices)
    if not (options.replans and is_fixed and is_local and is_plain and indices):
        return None
    if not all(jnp.issubdtype(x.dtype, jnp.inexact) for x in (*factors, spec)):
        return None
    hots = [
        Hot(x.term, x.label, x.classes, x.sorted_along is not None and x.order is None, x.order is not None)
        for x in spec.indices
    ]
    values = [*map(Labelled, factors, spec.factors), *map(Selector, hots, indices, orders)]
    working = jnp.result_type(*(accumulator_dtype(x.dtype) for x in (*factors, spec)))
    contractor = Contractor(spec.output, working, working, spec.precision, options)
    plan, form, complaint = contractor.plan(values, sizes, "auto")
    if complaint or plan.time + form.time > WORTHWHILE * price(spec.factors, hots, spec.output, sizes).time:
        return None
    return contractor.run(plan, form.finished(), sizes)


primitive.define_transpose(_planned)
