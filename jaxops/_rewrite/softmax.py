"""The rule for a softmax over segments, whose maximum cancels and so needs no derivative."""

from typing import Any

import jax
from jax import lax

from jaxops._api.indices import narrowed
from jaxops._compat.versions import bind_equation
from jaxops._rewrite.graph import Node, Value
from jaxops._rewrite.rewrites import SIZEABLE, Read, Rewrite, Situation


@jax.custom_batching.custom_vmap
def _in_every_example(holds: jax.Array) -> jax.Array:
    """One answer for a whole batch, since a `cond` on one for each example would run both branches."""
    return holds


_in_every_example.def_vmap(lambda _, __, holds: (_in_every_example(holds.all()), False))


def _only_user(value: Value, name: str) -> Node | None:
    return user if len(value.users) == 1 and (user := value.users[0]) and user.name == name else None


def _undoes(gather: Node, scatter: Node) -> bool:
    """Whether a gather reads each update's place, given equal indices."""
    read, written = gather.params["dimension_numbers"], scatter.params["dimension_numbers"]
    is_alike = tuple(read) == tuple(written) and gather.result.shape == scatter.inputs[2].shape
    steps = [gather.params["slice_sizes"][axis] for axis in read.start_index_map]
    return is_alike and steps == [1] and gather.inputs[1].shape == scatter.inputs[1].shape


def _rest_of_softmax(shift: Node, highest: Node) -> list[Node]:
    """The nodes of exp(x - shift) / its sums, if nothing else reads any part of that."""
    if not (gap := _only_user(shift.result, "sub")) or gap.inputs[1] is not shift.result:
        return []
    if not (power := _only_user(gap.result, "exp")):
        return []
    users = {user.name: user for user in power.result.users if user}
    if len(power.result.users) != 2 or users.keys() != {"scatter-add", "div"}:
        return []
    total, share = users["scatter-add"], users["div"]
    spread = _only_user(total.result, "gather")
    if not (spread and _only_user(spread.result, "div") is share and share.inputs[0] is power.result):
        return []
    is_alike = total.inputs[1] is highest.inputs[1] and spread.inputs[1] is shift.inputs[1]
    is_alike = (
        is_alike
        and _undoes(shift, total)
        and _undoes(spread, total)
        and total.result.shape == highest.result.shape
    )
    return [gap, power, total, spread, share] if is_alike and total.inputs[0].is_filled_with(0) else []


def softmax_shift(node: Node, situation: Situation) -> Rewrite | None:
    """`node` is the gather that gives each entry the maximum of its segment."""
    highest = node.inputs[0].node
    if not (
        highest and highest.name == "scatter-max" and highest.is_ordinary and len(highest.result.users) == 1
    ):
        return None
    # An einsum that reads the maximum itself takes its derivative, which the others' must cancel.
    if highest.result in situation.stored:
        return None
    is_worthwhile = situation.target.platform == "cpu" and node.result.size >= SIZEABLE
    if not ((is_worthwhile or situation.takes_all) and (rest := _rest_of_softmax(node, highest))):
        return None

    def emit(read: Read) -> jax.Array:
        (old, ids, scores), read_at = map(read, highest.inputs), read(node.inputs[1])

        def shift(old: Any, scores: Any) -> jax.Array:
            return bind_equation(
                node.equation, [*bind_equation(highest.equation, [old, ids, scores]), read_at]
            )[0]

        # An entry out of range is in no sum, so for it the maximum does not cancel.
        segments = highest.result.shape[node.params["dimension_numbers"].start_index_map[0]]
        written, gathered = (narrowed(x, segments, "accelerate") for x in (ids, read_at))
        cancels = _in_every_example(((written == gathered) & (written >= 0) & (written < segments)).all())
        return lax.cond(cancels, lambda *x: shift(*lax.stop_gradient(x)), jax.checkpoint(shift), old, scores)

    summary = "a softmax over segments, with no derivative of its maximum"
    return Rewrite(summary, [highest, node, *rest], [*highest.inputs, node.inputs[1]], emit)
