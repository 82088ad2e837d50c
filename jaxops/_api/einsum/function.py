"""`combine=f`: trace the function, and put it in the place of the operands that it reads."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._api.einsum.parse import Equation
from jaxops._api.operands.operand import Operand, stored_values
from jaxops._core.arrays import Labelled, cast, with_weak_type
from jaxops._ir.body import Body
from jaxops._ir.reductions import Reduction
from jaxops._ops.tracing import Closure, NotScalar, closure_of
from jaxops._plan.applied import Applied, factored


def folding(combine: Reduction, equation: Equation) -> Callable[..., Any]:
    """A named `combine` as a function."""

    def fold(*scalars: Any) -> Any:
        if any(map(jnp.iscomplexobj, scalars)):
            raise TypeError(f"{equation}: complex numbers have no order, so they have no {combine}")
        dtype, is_weak = jax.dtypes.result_type(*scalars or [float], return_weak_type_flag=True)
        factors: list[Any] = [cast(x, dtype) for x in scalars] or [jnp.asarray(combine.identity(dtype))]
        return with_weak_type(functools.reduce(combine.joined, factors), is_weak and bool(scalars))

    return fold


def traced_combine(function: Callable[..., Any], operands: Sequence[Operand], equation: Equation) -> Closure:
    avals = list(map(jax.typeof, stored_values(operands)))
    try:
        return closure_of(function, avals)
    except NotScalar as fault:
        raise TypeError(
            f"{equation}: combine must be a function of scalars that returns one, but it {fault}. "
            "Give an array to einsum as an operand, with labels of its own"
        ) from None
    except TypeError as error:
        error.add_note(
            f"{equation}: combine gets {len(avals)} scalars, one for each operand that is not a one-hot."
        )
        raise


def with_function(values: Sequence[Any], body: Body, captured: Sequence[Any], splits: bool) -> list[Any]:
    """The values of an einsum whose term is `body`, of its dense values and then of some scalars."""
    dense = [value for value in values if isinstance(value, Labelled)]
    operands = [*dense, *(Labelled(scalar, ()) for scalar in captured)]
    factors = factored(body, operands) if splits else {0: Applied(tuple(operands), body)}
    hots = [value for value in values if not isinstance(value, Labelled)]
    return [*hots, *(factors[at] for at in sorted(factors))]
