"""Which equations are elementwise, and each as a function of scalars, with any custom JVP that it has."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._compat.versions import Origin, bind_equation, rule_origin
from jaxops._core.arrays import cast
from jaxops._ops.tracing import DEEPEST_RULE, table_name
from jaxops._rewrite.graph import Graph, Node, Value, graph_of

_POWERS = ("integer_pow", "square", "one_minus_square")
_CASTS = ("convert_element_type", "copy")
_DTYPES = ("bool", "int32", "int64", "bfloat16", "float16", "float32", "float64")


def _smooth(node: Node) -> list[int]:
    return [at for at, value in enumerate(node.inputs) if jnp.issubdtype(value.dtype, jnp.floating)]


def _rule_graph(node: Node) -> Graph:
    """From the operands, and the tangents of those that are floats, to the result and its tangent."""
    count, smooth = len(node.inputs), _smooth(node)

    def pushed(*given: Any) -> Any:
        def call(*moving: Any) -> Any:
            operands = dict(enumerate(given[:count])) | dict(zip(smooth, moving))
            return bind_equation(node.equation, list(operands.values()))[0]

        return jax.jvp(call, [given[at] for at in smooth], list(given[count:]))

    return graph_of(jax.make_jaxpr(pushed)(*(node.inputs[at].aval for at in (*range(count), *smooth))))


def _only_spreads(node: Node) -> bool:
    if node.name != "broadcast_in_dim":
        return False
    keeps_axes = len(node.params["broadcast_dimensions"]) == len(node.result.shape)
    return keeps_axes or not node.inputs[0].behind("broadcast_in_dim").shape


def _is_of_scalars(graph: Graph, enclosing: tuple[Origin, ...]) -> bool:
    values = [*graph.outputs, *(value for node in graph.nodes for value in node.inputs)]
    return all(x.constant is None or (x.is_concrete and not x.shape) for x in values) and all(
        _only_spreads(node) or is_elementwise(node, enclosing) for node in graph.nodes
    )


def is_elementwise(node: Node, enclosing: tuple[Origin, ...] = ()) -> bool:
    """With all its derivatives, in operations that the kernels have. It lies in the `enclosing` rules."""
    if not node.is_ordinary or len(node.outputs) != 1:
        return False
    if any(value.dtype.name not in _DTYPES for value in (*node.inputs, node.result)):
        return False
    if node.name != "custom_jvp_call":
        return node.name in (*_POWERS, *_CASTS) or bool(node.inputs and table_name(node.equation))
    if node.params["num_consts"] or not jnp.issubdtype(node.result.dtype, jnp.floating):
        return False
    for shape in filter(None, (value.shape for value in node.inputs)):  # one that is not read may have any
        if len(shape) != len(node.result.shape) or any(
            x not in (1, y) for x, y in zip(shape, node.result.shape)
        ):
            return False
    if not _is_of_scalars(graph_of(node.params["call_jaxpr"]), enclosing):
        return False
    if (own := rule_origin(node.equation)) in enclosing:
        return True
    if len(enclosing) == DEEPEST_RULE:  # that of sinc never repeats, since it counts the order
        return any(own.functions == other.functions for other in enclosing)
    try:
        return _is_of_scalars(_rule_graph(node), (*enclosing, own))
    except Exception:  # a rule may raise anything, and this program may never use it
        return False


def _run(graph: Graph, *scalars: Any) -> list[Any]:
    known = dict(zip(graph.inputs, scalars))

    def read(values: Sequence[Value]) -> list[Any]:
        return [value.scalar if value.is_concrete else known[value] for value in values]

    for node in graph.nodes:
        operands = read(node.inputs)
        known[node.result] = operands[0] if _only_spreads(node) else on_scalars(node)(*operands)
    return list(map(jnp.asarray, read(graph.outputs)))


def on_scalars(node: Node) -> Callable[..., Any]:
    """For one that `is_elementwise`."""
    if node.name in _CASTS:
        return functools.partial(cast, dtype=node.result.dtype)
    if node.name != "custom_jvp_call":
        return lambda *scalars: bind_equation(node.equation, scalars)[0]
    function = jax.custom_jvp(lambda *scalars: _run(graph_of(node.params["call_jaxpr"]), *scalars)[0])

    def rule(scalars: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return tuple(_run(_rule_graph(node), *scalars, *(tangents[at] for at in _smooth(node))))

    vars(rule).update(jaxops_origin=rule_origin(node.equation))
    function.defjvp(rule)
    return function
