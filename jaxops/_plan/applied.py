"""A function inside einsum, as one value of a plan: no step takes some of its operands without the rest."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops._core.arrays import Labelled
from jaxops._ir.body import CAST, OPERAND, Body, Op, Ops
from jaxops._ir.labels import Term, distinct
from jaxops._ir.reductions import Reduction


class Applied(NamedTuple):
    """It stands for the array that holds the body of its parts, at every position of their labels."""

    parts: tuple[Labelled, ...]
    body: Body

    @property
    def term(self) -> Term:
        return distinct(*(part.term for part in self.parts))


def parts_of(value: Any) -> Sequence[Any]:
    return value.parts if isinstance(value, Applied) else [value]


def _is_copy(body: Body, at: int) -> bool:
    """Whether an operation is an operand, as it is or as a wider float."""
    op = body.ops[at]
    if op.name != CAST:
        return op.name == OPERAND
    source, dtype = body.ops[op.arguments[0]], jnp.dtype(op.dtype)
    return source.name == OPERAND and dtype.kind in "fc" and np.can_cast(jnp.dtype(source.dtype), dtype)


def factored(body: Body, operands: Sequence[Labelled]) -> dict[int, Labelled | Applied]:
    """Values whose product is the body, each by the position of its first operand.

    An operand that only multiplies the rest stands alone, so that a plan may take it earlier or later.
    """
    reads = [(at, list(body.part(at).operands)) for at in body.multiplicands()]
    uses = functools.reduce(operator.iadd, (positions for _, positions in reads), list[int]())
    is_smooth = jnp.issubdtype(body.dtype, jnp.inexact)  # an integer's product would wrap elsewhere
    alone = {at: x[0] for at, x in reads if is_smooth and _is_copy(body, at) and uses.count(x[0]) == 1}
    values: dict[int, Labelled | Applied] = {at: operands[at] for at in alone.values()}
    tied = [at for at in range(len(operands)) if at not in values]
    if not alone or (not tied and len(alone) < len(reads)):  # all that is left is a constant
        return {0: Applied(tuple(operands), body)}
    if tied:
        ops = Ops(body.ops)
        rest = [at for at, _ in reads if at not in alone] or ops.include(Body.product(0, body.dtype))
        whole = ops.finished(functools.reduce(functools.partial(ops.apply, "mul"), rest))
        values[tied[0]] = Applied(tuple(operands[at] for at in tied), whole.renumbered(tied.index))
    return values


def joined(values: Sequence[Labelled | Applied], combine: Reduction, dtype: np.dtype) -> Body:
    """Their product or their sum, in `dtype`. Its operands are the values' parts, in their order."""
    ops, count, factors = Ops(), 0, []
    for value in values:
        if isinstance(value, Applied):
            (at,) = ops.include(value.body.renumbered(functools.partial(operator.add, count)))
        else:
            at = ops.add(Op(OPERAND, dtype.name, value=count))
        factors.append(ops.cast(at, dtype.name))
        count += len(parts_of(value))
    return ops.finished(functools.reduce(functools.partial(ops.apply, combine.name), factors))
