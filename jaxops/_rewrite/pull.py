"""Follow one element of an array back through the equations that make it, by a rule for each primitive."""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxops._ir.labels import Label, volume
from jaxops._rewrite.elementwise import on_scalars
from jaxops._rewrite.expressions import Apply, Border, Expression, Leaf, Lookup
from jaxops._rewrite.graph import Node, Value
from jaxops._rewrite.positions import Digits, Domain, Position, Range, Subscript, labels_of
from jaxops._rewrite.survey import EXPANSION, VIEWS, Survey, is_matmul, is_short_sum

# These bound the work for each einsum, so that a program takes time in proportion to its length.
MOST_STEPS, MOST_DEPTH, MOST_LEAVES = 400, 80, 32


class Context(NamedTuple):
    """What the readers of an element allow of it."""

    is_factor: bool = False  # it only multiplies the rest of a term that is summed, so it may be a sum itself
    in_matmul: bool = False  # it must be a stored element, a gathered one or a product of those
    depth: int = 0

    @property
    def inside_function(self) -> "Context":
        return self._replace(is_factor=False)


class Puller:
    """`stored` holds values that the program computes in any case. It may take in so many `dense_dots`."""

    def __init__(
        self,
        survey: Survey,
        stored: Collection[Value],
        choices: Mapping[Label, Digits | Range],
        dense_dots: int,
    ) -> None:
        self.survey, self.stored, self.domain, self.dense_dots = survey, stored, Domain(choices), dense_dots
        self.lookups: dict[Any, Lookup] = {}
        self.nodes: dict[Node, None] = {}  # those that it has gone through, in order
        self._known: dict[Any, Expression] = {}
        self._leaves: dict[Any, Leaf] = {}

    @property
    def dots(self) -> list[Node]:
        return [node for node in self.nodes if node.name == "dot_general"]

    def leaf(self, value: Value, index: Subscript, border: Border | None = None) -> Leaf:
        return self._leaves.setdefault((value, index, repr(border)), Leaf(value, index, border))

    def lookup(
        self, indices: Value, index: Sequence[Position], rows: int, width: int, label: Label = ""
    ) -> Position:
        """The position that an array of indices gives. Their last axis, of size 1, is not in `index`."""
        leaf = self.leaf(indices, (*index, Position()))
        lookup = Lookup(leaf, label or f"row{len(self.lookups)}", rows, width)
        label = self.lookups.setdefault((leaf, rows, width, label), lookup).label
        self.domain.sizes[label] = rows + 2 * width
        return Position(0, ((label, 1),))

    def _uses(self, index: Subscript) -> float:
        """The terms that each element serves."""
        given = {lookup.label for lookup in self.lookups.values()}
        loops = volume((label for label in self.domain.sizes if label not in given), self.domain.sizes)
        return loops / volume(labels_of(index), self.domain.sizes)

    def _takes_dot(self, node: Node, value: Value, context: Context) -> bool:
        if not context.is_factor or any(x.dtype != value.dtype for x in node.inputs) or value in self.stored:
            return False
        if any(dot.params["precision"] != node.params["precision"] for dot in self.dots):
            return False
        return node in self.nodes or self.survey.is_lazy(value) or len(self.dots) < self.dense_dots

    def _goes_through(self, node: Node, value: Value, index: Subscript, context: Context) -> bool:
        is_lazy = self.survey.is_lazy(value)
        if node.name in ("broadcast_in_dim", "squeeze"):
            return True
        if node.name in VIEWS:
            hides_work = value.behind("reshape").maker in ("transpose", "dot_general")
            return is_lazy or (hides_work and bool(self.dense_dots))
        if node.name == "dot_general":
            return self._takes_dot(node, value, context)
        if not is_lazy:
            return False
        uses = self._uses(index)
        if node.name == "gather":
            is_narrow = value.size < EXPANSION * node.inputs[1].size
            return context.in_matmul or not (is_narrow and uses >= EXPANSION)
        is_read = value in self.stored or uses >= EXPANSION or self.survey.is_better_read(value, uses)
        return value.size == 1 or not (is_read or context.in_matmul)

    def pull(self, value: Value, index: Subscript, context: Context) -> Expression:
        index = tuple(position if size > 1 else Position() for position, size in zip(index, value.shape))
        if value.is_concrete and not value.shape and not context.is_factor:
            return Apply(lambda: value.scalar, ())
        context = context._replace(
            is_factor=context.is_factor and len(value.users) == 1, depth=context.depth + 1
        )
        if (key := (value, index, context[:2])) not in self._known:
            node = value.node
            is_affordable = len(self._known) < MOST_STEPS and len(self._leaves) < MOST_LEAVES
            found = None
            if node and node.is_ordinary and is_affordable and context.depth < MOST_DEPTH:
                found = (
                    self.through(value, index, context)
                    if self._goes_through(node, value, index, context)
                    else None
                )
            self._known[key] = found or self.leaf(value, index)
        return self._known[key]

    def through(self, value: Value, index: Subscript, context: Context) -> Expression | None:
        """The element, in terms of the operands of the equation that makes it."""
        node = value.node
        assert node is not None
        self.nodes[node] = None
        return RULES.get(node.name, _elementwise)(self, node, node.outputs.index(value), index, context)


