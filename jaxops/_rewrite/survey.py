"""Which values are worth computing again inside an einsum, rather than being stored and read."""

import math
from typing import NamedTuple

from jaxops._rewrite.elementwise import is_elementwise
from jaxops._rewrite.graph import Graph, Node, Value

# A sum over so few terms is written out inside the function.
SHORT = 4
# An array is worth making on the fly if it is this many times larger than all that it is made from.
EXPANSION = 8
# With every extent this long, a product belongs to a matmul, which reads stored operands.
MATMUL_EXTENT = 8

VIEWS = (
    "broadcast_in_dim",
    "squeeze",
    "reshape",
    "transpose",
    "slice",
    "split",
    "unstack",
    "concatenate",
    "stack",
)
SINKS = ("scatter-add", "scatter-max", "scatter-min", "reduce_sum", "reduce_max", "reduce_min")


def extents(dot: Node) -> tuple[int, int, int]:
    """The rows, the depth and the columns of a `dot_general`."""
    (summed, _), (batch, _) = dot.params["dimension_numbers"]
    lhs, rhs = dot.inputs
    depth, shared = (math.prod(lhs.shape[axis] for axis in axes) for axes in (summed, batch))
    return lhs.size // depth // shared, depth, rhs.size // depth // shared


def is_matmul(node: Node) -> bool:
    if node.name != "dot_general" or not node.is_ordinary:
        return False
    rows, depth, columns = extents(node)
    # A gathered matrix for each row is a matmul too, once the rows are grouped.
    is_batched = node.result.size > rows * columns
    return depth >= MATMUL_EXTENT and (max if is_batched else min)(rows, columns) >= MATMUL_EXTENT


def is_short_sum(node: Node) -> bool:
    return node.name == "reduce_sum" and node.inputs[0].size <= SHORT * node.result.size


def gather_refusal(node: Node) -> str | None:
    """Why a gather cannot be part of an einsum."""
    numbers, (table, _) = node.params["dimension_numbers"], node.inputs
    if len(numbers.start_index_map) != 1 or node.params["slice_sizes"][numbers.start_index_map[0]] != 1:
        return "it has several indices, or takes windows that may overlap"
    if node.params["mode"].name not in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS"):
        return f"its mode is {node.params['mode'].name}"
    if 2 * node.result.size < 3 * table.size:
        return "its result is little larger than the array that it reads, or is smaller"
    return None


class Source(NamedTuple):
    """What a value would be made from, were it computed on the fly."""

    stored: int  # the elements of the largest array
    has_gather: bool = False


class Survey:
    def __init__(self, graph: Graph) -> None:
        self._sources: dict[Value, Source] = {}
        self._elementwise: set[Node] = set()
        for node in filter(lambda node: node.is_ordinary, graph.nodes):
            for value in node.outputs:
                if source := self._source(node, value):
                    self._sources[value] = source

    def _source(self, node: Node, result: Value) -> Source | None:
        if node.name == "gather":
            return None if gather_refusal(node) else Source(node.inputs[0].size, True)
        sources = [self._sources.get(value, Source(value.size)) for value in node.inputs]
        has_gather = any(
            x.has_gather and EXPANSION * y.size > result.size for x, y in zip(sources, node.inputs)
        )
        source = Source(max((x.stored for x in sources), default=0), has_gather)
        if node.name in VIEWS:
            return source
        is_fixed = all(not x.shape and (x.is_concrete or x in self._sources) for x in node.inputs)
        if is_fixed and result.size == 1 and is_elementwise(node):
            self._elementwise.add(node)
            return Source(0)
        if not (has_gather or result.size >= EXPANSION * source.stored):
            return None
        if node.name == "dot_general":
            return source if has_gather else None
        if is_elementwise(node):
            self._elementwise.add(node)
        return source if node in self._elementwise or is_short_sum(node) else None

    def is_elementwise(self, node: Node) -> bool:
        return node in self._elementwise

    def is_lazy(self, value: Value) -> bool:
        source = self._sources.get(value)
        return source is not None and (source.has_gather or value.size >= EXPANSION * source.stored)

    def is_read_whole(self, value: Value) -> bool:
        """Whether something that cannot make it on the fly reads it, so that it is stored in any case."""
        return any(
            user is None
            or is_matmul(user)
            or not (user in self._elementwise or user.name in (*VIEWS, *SINKS, "dot_general"))
            for user in value.users
        )
