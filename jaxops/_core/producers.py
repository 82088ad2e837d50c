"""Which operands XLA could compute on the fly, where a kernel would need them written to memory first.

Lowering sees an operand's producer in StableHLO, and `explain` sees it in a jaxpr. Both read one table.
"""

from collections.abc import Sequence
from typing import Any

# Their results are in memory in any case, as are a function's arguments.
_STORING = {
    "dot_general": "stablehlo.dot_general",
    "conv_general_dilated": "stablehlo.convolution",
    "optimization_barrier": "stablehlo.optimization_barrier",
    "sort": "stablehlo.sort",
    "while": "stablehlo.while",
    "scan": "stablehlo.while",
    "cond": "stablehlo.case",
}
_VIEWS = {"reshape": "stablehlo.reshape", "squeeze": "stablehlo.reshape"}
_OWN_STORING = ("jaxops_einsum", "jaxops_scatter", "jaxops_sparse_einsum")


def _own_results(module_context: Any) -> set[Any]:
    return module_context.cached_primitive_lowerings.setdefault(__name__, set())


def note_results(module_context: Any, primitive: str, results: Sequence[Any]) -> None:
    """In StableHLO nothing else tells that a value came from a jaxops primitive."""
    if primitive in _OWN_STORING:
        _own_results(module_context).update(results)


def computed_values(module_context: Any, operands: Sequence[Any]) -> frozenset[int]:
    """The positions of the computed ones among StableHLO values."""

    def is_computed(value: Any) -> bool:
        is_argument = not hasattr(value.owner, "operands")
        if is_argument or value in _own_results(module_context):
            return False
        name = value.owner.operation.name
        if name in _VIEWS.values():
            return is_computed(value.owner.operands[0])
        return name not in (*_STORING.values(), "stablehlo.constant")

    return frozenset(at for at, value in enumerate(operands) if is_computed(value))


def computed_variables(producers: dict[int, Any], operands: Sequence[Any]) -> frozenset[int]:
    """The same among a jaxpr's variables. `producers` holds equations by the `id` of each result."""

    def is_computed(variable: Any) -> bool:
        if (equation := producers.get(id(variable))) is None:
            return False
        name = equation.primitive.name
        return is_computed(equation.invars[0]) if name in _VIEWS else name not in (*_STORING, *_OWN_STORING)

    return frozenset(at for at, variable in enumerate(operands) if is_computed(variable))
