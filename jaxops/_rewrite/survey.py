"""Which values are worth computing again inside an einsum, rather than being stored and read."""

import collections
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from jaxops._rewrite.elementwise import is_elementwise
from jaxops._rewrite.graph import Graph, Node, Value

# A sum over so few terms is written out inside the function.
SHORT = 4
# An array is worth making on the fly if it is this many times larger than all that it is made from.
EXPANSION = 8
# With every extent this long, a product belongs to a matmul, which reads stored operands.
MATMUL_EXTENT = 8
# Storing an element and reading it back take about as long as so many additions.
MOST_REPEATED = 24
# What a function takes, in additions.
_SLOW = "exp exp2 expm1 log log1p tanh logistic erf erfc sin cos tan pow atan2 cbrt"
_COSTS = dict.fromkeys(_SLOW.split(), 8)
_COSTS["custom_jvp_call"] = 4  # between a relu and a softplus

_CUTS = ("slice", "split", "unstack")
VIEWS = (*_CUTS, "broadcast_in_dim", "squeeze", "reshape", "transpose", "concatenate", "stack")
_LINEAR = (*VIEWS, "add", "add_any", "sub", "neg", "reduce_sum", "convert_element_type", "copy")
MODES = ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS")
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
    if node.params["mode"].name not in MODES:
        return f"its mode is {node.params['mode'].name}"
    if 2 * node.result.size < 3 * table.size:
        return "its result is little larger than the array that it reads, or is smaller"
    return None


def _is_all_read(value: Value) -> bool:
    """Whether its readers together take each of its elements."""
    slices = []
    for user in value.users:
        if user and user.name == "slice":
            starts, stops, steps = (user.params[x] for x in ("start_indices", "limit_indices", "strides"))
            slices.append(list(map(range, starts, stops, steps or [1] * len(starts))))
        elif not user or user.name not in _CUTS or all(part.users for part in user.outputs):
            return True
    cut = [axis for axis, size in enumerate(value.shape) if any(len(x[axis]) < size for x in slices)]
    is_read = np.zeros([value.shape[axis] for axis in cut], bool)
    for ranges in slices:
        is_read[tuple(slice(ranges[x].start, ranges[x].stop, ranges[x].step) for x in cut)] = True
    return bool(is_read.all())


class Source(NamedTuple):
    """What a value would be made from, were it computed on the fly."""

    stored: int  # the elements of the largest array
    has_gather: bool = False
    cost: int = 0  # of the longest chain of operations
    has_slopes: bool = False  # that depend on the data, and so may be infinite or NaN


class Survey:
    def __init__(self, graph: Graph) -> None:
        self._sources: dict[Value, Source] = {}
        self._elementwise: set[Node] = set()
        self._computed: collections.Counter[Node] = collections.Counter()
        self.numbers = {node: number for number, node in enumerate(graph.nodes)}
        for node in filter(lambda node: node.is_ordinary, graph.nodes):
            for value in node.outputs:
                if source := self._source(node, value):
                    self._sources[value] = source
        self._read_whole = {x for x in self._sources if not all(map(self._can_fuse, x.users))}

    def _source(self, node: Node, result: Value) -> Source | None:
        if node.name == "gather":
            return None if gather_refusal(node) else Source(node.inputs[0].size, True)
        sources = [self._sources.get(value, Source(value.size)) for value in node.inputs]
        has_gather = any(
            x.has_gather and EXPANSION * y.size > result.size for x, y in zip(sources, node.inputs)
        )
        cost = max((x.cost for x in sources), default=0) + _COSTS.get(node.name, node.name not in VIEWS)
        has_slopes = node.name not in _LINEAR or any(x.has_slopes for x in sources)
        source = Source(max((x.stored for x in sources), default=0), has_gather, cost, has_slopes)
        if node.name in VIEWS:
            # JAX multiplies the slopes of what is sliced away by 0, and a NaN among them stays one.
            return None if has_slopes and node.name in _CUTS and not _is_all_read(node.inputs[0]) else source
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

    def _can_fuse(self, user: Node | None) -> bool:
        if user is None or is_matmul(user):
            return False
        return user in self._elementwise or user.name in (*VIEWS, *SINKS, "dot_general")

    def note_computed(self, nodes: Iterable[Node]) -> None:
        """One more einsum does the work of these."""
        self._computed.update(nodes)

    def note_stored(self, stored: Collection[Value]) -> bool:
        """Whether an einsum was to compute one of these again, and so all should be chosen anew."""
        twice = {x for x in stored if x.node in self._computed and x.node in self._elementwise and x.size > 1}
        self._read_whole |= twice
        self._computed.clear()
        return bool(twice)

    def has_gather(self, value: Value) -> bool:
        return value in self._sources and self._sources[value].has_gather

    def is_better_read(self, value: Value, uses: float) -> bool:
        """Of a lazy value, each element of which one more einsum would compute `uses` times."""
        repeats = uses - 1 + (self._computed[value.node] if value.node else 0)
        return value in self._read_whole or repeats * self._sources[value].cost > MOST_REPEATED
