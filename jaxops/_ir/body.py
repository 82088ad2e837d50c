"""The body of a nest: a scalar expression, as a tuple of operations in which each value is assigned once."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

OPERAND, CONSTANT, CAST = "operand", "constant", "convert_element_type"
# These have the value of their first argument, and matter only to derivatives.
MARKERS = ("stop_gradient", "jaxops_with_tangent_of")


class Op(NamedTuple):
    """One operation, named after JAX's primitive. Its arguments are the positions of earlier ones.

    `value` is an OPERAND's position among the nest's factors, or a CONSTANT as text, which keeps NaN and -0.
    An operand is converted to `dtype` as it is read.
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


def constant(number: Any, dtype: Any) -> Op:
    value = np.asarray(number).astype(dtype).item()
    return Op(CONSTANT, jnp.dtype(dtype).name, value=repr(value + 0 if isinstance(value, bool) else value))


@dataclasses.dataclass(frozen=True)
class Body:
    """The last operation gives the term."""

    ops: tuple[Op, ...]

    @classmethod
    def of(
        cls, ops: Sequence[Op], result: int = -1, change: Callable[[Op], Op | int] = lambda op: op
    ) -> "Body":
        """What `ops[result]` needs, each once and in a standard order, so that equal expressions are equal.

        `change` replaces each operation by another, or by the one at a position.
        """
        kept: dict[Op, int] = {}

        @functools.cache
        def visit(at: int) -> int:
            if isinstance(op := change(ops[at]), int):
                return visit(op)
            return kept.setdefault(op._replace(arguments=tuple(map(visit, op.arguments))), len(kept))

        visit(result % len(ops))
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

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(self.ops[-1].dtype)

    @functools.cached_property
    def operands(self) -> dict[int, np.dtype]:
        """The factors that it reads, and as what."""
        return {op.value: jnp.dtype(op.dtype) for op in self.ops if op.name == OPERAND}

    @functools.cached_property
    def plain(self) -> "Body":
        """Without the markers: what a backend evaluates."""
        return Body.of(self.ops, change=lambda op: op.arguments[0] if op.name in MARKERS else op)

    def part(self, at: int) -> "Body":
        return Body.of(self.ops, at)

    def multiplicands(self, at: int = -1) -> list[int]:
        """The positions of the operations, none of them a multiplication, whose product is the one `at`."""
        op = self.ops[at]
        return (
            [x for argument in op.arguments for x in self.multiplicands(argument)]
            if op.name == "mul"
            else [at]
        )

    def guarded(self) -> tuple[int, int] | None:
        """If this is `where(condition, value, 0)`, the positions of those two."""
        if (last := self.ops[-1]).name != "select_n":
            return None
        condition, otherwise, value = last.arguments
        return (condition, value) if self.ops[otherwise] == constant(0, last.dtype) else None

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
                text = factors[op.value] if op.name == OPERAND else op.value
            elif op.name in _INFIX:
                text = f"({f' {_INFIX[op.name]} '.join(parts)})"
            else:
                name = op.dtype if op.name == CAST else "where" if op.name == "select_n" else op.name
                text = f"{name}({', '.join([parts[0], *parts[:0:-1]] if name == 'where' else parts)})"
            if parts and sum(other.arguments.count(at) for other in ops) > 1:
                named.append(f"t{len(named)} = {text}")
                text = f"t{len(named) - 1}"
            texts.append(text)
        return "; ".join([*named, texts[-1][1:-1] if ops[-1].name in _INFIX else texts[-1]])


_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_INFIX |= {"gt": ">", "ge": ">=", "and": "&", "or": "|"}
