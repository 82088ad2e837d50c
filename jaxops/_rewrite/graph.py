"""A jaxpr as a graph in which each value knows what makes it and what reads it. Calls of `jit` are opened."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import Recompute

Policy = Callable[..., Any] | None  # that of the checkpoint around a program
_TRIVIAL = ("broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "copy")


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    node: "Node | None" = None
    constant: Any = None  # a literal, or what the function closes over
    users: "list[Node | None]" = dataclasses.field(default_factory=list)  # None stands for the caller

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def maker(self) -> str:
        return self.node.name if self.node else ""

    @property
    def is_concrete(self) -> bool:
        is_here = not isinstance(self.constant, jax.core.Tracer)
        return self.constant is not None and is_here and getattr(self.constant, "is_fully_addressable", True)

    @property
    def scalar(self) -> np.ndarray:
        """For one that `is_concrete`."""
        return np.asarray(self.constant, self.dtype)

    def behind(self, *names: str) -> "Value":
        """What it is made from, through any chain of these primitives."""
        value = self
        while value.node and value.maker in names:
            value = value.node.inputs[0]
        return value

    def is_filled_with(self, number: Any) -> bool:
        source = self.behind(*_TRIVIAL)
        return source.is_concrete and source.size == 1 and bool(np.all(source.scalar == number))


@dataclasses.dataclass(eq=False)
class Node:
    equation: Any
    inputs: Sequence[Value]
    outputs: Sequence[Value] = ()
    callers: tuple[Any, ...] = ()  # the equations of the calls that were opened, outermost first
    is_saved: bool = False  # by a checkpoint's policy

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def result(self) -> Value:
        return self.outputs[0]

    @functools.cached_property
    def is_ordinary(self) -> bool:
        """Whether it has no effect, and takes and gives whole arrays of numbers, of fixed sizes over 0."""
        is_free = not (self.equation.effects or self.is_saved)
        return is_free and all(_is_ordinary(x.aval) for x in (*self.inputs, *self.outputs))


def _is_ordinary(aval: Any) -> bool:
    return (
        isinstance(aval, jax.core.ShapedArray)
        and all(isinstance(size, int) and size for size in aval.shape)
        and (jnp.issubdtype(aval.dtype, jnp.number) or aval.dtype == jnp.bool_)
        and jax.dtypes.canonicalize_dtype(aval.dtype) == aval.dtype  # a function may turn x64 on inside
        and not any(aval.sharding.spec.partitions)
        and not (aval.sharding.spec.unreduced or aval.sharding.spec.reduced)
    )


class Graph(NamedTuple):
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]


def _is_mere_call(equation: Any) -> bool:
    """Whether it is a `jit` that asks nothing of the compiler."""
    if equation.primitive.name != "jit":
        return False
    params = equation.params
    wishes = (
        *params["in_shardings"],
        *params["out_shardings"],
        *params["in_layouts"],
        *params["out_layouts"],
    )
    is_free = not any(isinstance(x, jax.sharding.Sharding) or hasattr(x, "major_to_minor") for x in wishes)
    return is_free and not params["compiler_options_kvs"]


def _repeat_key(equation: Any, inputs: Sequence[Value]) -> Hashable | None:
    """JAX wraps an index anew for each use. Equal integer work is shared, so that equal indices show."""
    if equation.effects or equation.primitive.name not in ("lt", "add", "select_n", "slice", *_TRIVIAL):
        return None
    if equation.outvars[0].aval.dtype not in (jnp.bool_, jnp.int32, jnp.int64):
        return None
    named = ((x.dtype, x.scalar.tobytes()) if x.is_concrete and not x.shape else x for x in inputs)
    return equation.primitive, *named, *sorted(equation.params.items()), equation.outvars[0].aval


def _is_saved(equation: Any, policy: Policy) -> bool:
    if policy is None or equation.primitive.name != "dot_general":
        return False
    verdict = policy(equation.primitive, *(x.aval for x in equation.invars), **equation.params)
    return bool(verdict) and verdict is not Recompute


def graph_of(closed: Any, policy: Policy = None, opens_all: bool = True) -> Graph:
    """What no result and no effect needs is left out."""
    nodes: list[Node] = []
    repeats: dict[Hashable, Node] = {}

    def read(closed: Any, inputs: Sequence[Value], callers: tuple[Any, ...]) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = {
            var: Value(var.aval, constant=x) for var, x in zip(jaxpr.constvars, getattr(closed, "consts", ()))
        }
        known.update(zip(jaxpr.invars, inputs))

        def value_of(atom: Any) -> Value:
            return Value(atom.aval, constant=atom.val) if hasattr(atom, "val") else known[atom]

        for equation in jaxpr.eqns:
            operands = list(map(value_of, equation.invars))
            # A function that is one `jit` stays one, so that an eager call of it is still compiled whole.
            if _is_mere_call(equation) and (callers or len(jaxpr.eqns) > 1 or opens_all):
                results = read(equation.params["jaxpr"], operands, (*callers, equation))
                known.update(zip(equation.outvars, results))
                continue
            if (key := _repeat_key(equation, operands)) is None or key not in repeats:
                nodes.append(node := Node(equation, operands, (), callers, _is_saved(equation, policy)))
                node.outputs, repeats[key] = [Value(var.aval, node) for var in equation.outvars], node
            known.update(zip(equation.outvars, repeats[key].outputs))
        return list(map(value_of, jaxpr.outvars))

    inputs = [Value(var.aval) for var in getattr(closed, "jaxpr", closed).invars]
    outputs, live = read(closed, inputs, ()), []
    for value in outputs:
        value.users.append(None)
    for node in reversed(nodes):
        if node.equation.effects or any(value.users for value in node.outputs):
            live.append(node)
            for value in node.inputs:
                value.users.append(node)
    return Graph(inputs, live[::-1], outputs)
