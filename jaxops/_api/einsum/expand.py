"""Replace an einsum's operands by the arrays and one-hots that they stand for."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax

from jaxops._api.einsum.parse import Equation, SizedEquation, apply_shapes
from jaxops._api.operands.one_hot import OneHot
from jaxops._api.operands.operand import Operand
from jaxops._compat.versions import producer_of
from jaxops._core.arrays import Labelled, drop_broadcast_axes
from jaxops._core.sharding import is_sharded
from jaxops._ir.labels import Label, Term, fresh_label
from jaxops._plan.indexed_steps import Selector
from jaxops._plan.loops import Hot
from jaxops._plan.steps import checked_path


class Expanded(NamedTuple):
    """`owners` holds, for each of the values, the position of the operand that it is a part of."""

    values: list[Labelled | Selector]
    owners: list[int]

    def each(self, by_operand: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(by_operand[owner] for owner in self.owners)

    def path(self, optimize: Hashable) -> Hashable:
        """A path counts the operands as they were given. A step that names one takes all of its parts."""
        widths = [len(list(parts)) for _, parts in itertools.groupby(self.owners)]
        if not (isinstance(optimize, tuple) and optimize) or max(widths) == 1:
            return optimize
        path = []
        for step in checked_path(optimize, len(widths)):
            starts = [0, *itertools.accumulate(widths)]
            path.append(tuple(part for at in step for part in range(starts[at], starts[at + 1])))
            widths = [*(width for at, width in enumerate(widths) if at not in step), 1]
        return tuple(path)


def sized(equation: Equation, operands: Sequence[Operand]) -> SizedEquation:
    bare = [at for at, operand in enumerate(operands) if isinstance(operand, OneHot)]
    return apply_shapes(equation, [operand.shape for operand in operands], bare)


def given_hots(operands: Sequence[Operand]) -> list[OneHot]:
    """Those that `jit` takes apart and rebuilds."""
    parts = jax.tree.leaves(operands, lambda part: isinstance(part, OneHot))
    return [part for part in parts if isinstance(part, OneHot)]


def known_indices(operands: Sequence[Operand]) -> tuple[tuple[int, ...] | None, ...]:
    """Each given one-hot's indices, if they are few and are constants of a program that is being traced."""
    is_traced = (hots := given_hots(operands)) and any(map(producer_of, jax.tree.leaves(operands)))
    return tuple(hot.constant() if is_traced else None for hot in hots)


def _selector(given: OneHot, term: Term, sizes: dict[Label, Any], is_trusted: bool, known: Any) -> Selector:
    """A single class that broadcasts gets a label of its own, which is added to `sizes`."""
    operand, label = given.checked(is_trusted), term[-1]
    if sizes[label] != operand.num_classes:
        sizes[label := fresh_label("class", sizes)] = 1
    indices, entries = drop_broadcast_axes(Labelled(operand.indices, term[:-1]), sizes)
    # The order of the whole says nothing of a shard.
    is_prepared = operand.is_prepared and not is_sharded([indices])
    order = operand.order.reshape(indices.shape) if is_prepared else None
    hot = Hot(entries, label, operand.num_classes, operand.is_sorted, is_prepared, known if entries else None)
    if is_trusted and given.pointers is not None and entries:
        sizes[along := fresh_label("pointer", sizes)] = given.pointers.shape[0]
        hot, order = hot._replace(pointers=(along,)), given.pointers
    return Selector(hot, indices, order)


def expand(
    operands: Sequence[Operand], equation: SizedEquation, trusts_order: Sequence[bool], known: Sequence[Any]
) -> Expanded:
    """`trusts_order` and `known` have an item for each given one-hot. New labels are added to the sizes."""
    sizes, expanded = equation.sizes, Expanded([], [])
    notes = dict(zip(map(id, given_hots(operands)), zip(trusts_order, known)))
    for position, (operand, term) in enumerate(zip(operands, equation.inputs)):
        entry = fresh_label("entry", sizes)
        arrays, hot_terms = operand.expand(term, entry)
        for array, labels in arrays:
            if entry in labels:
                sizes[entry] = array.shape[labels.index(entry)]
        parts: list[Labelled | Selector] = [
            *(drop_broadcast_axes(array, sizes) for array in arrays),
            *(
                _selector(hot, labels, sizes, *notes.get(id(hot), (True, None)))
                for hot, labels in zip(operand.one_hots, hot_terms)
            ),
        ]
        expanded.values.extend(parts)
        expanded.owners.extend([position] * len(parts))
    return expanded
