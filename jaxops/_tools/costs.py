"""What `explain` counts: the arithmetic and traffic of each step, and the memory that they hold at once."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jaxops._core.operation import Problem
from jaxops._core.primitive import OPERATIONS
from jaxops._ir.body import CONSTANT, OPERAND
from jaxops._ir.contraction import Contraction, Unary
from jaxops._ir.join import best_meeting, is_join
from jaxops._ir.labels import Label, distinct, volume
from jaxops._ir.nest import Nest, Old
from jaxops._ir.reductions import UPDATE

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2", "shard_map")


def _entries(nest: Nest, sizes: dict[Label, Any]) -> Any:
    """For a join, the tuples that would meet if the coordinates were uniform."""
    if is_join(nest.indices):
        return math.ceil(best_meeting(nest.indices, sizes).tuples[-1])
    return volume(nest.entries, sizes)


def flops(problem: Problem) -> Any:
    """Of the formula as it is written. An operation on a complex number or an integer counts as one."""
    spec, sizes = problem.spec, problem.sizes
    match spec:
        case Contraction():
            terms, results = volume(distinct(spec.lhs, spec.rhs), sizes), problem.result.size
            return terms * (1 + (terms != results)) + results * (spec.scaled + 2 * (spec.addend is not None))
        case Nest():
            operations = sum(op.name not in (OPERAND, CONSTANT) for op in spec.body.plain.ops)
            each = operations + (spec.reduces and spec.reduction is not UPDATE)
            return _entries(spec, sizes) * volume(spec.window, sizes) * each
        case Unary() if set(spec.term) != set(spec.output):
            return volume(distinct(spec.term), sizes)
    return 0


def _elements_read(spec: Any, position: int, sizes: dict[Label, Any]) -> Any:
    """At most, of an operand that indices address. None for any other."""
    is_factor = isinstance(spec, Nest) and not spec.old and position < len(spec.factors)
    return volume(spec.reach(spec.factors[position]), sizes) if is_factor else None


def moved_bytes(problem: Problem) -> Any:
    """The least traffic: the result once, and each element that can be read once."""
    total = problem.result.size * problem.result.dtype.itemsize
    for position, operand in enumerate(problem.operands):
        read = _elements_read(problem.spec, position, problem.sizes)
        is_partly_read = isinstance(read, int) and isinstance(operand.size, int) and read < operand.size
        if position or getattr(problem.spec, "old", None) is not Old.BLANK:
            total += (read if is_partly_read else operand.size) * operand.dtype.itemsize
    return total


def inner_jaxpr(equation: Any) -> Any:
    """The body of an equation that is a mere call, which XLA inlines, or None."""
    return next(bodies(equation)) if equation.primitive.name in _CALLS else None


def bodies(equation: Any) -> Iterator[Any]:
    """The jaxprs among its parameters. JAX's own function for this would load Pallas."""
    for value in equation.params.values():
        for each in value if isinstance(value, tuple) else [value]:
            if hasattr(each, "eqns"):
                yield getattr(each, "jaxpr", each)


@dataclasses.dataclass
class _Lifetime:
    aval: Any
    first: int
    last: int
    meets_a_step: bool = False

    @functools.cached_property
    def nbytes(self) -> Any:
        aval = self.aval
        shape = aval.sharding.shard_shape(aval.shape) if any(aval.sharding.spec.partitions) else aval.shape
        return math.prod(shape) * aval.dtype.itemsize


def peak_bytes(jaxpr: Any) -> int | None:
    """The most that the steps' results and computed operands hold at once, or None if shapes are symbolic.

    Each lives from the equation that makes it to the last that reads it, in the order of the program.
    """
    clock, lifetimes = itertools.count(), list[_Lifetime]()

    def read(known: dict[int, Any], variables: Sequence[Any], now: int) -> list[_Lifetime]:
        found = [lifetime for variable in variables if (lifetime := known.get(id(variable)))]
        for lifetime in found:
            lifetime.last = now
        return found

    def walk(jaxpr: Any, arguments: Sequence[_Lifetime | None] = ()) -> list[_Lifetime | None]:
        known = dict(zip(map(id, jaxpr.invars), arguments))
        for equation in jaxpr.eqns:
            if call := inner_jaxpr(equation):
                results = walk(call, [known.get(id(variable)) for variable in equation.invars])
                known.update(zip(map(id, equation.outvars), results))
                continue
            start = next(clock)
            for body in bodies(equation):
                walk(body)
            now = next(clock)
            made = [_Lifetime(variable.aval, start, now) for variable in equation.outvars]
            for lifetime in (*read(known, equation.invars, now), *made):
                lifetime.meets_a_step |= equation.primitive in OPERATIONS
            lifetimes.extend(made)
            known.update(zip(map(id, equation.outvars), made))
        read(known, jaxpr.outvars, next(clock))
        return [known.get(id(variable)) for variable in jaxpr.outvars]

    walk(jaxpr)
    held = [lifetime for lifetime in lifetimes if lifetime.meets_a_step]
    if not all(isinstance(lifetime.nbytes, int) for lifetime in held):
        return None
    changes = sorted(pair for x in held for pair in ((x.first, x.nbytes), (x.last + 1, -x.nbytes)))
    return max(itertools.accumulate(change for _, change in changes), default=0)