def _broadcast(puller: Puller, node: Node, _: int, index: Subscript, context: Context) -> Expression:
    own = tuple(index[axis] for axis in node.params["broadcast_dimensions"])
    return puller.pull(node.inputs[0], own, context)


def _reshape(puller: Puller, node: Node, _: int, index: Subscript, context: Context) -> Expression | None:
    if node.name == "reshape" and node.params["dimensions"] is not None:
        return None
    own = puller.domain.reshaped(index, node.result.shape, node.inputs[0].shape)
    return None if own is None else puller.pull(node.inputs[0], own, context)


def _transpose(puller: Puller, node: Node, _: int, index: Subscript, context: Context) -> Expression:
    own = dict(zip(node.params["permutation"], index))
    return puller.pull(node.inputs[0], tuple(own[axis] for axis in sorted(own)), context)


def _slice(puller: Puller, node: Node, _: int, index: Subscript, context: Context) -> Expression:
    steps = zip(index, node.params["start_indices"], node.params["strides"] or itertools.repeat(1))
    own = tuple(position.times(int(step)).plus(Position(int(start))) for position, start, step in steps)
    return puller.pull(node.inputs[0], own, context)


def _split(puller: Puller, node: Node, part: int, index: Subscript, context: Context) -> Expression:
    axis, own = node.params["axis"], list(index)
    if node.name == "unstack":
        own.insert(axis, Position(part))
    else:
        own[axis] = own[axis].plus(Position(int(sum(node.params["sizes"][:part]))))
    return puller.pull(node.inputs[0], tuple(own), context.inside_function)


def _concatenate(puller: Puller, node: Node, _: int, index: Subscript, context: Context) -> Expression | None:
    stacks = node.name == "stack"
    axis = node.params["axis" if stacks else "dimension"]
    if not (
        found := puller.domain.within(index[axis], [1 if stacks else x.shape[axis] for x in node.inputs])
    ):
        return None
    own = (*index[:axis], *[found[1]] * (not stacks), *index[axis + 1 :])
    return puller.pull(node.inputs[found[0]], own, context)


def _gather(puller: Puller, node: Node, _: int, index: Subscript, context: Context) -> Expression:
    (table, indices), numbers = node.inputs, node.params["dimension_numbers"]
    entry = [position for axis, position in enumerate(index) if axis not in numbers.offset_dims]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    window = (axis for axis in range(len(table.shape)) if axis not in dropped)
    own = dict(zip(window, (index[axis] for axis in numbers.offset_dims)))
    own |= dict(
        zip(numbers.operand_batching_dims, (entry[axis] for axis in numbers.start_indices_batching_dims))
    )
    border = Border(axis := numbers.start_index_map[0], node.params["mode"], node.params["fill_value"])
    own[axis] = puller.lookup(indices, entry, table.shape[axis], border.width)
    return puller.leaf(table, tuple(own.get(axis, Position()) for axis in range(len(table.shape))), border)


def _short_sum(puller: Puller, node: Node, _: int, index: Subscript, context: Context) -> Expression:
    assert is_short_sum(node)
    (operand,), axes, terms = node.inputs, node.params["axes"], []
    for counts in itertools.product(*(range(operand.shape[axis]) for axis in axes)):
        fixed, rest = dict(zip(axes, map(Position, counts))), iter(index)
        own = tuple(fixed[axis] if axis in fixed else next(rest) for axis in range(len(operand.shape)))
        terms.append(puller.pull(operand, own, context.inside_function))
    return Apply(lambda *terms: functools.reduce(lax.add, terms), terms)


def _dot(puller: Puller, node: Node, _: int, index: Subscript, context: Context) -> Expression:
    (summed, batch), number = node.params["dimension_numbers"], puller.survey.numbers[node]
    loops = [
        puller.domain.loop(f"sum{number}.{at}", node.inputs[0].shape[x]) for at, x in enumerate(summed[0])
    ]
    free, factors = iter(index[len(batch[0]) :]), []
    is_mixed = any(operand.dtype != node.result.dtype for operand in node.inputs)
    inner = Context(
        not is_mixed,
        context.in_matmul or is_matmul(node) or is_mixed or bool(puller.dense_dots > 1),
        context.depth,
    )
    for operand, own_summed, own_batch in zip(node.inputs, summed, batch):
        own = dict(zip(own_batch, index)) | dict(zip(own_summed, loops))
        whole = tuple(own[axis] if axis in own else next(free) for axis in range(len(operand.shape)))
        factors.append(puller.pull(operand, whole, inner))
    return Apply(jnp.multiply, factors, is_product=True)


def _elementwise(puller: Puller, node: Node, _: int, index: Subscript, context: Context) -> Expression | None:
    if not puller.survey.is_elementwise(node):
        return None
    is_product = node.name == "mul" and context.is_factor
    inner = context if is_product else context.inside_function
    return Apply(on_scalars(node), [puller.pull(x, index, inner) for x in node.inputs], is_product)


RULES: dict[str, Callable[[Puller, Node, int, Subscript, Context], Expression | None]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "split": _split,
    "unstack": _split,
    "concatenate": _concatenate,
    "stack": _concatenate,
    "gather": _gather,
    "reduce_sum": _short_sum,
    "dot_general": _dot,
}
