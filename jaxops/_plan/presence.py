"""Which of a step's terms are terms of the whole equation.

A step sees only its own one-hots. An earlier step leaves 0 where it had no term, and a later one never reads
some of this one's results. Multiplied by an infinity or a NaN, those would show in a value or a gradient.

The plan is a tree. So what the other one-hots say of a step passes along its branches, as masks over the
labels of the arrays between steps.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.arrays import Labelled, align, cast
from jaxops._core.backend import FALLBACK
from jaxops._core.masks import Mask, deferred
from jaxops._core.sharding import in_agreement, mesh_of, passing_sharding
from jaxops._ir.labels import Term, distinct
from jaxops._plan.indexed_steps import Selector, Stepper, arrays_of, hots_of
from jaxops._plan.joins import needs_join
from jaxops._plan.steps import Step

Condition = Labelled | Selector  # a mask of bools, or a one-hot
# In a longer plan, steps share the masks that they pass on. Each would otherwise compile the whole chain.
MOST_DEFERRING_STEPS = 3


def _connected(conditions: Sequence[Condition], kept: Term) -> Iterator[list[Condition]]:
    """Groups that share no label outside `kept`."""
    groups: list[tuple[set[str], list[Condition]]] = []
    for condition in conditions:
        labels = set(condition.term) - set(kept)
        met, groups = (
            [group for group in groups if bool(group[0] & labels) == meets] for meets in (True, False)
        )
        groups.append(
            (labels.union(*(x for x, _ in met)), [*(x for _, some in met for x in some), condition])
        )
    return (members for _, members in groups)


def _without_lone_labels(mask: Labelled, needed: Term) -> Labelled:
    lone = [axis for axis, label in enumerate(mask.term) if label not in needed]
    return Labelled(mask.array.any(lone), tuple(x for x in mask.term if x in needed)) if lone else mask


def _in_range(selector: Selector) -> Labelled:
    return Labelled(
        (selector.indices >= 0) & (selector.indices <= selector.hot.classes - 1), selector.hot.entries
    )


def _merged(masks: Sequence[Labelled]) -> list[Labelled]:
    """Each joins an earlier one that has all its labels."""
    merged: list[Labelled] = []
    for mask in sorted(masks, key=lambda mask: -len(mask.term)):
        if (at := next((at for at, x in enumerate(merged) if set(mask.term) <= set(x.term)), None)) is None:
            merged.append(mask)
        else:
            (first, second), term = in_agreement([merged[at], mask]), merged[at].term
            merged[at] = Labelled(first & align(second, mask.term, term), term)
    return merged


def projected(stepper: Stepper, conditions: Sequence[Condition], kept: Term) -> list[Labelled]:
    """Masks over labels of `kept`, which all hold where some value of the others meets every condition."""

    def mask_of(group: list[Condition]) -> Labelled:
        only: Any = group[0]
        if len(group) == 1 and isinstance(only, Labelled):
            return _without_lone_labels(only, kept)
        if len(group) == 1 and only.hot.label not in kept and len(only.term) > len(only.hot.entries):
            return _without_lone_labels(_in_range(only), kept)
        others = [distinct(kept, *(x.term for x in group if x is not own)) for own in group]
        group = [
            x if isinstance(x, Selector) else _without_lone_labels(x, labels)
            for x, labels in zip(group, others)
        ]
        term, arrays = (
            tuple(x for x in kept if any(x in own.term for own in group)),
            arrays_of(group),
        )
        mesh = mesh_of(jax.typeof(x.array) for x in arrays)
        placed = (
            passing_sharding(arrays, term, jax.NamedSharding(mesh, jax.P())) if mesh.explicit_axes else None
        )
        # Counted in floats, which a matmul takes, and which never wrap round to 0.
        ones = [x if isinstance(x, Selector) else Labelled(cast(x.array, jnp.float32), x.term) for x in group]
        return Labelled(stepper.contract(ones, term, np.dtype("float32"), placed) != 0, term)

    return _merged(list(map(mask_of, _connected(conditions, kept))))


class Presence:
    """Values are numbered as in `Step`. Nothing is computed until it is asked for."""

    def __init__(self, stepper: Stepper, given: Sequence[Any], steps: Sequence[Step]) -> None:
        self._stepper, self._given, self._steps = stepper, given, steps
        self._makers = dict(enumerate(steps, len(given)))
        self._users = {at: number for number, step in self._makers.items() for at in step.inputs}
        self._made_of, self.used = functools.cache(self._made_of), functools.cache(self.used)  # type: ignore[method-assign]

    def _made_of(self, value: int) -> Sequence[Condition]:
        """Where a value has a term."""
        if (step := self._makers.get(value)) is None:
            return [self._given[value]] * isinstance(self._given[value], Selector)
        return projected(self._stepper, [x for at in step.inputs for x in self._made_of(at)], step.output)

    def used(self, result: int) -> list[Labelled]:
        """Where a step's result goes into a term of the whole."""
        if (user := self._users.get(result)) is None:
            return []
        beside = (x for at in self._makers[user].inputs if at != result for x in self._made_of(at))
        return projected(self._stepper, [*self.used(user), *beside], self._makers[result].output)

    def filled(self, result: int) -> list[Labelled]:
        """Where the earlier steps' results that go into a step all have a term."""
        conditions = (x for at in self._makers[result].inputs for x in self._made_of(at))
        return _merged([x for x in conditions if isinstance(x, Labelled)])

    def masks(self, result: int) -> list[Labelled]:
        return _merged([*self.filled(result), *self.used(result)])

    def for_product(self, result: int) -> list[Mask]:
        """The masks of a step that needs them only where its data are not finite."""
        arrays = [x.indices for x in self._given if isinstance(x, Selector)]
        own = [hot for at, hot in hots_of(self._given).items() if at in self._makers[result].inputs]
        is_deferred = 1 < len(self._steps) <= MOST_DEFERRING_STEPS and not needs_join(
            own, self._stepper.sizes
        )
        if not is_deferred or not mesh_of(map(jax.typeof, arrays)).empty:
            return list(map(Mask.given, self.masks(result)))
        # They seldom run, and XLA's operations are the quickest to compile.
        options = dataclasses.replace(self._stepper.options, backend=FALLBACK)

        def masks(*indices: Any) -> list[Labelled]:
            rest = iter(indices)
            given = [x.of_indices(next(rest)) if isinstance(x, Selector) else x for x in self._given]
            return Presence(dataclasses.replace(self._stepper, options=options), given, self._steps).masks(
                result
            )

        return deferred(masks, arrays)
