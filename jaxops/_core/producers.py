"""Where operands come from. XLA could compute some on the fly that a kernel needs written to memory first.

Lowering sees an operand's producer in StableHLO, and `explain` sees it in a jaxpr. Both read one table.
"""

from collections.abc import Sequence
from typing import Any

from jax.interpreters.mlir import ir

# Their results are in memory in any case, as are a function's arguments.
STORING = {
    "dot_general": "stablehlo.dot_general",
    "conv_general_dilated": "stablehlo.convolution",
    "optimization_barrier": "stablehlo.optimization_barrier",
    "sort": "stablehlo.sort",
    "while": "stablehlo.while",
    "scan": "stablehlo.while",
    "cond": "stablehlo.case",
}
VIEWS = {"reshape": "stablehlo.reshape", "squeeze": "stablehlo.reshape"}
OWN_STORING = ("jaxops_einsum", "jaxops_scatter", "jaxops_sparse_einsum")


def _own_results(module_context: Any) -> set[Any]:
    return module_context.cached_primitive_lowerings.setdefault(__name__, set())


def note_results(module_context: Any, primitive: str, results: Sequence[Any]) -> None:
    """In StableHLO nothing else tells that a value came from a jaxops primitive."""
    if primitive in OWN_STORING:
        _own_results(module_context).update(results)


def computed_values(module_context: Any, operands: Sequence[Any]) -> frozenset[int]:
    """The positions of the computed ones among StableHLO values."""

    def is_computed(value: Any) -> bool:
        is_argument = not hasattr(value.owner, "operands")
        if is_argument or value in _own_results(module_context):
            return False
        name = value.owner.operation.name
        if name in VIEWS.values():
            return is_computed(value.owner.operands[0])
        return name not in (*STORING.values(), "stablehlo.constant")

    return frozenset(at for at, value in enumerate(operands) if is_computed(value))


def computed_variables(producers: dict[int, Any], operands: Sequence[Any]) -> frozenset[int]:
    """The same among a jaxpr's variables. `producers` holds equations by the `id` of each result."""

    def is_computed(variable: Any) -> bool:
        if (equation := producers.get(id(variable))) is None:
            return False
        name = equation.primitive.name
        return is_computed(equation.invars[0]) if name in VIEWS else name not in (*STORING, *OWN_STORING)

    return frozenset(at for at, variable in enumerate(operands) if is_computed(variable))


def read_only_values(operands: Sequence[Any]) -> frozenset[int]:
    """The positions of the program's own arguments that are not donated. XLA copies one to update it."""

    def is_read_only(value: Any) -> bool:
        if hasattr(value.owner, "operands") or (function := value.owner.owner).operation.name != "func.func":
            return False
        attributes = function.attributes
        if attributes["sym_name"].value != "main":
            return False
        own = attributes["arg_attrs"][ir.BlockArgument(value).arg_number] if "arg_attrs" in attributes else ()
        return "tf.aliasing_output" not in own and "jax.buffer_donor" not in own

    return frozenset(at for at, value in enumerate(operands) if is_read_only(value))


def _made_by(name: str, value: Any) -> Any:
    owner = value.owner
    return owner if hasattr(owner, "operands") and owner.operation.name == f"stablehlo.{name}" else None


def _uniform_integer(value: Any) -> int | None:
    if spread := _made_by("broadcast_in_dim", value):
        return _uniform_integer(spread.operands[0])
    numbers = (constant := _made_by("constant", value)) and constant.attributes["value"]
    is_uniform = isinstance(numbers, ir.DenseIntElementsAttr) and numbers.is_splat
    return numbers.get_splat_value().value if is_uniform else None


def before_wrapping(value: Any) -> tuple[Any, int]:
    """x and n, for a StableHLO value that is `where(x < 0, x + n, x)`. Any other is itself and 0."""
    if select := _made_by("select", value):
        condition, wrapped, raw = select.operands
        compare, add = _made_by("compare", condition), _made_by("add", wrapped)
        if compare and add and compare.operands[0] == add.operands[0] == raw:
            is_negative = "LT" in str(compare.attributes["comparison_direction"])
            size = _uniform_integer(add.operands[1]) or 0
            if is_negative and _uniform_integer(compare.operands[1]) == 0 and size > 0:
                return raw, size
    return value, 0
