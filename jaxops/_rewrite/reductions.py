"""The rules for scatters and reductions, each of which takes in the work that makes its operand."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.arrays import cast
from jaxops._ir.labels import distinct, volume
from jaxops._ops.tangents import with_tangent_of
from jaxops._plan.algebra import REDUCTIONS
from jaxops._rewrite.emit import Emitter, border_indices
from jaxops._rewrite.expressions import Border, Expression
from jaxops._rewrite.graph import Node, Value
from jaxops._rewrite.positions import labels_of
from jaxops._rewrite.pull import Context, Puller
from jaxops._rewrite.regions import NotRewritten, Parts, Piece, Region, inputs_of, pieces_of, region_of
from jaxops._rewrite.rewrites import SIZEABLE, Read, Rewrite, Situation
from jaxops._rewrite.survey import EXPANSION, MODES, Survey

# XLA's scatter is as quick as a kernel on narrower rows that are stored already.
NARROWEST_ALONE = 16
TARGET = "target"
_FLOATS = ("bfloat16", "float16", "float32", "float64")


def _check(node: Node, terms: Value, situation: Situation) -> None:
    if node.result.dtype.name not in _FLOATS:
        raise NotRewritten(f"it works on {node.result.dtype}, and only real floats are rewritten")
    if terms.size < SIZEABLE and not situation.takes_all:
        raise NotRewritten("it is too small to repay a kernel")


def _gathers_again(piece: Piece, survey: Survey) -> bool:
    """Whether it gathers narrow rows, and also reads an array that XLA has to make from gathered ones."""
    entries = volume(distinct(*(labels_of(x.indices.index) for x in piece.lookups)), piece.sizes)
    reads_gathered = any(not x.border and survey.has_gather(x.value) for x in piece.leaves)
    return reads_gathered and piece.gathers and piece.terms < NARROWEST_ALONE * entries


def _check_gain(pieces: Sequence[Piece], situation: Situation) -> None:
    moves_a_matmul = any(piece.dots and piece.gathers for piece in pieces)
    if situation.target.platform != "cpu" and not moves_a_matmul:
        raise NotRewritten("on this device XLA already fuses it with the work that makes its operand")
    tables = (leaf.value.size for piece in pieces for leaf in piece.leaves if leaf.border)
    if sum(piece.terms for piece in pieces) < max(tables, default=0):
        raise NotRewritten("it reads only a part of a table, all of which would be copied")
    if all(_gathers_again(piece, situation.survey) for piece in pieces):
        raise NotRewritten("its rows are narrow, and XLA gathers them in any case")


def _cuts_a_reduction(region: Region) -> bool:
    return isinstance(region, Parts) and (
        (len(region.parts) > 1 and region.label not in region.output)
        or any(_cuts_a_reduction(part) for _, part in region.parts)
    )


def _region(node: Node, term_of: Any, output: Any, situation: Situation) -> Region:
    region = region_of(term_of, output, situation.survey, situation.stored)
    if node.name[-3:] in ("max", "min") and _cuts_a_reduction(region):
        raise NotRewritten("its terms are concatenated, and parts taken apart would share ties unevenly")
    if not situation.takes_all:
        _check_gain(list(pieces_of(region)), situation)
    return region


def nodes_of(region: Region, root: Node) -> list[Node]:
    return list(dict.fromkeys([root, *(node for piece in pieces_of(region) for node in piece.nodes)]))


def described(region: Region, end: str) -> str:
    pieces = list(pieces_of(region))
    work = {
        "gathers": any(piece.gathers for piece in pieces),
        "elementwise work": any(node.name in ("mul", "add", "sub") for x in pieces for node in x.nodes),
        "a contraction": end != "a contraction" and any(piece.dots for piece in pieces),
    }
    parts = ", ".join(name for name, is_there in work.items() if is_there)
    einsums = "one einsum" if len(pieces) == 1 else f"{len(pieces)} einsums, one for each concatenated part"
    return f"{parts} and {end}, as {einsums}" if parts else f"{end}, as {einsums}"


def _scatter_labels(node: Node) -> list[str]:
    """For each axis of the result. Those of the updates are named by their numbers."""
    (old, _, updates), numbers = node.inputs, node.params["dimension_numbers"]
    entry = [axis for axis in range(len(updates.shape)) if axis not in numbers.update_window_dims]
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    own = dict(
        zip((axis for axis in range(len(old.shape)) if axis not in dropped), numbers.update_window_dims)
    )
    own |= dict(zip(numbers.operand_batching_dims, (entry[x] for x in numbers.scatter_indices_batching_dims)))
    chosen, *more = numbers.scatter_dims_to_operand_dims or [None]
    lengths = [updates.shape[own[axis]] if axis in own else 1 for axis in range(len(old.shape))]
    if chosen is None or more or lengths != [1 if x == chosen else size for x, size in enumerate(old.shape)]:
        raise NotRewritten("it has several indices, or does not write whole rows")
    return [TARGET if axis == chosen else str(own.get(axis, f"unit{axis}")) for axis in range(len(old.shape))]


def _update_counts(node: Node, indices: Any) -> jax.Array:
    """For each place of a scatter, with axes of size 1 along its rows."""
    (old, _, updates), numbers = node.inputs, node.params["dimension_numbers"]
    chosen = (*numbers.scatter_dims_to_operand_dims, *numbers.operand_batching_dims)
    zeros = jnp.zeros([size if axis in chosen else 1 for axis, size in enumerate(old.shape)], jnp.float32)
    shape = [1 if axis in numbers.update_window_dims else size for axis, size in enumerate(updates.shape)]
    return lax.scatter_add(zeros, indices, jnp.ones(shape, jnp.float32), numbers, mode=node.params["mode"])


def scatter(node: Node, situation: Situation) -> Rewrite:
    (old, indices, updates), numbers = node.inputs, node.params["dimension_numbers"]
    _check(node, updates, situation)
    output, reduction, mode = _scatter_labels(node), node.name[-3:], node.params["mode"]
    border = Border(axis := output.index(TARGET), mode)
    rows, is_sum = old.shape[axis], reduction == "add"
    if mode.name not in MODES:
        raise NotRewritten(f"its mode is {mode.name}")
    if updates.size < old.size and not situation.takes_all:
        raise NotRewritten("it has fewer updates than its result has places")
    identity = REDUCTIONS[reduction].identity(old.dtype)
    if not (is_sum or old.is_filled_with(identity)):
        raise NotRewritten("its old values could tie with the updates")

    def term_of(puller: Puller) -> Expression:
        index = tuple(puller.domain.loop(str(axis), size) for axis, size in enumerate(updates.shape))
        puller.domain.sizes |= {label: 1 for label in output if label.startswith("unit")}
        entry = [position for axis, position in enumerate(index) if axis not in numbers.update_window_dims]
        puller.lookup(indices, entry, rows, border.width, TARGET)
        return puller.pull(updates, index, Context(is_factor=is_sum))

    region = _region(node, term_of, tuple(output), situation)
    is_wide = updates.size >= NARROWEST_ALONE * indices.size
    if not (is_wide or any(piece.gathers for piece in pieces_of(region)) or situation.takes_all):
        raise NotRewritten("its rows are narrow and stored already, which XLA scatters as quickly")

    def emit(read: Read) -> jax.Array:
        total = Emitter(region, read, old.dtype, reduction).result(None if is_sum else "mul")
        low, total, high = lax.split(total, (border.width, rows, border.width), axis)
        if not is_sum:  # in JAX no update ties with a NaN, and the old value ties with infinite ones
            counts = _update_counts(node, read(indices))
            shares = jnp.where(total == identity, cast(counts / (counts + 1), old.dtype), 1)
            return with_tangent_of(total, total * jnp.where(jnp.isnan(total), 0, shares))
        total = total if old.is_filled_with(0) else lax.add(read(old), total)
        if mode.name != "PROMISE_IN_BOUNDS":
            return total
        # It drops these two rows, but gives them the cotangents that JAX gives to updates out of range.
        ends = lax.ScatterDimensionNumbers(tuple(x for x in range(total.ndim) if x != axis), (axis,), (axis,))
        return lax.scatter_add(
            total, border_indices(rows), lax.concatenate([low, high], axis), ends, mode=mode
        )

    inputs = [*inputs_of(region), *[old] * (is_sum and not old.is_filled_with(0))]
    return Rewrite(described(region, "a scatter"), nodes_of(region, node), inputs, emit)


def is_expansion(region: Region) -> bool:
    """Whether its terms far outnumber the elements that they are made from."""
    return all(
        sum(leaf.value.size > 1 for leaf in piece.leaves) > 1
        and piece.terms >= EXPANSION * max(leaf.value.size for leaf in piece.leaves)
        for piece in pieces_of(region)
    )


def reduce(node: Node, situation: Situation) -> Rewrite | None:
    (operand,), reduction = node.inputs, {"sum": "add"}.get(node.name[-3:], node.name[-3:])
    if not situation.survey.is_lazy(operand):
        return None
    _check(node, operand, situation)

    def term_of(puller: Puller) -> Expression:
        index = tuple(puller.domain.loop(str(axis), size) for axis, size in enumerate(operand.shape))
        return puller.pull(operand, index, Context(is_factor=reduction == "add"))

    output = tuple(str(axis) for axis in range(len(operand.shape)) if axis not in node.params["axes"])
    region = _region(node, term_of, output, situation)
    if not (any(piece.gathers for piece in pieces_of(region)) or is_expansion(region)):
        return None

    def emit(read: Read) -> jax.Array:
        if reduction == "add":
            return Emitter(region, read, operand.dtype).result()
        total = Emitter(region, read, operand.dtype, reduction).result("select_n")
        # In JAX no term ties with a NaN, and the sum of those that tie is divided by their number.
        is_number = ~jnp.isnan(total)
        return with_tangent_of(total, jnp.where(is_number, total, 0) / cast(is_number, total.dtype))

    return Rewrite(described(region, "a reduction"), nodes_of(region, node), inputs_of(region), emit)
