"""The body of a nest: a scalar expression, as a tuple of operations in which each value is assigned once."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

OPERAND, CONSTANT, CAST = "operand", "constant", "convert_element_type"
# Only the last operation may be this. Its arguments are the body's several results.
STACK = "stack"
# Of a condition and a value: 0 where the condition fails, even beside a NaN. So are all its derivatives.
GUARD = "guard"
# These have the value of their first argument, and matter only to derivatives.
MARKERS = ("stop_gradient", "jaxops_with_tangent_of")
_FOLDED = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "eq": np.equal, "ne": np.not_equal}
_WIDENED = {"bfloat16": "float32", "float16": "float32"}


class Op(NamedTuple):
    """One operation, named after JAX's primitive. Its arguments are the positions of earlier ones.

    `value` is an OPERAND's position among the nest's factors, a CONSTANT as text, which keeps NaN and -0,
    or a `Call`. An operand is converted to `dtype` as it is read.
    """

    name: str
    dtype: str
    arguments: tuple[int, ...] = ()
    value: Any = None

    @property
    def number(self) -> Any:
        """That of a CONSTANT."""
        dtype = jnp.dtype(self.dtype)
        parse = complex if dtype.kind == "c" else float if jnp.issubdtype(dtype, jnp.floating) else int
        return dtype.type(parse(self.value))


@dataclasses.dataclass(frozen=True)
class Call:
    """One result of a JAX function of scalars: one with a derivative of its own, or that no table has."""

    key: Hashable = dataclasses.field(repr=False)  # equal for functions whose derivatives are equal too
    function: Callable[..., Sequence[Any]] = dataclasses.field(compare=False, repr=False)
    result: int = 0
    inner: "Body | None" = None  # the same value, of the arguments, in operations that the tables have


def constant(number: Any, dtype: Any) -> Op:
    value = np.asarray(number).astype(dtype).item()
    return Op(CONSTANT, jnp.dtype(dtype).name, value=repr(value + 0 if isinstance(value, bool) else value))


class Ops(list[Op]):
    """A body in the making. Each method gives the position of what it has added."""

    def add(self, op: Op) -> int:
        self.append(op)
        return len(self) - 1

    def apply(self, name: str, *arguments: int) -> int:
        """An operation that has the dtype of its last argument."""
        return self.add(Op(name, self[arguments[-1]].dtype, arguments))

    def add_simplified(self, op: Op) -> int:
        """As `add`, with constants folded. As in XLA, a constant divisor becomes a factor."""
        numbers = [self._number(at) for at in op.arguments]
        if op.name == "select_n" and numbers[0] is not None:
            return op.arguments[1 + int(numbers[0])]
        if op.name in _FOLDED and None not in numbers:
            with np.errstate(all="ignore"):
                return self.add(constant(_FOLDED[op.name](*numbers), op.dtype))
        if op.name not in ("mul", "div", "pow") or op.dtype not in ("float32", "float64"):
            return self.add(op)
        first, second = op.arguments
        if numbers[1] == 1 or (numbers[0] == 1 and op.name == "mul"):
            return first if numbers[1] == 1 else second
        if op.name == "div" and numbers[1] is not None and 2.0**-100 < abs(numbers[1]) < 2.0**100:
            return self.apply("mul", first, self.add(constant(1 / numbers[1], op.dtype)))
        return self.apply("mul", first, first) if (op.name, numbers[1]) == ("pow", 2) else self.add(op)

    def _number(self, at: int) -> Any:
        return self[at].number if self[at].name == CONSTANT else None

    def cast(self, at: int, dtype: str) -> int:
        return at if self[at].dtype == dtype else self.add(Op(CAST, dtype, (at,)))

    def include(self, body: "Body", operand: Callable[[Op], int] | None = None) -> list[int]:
        """The results of another body. `operand` gives the position of what each of its operands becomes."""
        moved: list[int] = []
        for op in body.ops:
            own = op._replace(arguments=tuple(moved[at] for at in op.arguments))
            moved.append(operand(op) if operand and op.name == OPERAND else self.add(own))
        return [moved[at] for at in body.results]

    def finished(self, *results: int) -> "Body":
        return Body.of(self, results[0] if len(results) == 1 else self.apply(STACK, *results))


@dataclasses.dataclass(frozen=True)
class Body:
    """The last operation gives the term."""

    ops: tuple[Op, ...]

    @classmethod
    def of(cls, ops: Sequence[Op], result: int = -1, change: Callable[[Op], Op] = lambda op: op) -> "Body":
        """What `ops[result]` needs, each once and in a standard order, so that equal formulas are equal."""
        kept: dict[Op, int] = {}
        moved: dict[int, int] = {}
        waiting = [result % len(ops)]
        while waiting:
            op = change(ops[waiting[-1]])
            if missing := [at for at in op.arguments if at not in moved]:
                waiting.append(missing[0])
            else:
                own = op._replace(arguments=tuple(moved[at] for at in op.arguments))
                moved[waiting.pop()] = kept.setdefault(own, len(kept))
        return cls(tuple(kept))

    @classmethod
    @functools.cache
    def product(cls, factors: int | tuple[int, ...], dtype: np.dtype) -> "Body":
        """Of so many factors, or of those at some positions, from left to right."""
        ops: list[Op] = []
        for position in range(factors) if isinstance(factors, int) else factors:
            ops.append(Op(OPERAND, dtype.name, value=position))
            ops += [Op("mul", dtype.name, (len(ops) - 2, len(ops) - 1))] * (len(ops) > 1)
        return cls(tuple(ops or [constant(1, dtype)]))

    @classmethod
    def stack(cls, bodies: "Sequence[Body]") -> "Body":
        """One that has the results of all, which have one dtype."""
        ops = Ops()
        return ops.finished(*(at for body in bodies for at in ops.include(body)))

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.ops)

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(self.ops[-1].dtype)

    @property
    def results(self) -> tuple[int, ...]:
        return self.ops[-1].arguments if self.ops[-1].name == STACK else (len(self.ops) - 1,)

    @functools.cached_property
    def operands(self) -> dict[int, np.dtype]:
        """The factors that it reads, and as what."""
        return {op.value: jnp.dtype(op.dtype) for op in self.ops if op.name == OPERAND}

    @functools.cached_property
    def plain(self) -> "Body":
        """What a backend evaluates: nothing that matters only to derivatives, and no 16-bit floats."""
        ops, moved = Ops(), list[int]()
        for op in self.ops:
            arguments, dtype = tuple(moved[at] for at in op.arguments), _WIDENED.get(op.dtype, op.dtype)
            if op.name in MARKERS:
                at = arguments[0]
            elif op.name == GUARD:
                at = ops.apply("select_n", arguments[0], ops.add(constant(0, dtype)), arguments[1])
            elif op.name == CAST:
                at = ops.cast(arguments[0], dtype)
                at = at if dtype == op.dtype else ops.apply(f"round_to_{op.dtype}", at)
            elif isinstance(op.value, Call) and op.value.inner:
                (at,) = ops.include(op.value.inner.plain, lambda x, given=arguments: given[x.value])  # type: ignore[misc]
            else:
                at = ops.add_simplified(Op(op.name, dtype, arguments, op.value))
            moved.append(at)
        return Body.of(ops, moved[-1])

    def part(self, at: int) -> "Body":
        return Body.of(self.ops, at)

    def cast(self, dtype: np.dtype) -> "Body":
        ops = Ops(self.ops)
        return ops.finished(*(ops.cast(at, dtype.name) for at in self.results))

    def multiplicands(self, at: int = -1) -> list[int]:
        """The positions of the operations whose product is the one `at`. A product used twice stays whole."""
        found, waiting = [], [at % len(self.ops)]
        while waiting:
            op = self.ops[at := waiting.pop()]
            if op.name == "mul" and self._uses[at] <= 1:
                waiting += reversed(op.arguments)
            else:
                found.append(at)
        return found

    @functools.cached_property
    def _uses(self) -> collections.Counter[int]:
        return collections.Counter(at for op in self.ops for at in op.arguments)

    @property
    def has_custom_vjp(self) -> bool:
        """Such a rule need not be linear in the cotangent, so it must get that of each term apart."""
        return any(op.name in ("custom_vjp_call", "custom_lin") for op in self.ops)

    def guarded(self) -> "tuple[Body, Body] | None":
        """If this is `value.where(condition)`, the condition and the value."""
        guards = [self.ops[at] for at in self.results]
        if any(op.name != GUARD or op.arguments[0] != guards[0].arguments[0] for op in guards):
            return None
        return self.part(guards[0].arguments[0]), Ops(self.ops).finished(*(op.arguments[1] for op in guards))

    def where(self, condition: "Body") -> "Body":
        """With a GUARD around each result."""
        ops = Ops()
        (holds,) = ops.include(condition)
        return ops.finished(*(ops.apply(GUARD, holds, at) for at in ops.include(self)))

    def renumbered(self, position: Callable[[int], int]) -> "Body":
        return Body.of(
            self.ops, change=lambda op: op._replace(value=position(op.value)) if op.name == OPERAND else op
        )

    def show(self, factors: Sequence[str]) -> str:
        """As a formula, in which a value that is used again gets a name."""
        ops, texts, named = self.plain.ops, list[str](), list[str]()
        for at, op in enumerate(ops):
            parts = [texts[argument] for argument in op.arguments]
            if op.name in (OPERAND, CONSTANT):
                text = factors[op.value] if op.name == OPERAND else str(op.number)
            elif op.name in _INFIX:
                text = f"({f' {_INFIX[op.name]} '.join(parts)})"
            else:
                name = op.dtype if op.name == CAST else "where" if op.name == "select_n" else op.name
                text = f"{name}({', '.join([parts[0], *parts[:0:-1]] if name == 'where' else parts)})"
            if parts and self.plain._uses[at] > 1:
                named.append(f"t{len(named)} = {text}")
                text = f"t{len(named) - 1}"
            texts.append(text)
        return "; ".join([*named, texts[-1][1:-1] if ops[-1].name in _INFIX else texts[-1]])


_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_INFIX |= {"gt": ">", "ge": ">=", "and": "&", "or": "|"}
