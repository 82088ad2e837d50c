"""The rule for a product with a dense array that is mostly zeros: a one-hot, or a constant."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._api.einsum.by_axes import pair_equation
from jaxops._api.einsum.call import call
from jaxops._api.operands.one_hot import one_hot
from jaxops._api.operands.sparse import coo
from jaxops._compat.versions import bind_equation
from jaxops._core.arrays import with_weak_type
from jaxops._core.options import active_options, current_options
from jaxops._ops.unless_finite import unless_finite
from jaxops._rewrite.graph import Node, Value
from jaxops._rewrite.rewrites import Read, Rewrite, Situation

# A matmul does about so many multiplications in the time that a kernel takes for one entry's.
SPARSEST = {"cpu": 32}
SPARSEST_ELSEWHERE = 512
SAMPLED = 4096  # elements, which tell most dense constants at a glance


class Sparse(NamedTuple):
    """From `source`, `operand` makes what einsum takes, and `dense` the array that the program had."""

    name: str
    source: Value
    nodes: list[Node]
    operand: Callable[[Any], Any]
    dense: Callable[[Any], Any]


def _counts(value: Value, classes: int) -> bool:
    """Whether it is 0, 1, 2 and so on along its last axis, with no other axis longer than 1."""
    iota = value.behind("broadcast_in_dim")
    is_row = all(x.size == classes and x.shape[-1:] == (classes,) for x in (value, iota))
    node = iota.node if iota.maker == "iota" else None
    return is_row and node is not None and node.params["dimension"] == len(iota.shape) - 1


def _as_one_hot(value: Value, sparsest: int) -> Sparse | None:
    """Integers that are compared with a count along the last axis."""
    node, classes = value.behind("convert_element_type").node, value.shape[-1] if value.shape else 0
    if not (value.node and node and node.name == "eq" and node.is_ordinary and classes >= sparsest):
        return None
    ids, counts = node.inputs[:: -1 if _counts(node.inputs[0], classes) else 1]
    is_column = ids.shape == (*value.shape[:-1], 1) and ids.dtype.name in ("int32", "int64")
    if not (is_column and _counts(counts, classes)):
        return None
    return Sparse(
        "one-hot",
        ids,
        [value.node, node],
        lambda ids: one_hot(ids[..., 0], classes),
        lambda ids: jax.nn.one_hot(ids[..., 0], classes, dtype=value.dtype),
    )


def _as_coo(value: Value, sparsest: int) -> Sparse | None:
    if not (value.is_concrete and value.shape):
        return None
    array = np.asarray(value.constant)
    if (
        4 * np.count_nonzero(array.flat[:SAMPLED]) > SAMPLED
        or not 0 < sparsest * np.count_nonzero(array) <= array.size
    ):
        return None
    places = np.nonzero(array)
    return Sparse(
        "constant that is mostly zeros",
        value,
        [],
        lambda _: coo(array[places], places, array.shape, indices_are_sorted=True),
        lambda constant: constant,
    )


def with_sparse_operand(node: Node, situation: Situation) -> Rewrite | None:
    sparsest = 2 if situation.takes_all else SPARSEST.get(situation.target.platform, SPARSEST_ELSEWHERE)
    if len({value.dtype for value in (*node.inputs, node.result)}) > 1:
        return None
    for side, value in enumerate(node.inputs):
        if sparse := _as_one_hot(value, sparsest) or _as_coo(value, sparsest):
            emit = functools.partial(_emit, node, side, sparse)
            return Rewrite(
                f"a product with a {sparse.name}",
                [node, *sparse.nodes],
                [node.inputs[1 - side], sparse.source],
                emit,
            )
    return None


def _emit(node: Node, side: int, sparse: Sparse, read: Read) -> jax.Array:
    """A dense 0 times an infinity or a NaN is NaN, so such data take the product as it was written."""
    (summed, batch), options = node.params["dimension_numbers"], current_options()
    equation = pair_equation("accelerate", [len(x.shape) for x in node.inputs], summed, batch)

    def in_order(first: Any, second: Any) -> list[Any]:
        return [first, second][:: -1 if side else 1]

    def densely(other: jax.Array, source: jax.Array) -> jax.Array:
        return with_weak_type(bind_equation(node.equation, in_order(sparse.dense(source), other))[0], False)

    def sparsely(other: jax.Array, source: jax.Array) -> jax.Array:
        operands, precision = in_order(sparse.operand(source), other), node.params["precision"]
        with active_options(options):  # a transposition calls this later
            return with_weak_type(call(equation, operands, precision or lax.Precision.DEFAULT, None), False)

    return unless_finite(sparsely, densely, jnp.asarray(read(node.inputs[1 - side])), read(sparse.source))
