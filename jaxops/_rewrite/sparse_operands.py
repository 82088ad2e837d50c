"""The rule for a product with a dense array that is mostly zeros: a one-hot, or a constant."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._api.einsum.api import einsum
from jaxops._api.operands.one_hot import one_hot
from jaxops._api.operands.sparse import coo
from jaxops._compat.versions import bind_equation
from jaxops._rewrite.graph import Node, Value
from jaxops._rewrite.rewrites import Read, Rewrite, Situation

# A matmul does about so many multiplications in the time that a kernel takes for one entry's.
SPARSEST = {"cpu": 32}
SPARSEST_ELSEWHERE = 512
SAMPLED = 4096  # elements, which tell most dense constants at a glance


class Sparse(NamedTuple):
    """`operand` gives what einsum takes, and `dense` the array that the program had."""

    name: str
    inputs: list[Value]
    nodes: list[Node]
    operand: Callable[[Read], Any]
    dense: Callable[[Read], Any]


def _as_one_hot(value: Value, sparsest: int) -> Sparse | None:
    """Integers that are compared with a count along the last axis."""
    mask = value.behind("convert_element_type")
    if (
        mask is value
        or not value.node
        or not (node := mask.node)
        or node.name != "eq"
        or not node.is_ordinary
    ):
        return None
    for ids, counts in (node.inputs, node.inputs[::-1]):
        source, classes = counts.behind("broadcast_in_dim"), value.shape[-1] if value.shape else 0
        is_count = source.maker == "iota" and source.size == classes and counts.shape[-1:] == (classes,)
        is_count = is_count and source.shape[-1] == classes and counts.size == classes
        if (
            is_count
            and ids.shape == (*value.shape[:-1], 1)
            and ids.dtype.name in ("int32", "int64")
            and classes >= sparsest
        ):
            return Sparse(
                "one-hot",
                [ids],
                [value.node, node],
                lambda read: one_hot(read(ids)[..., 0], classes),  # noqa: B023
                lambda read: jax.nn.one_hot(read(ids)[..., 0], classes, dtype=value.dtype),  # noqa: B023
            )
    return None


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
        [value],
        [],
        lambda read: coo(array[places], places, array.shape, indices_are_sorted=True),
        lambda read: read(value),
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
                [node.inputs[1 - side], *sparse.inputs],
                emit,
            )
    return None


def _labels(dot: Node) -> tuple[list[int], list[int], list[int]]:
    """Of both operands and of the result."""
    (summed, batch), (lhs, rhs) = dot.params["dimension_numbers"], dot.inputs
    shared = dict(zip((*summed[1], *batch[1]), (*summed[0], *batch[0])))
    left = list(range(len(lhs.shape)))
    right = [shared.get(axis, len(left) + axis) for axis in range(len(rhs.shape))]
    return left, right, [*batch[0], *(x for x in (*left, *right) if x not in shared.values())]


def _emit(node: Node, side: int, sparse: Sparse, read: Read) -> jax.Array:
    """A dense 0 times an infinity or a NaN is NaN, so such data take the product as it was written."""
    (summed, batch), own = node.params["dimension_numbers"], node.inputs[side].shape

    *terms, output = _labels(node)

    def in_order(first: Any, second: Any) -> list[Any]:
        return [first, second][:: -1 if side else 1]

    def sparsely(other: jax.Array) -> jax.Array:
        pairs = zip(in_order(sparse.operand(read), other), terms)
        product = einsum(*(x for pair in pairs for x in pair), output, precision=node.params["precision"])
        # This is 0, and in the gradient it spreads a cotangent's NaN as the dense zeros would.
        shape = [size if axis in batch[side] else 1 for axis, size in enumerate(own)]
        sums = jnp.sum(other, tuple(summed[1 - side]), keepdims=True) if other.ndim else other
        return product + lax.dot_general(*in_order(jnp.zeros(shape, other.dtype), sums), (summed, batch))

    @jax.checkpoint
    def densely(other: jax.Array) -> jax.Array:
        return bind_equation(node.equation, in_order(sparse.dense(read), other))[0]

    other = jnp.asarray(read(node.inputs[1 - side]))
    return lax.cond(jnp.isfinite(abs(other).sum()), sparsely, densely, other)
