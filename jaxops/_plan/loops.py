"""Turn the one-hots of a step into indices over its loop labels. Labels only; no arrays."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxops._ir.labels import Label, Term, distinct, fresh_label
from jaxops._ir.nest import Index


class Hot(NamedTuple):
    """A one-hot in an equation: 1 where its array, labelled `entries`, equals the position along `label`."""

    entries: Term
    label: Label
    classes: Any
    is_sorted: bool = False
    is_prepared: bool = False
    known: tuple[int, ...] | None = None  # as `Index.known`
    pointers: Term | None = None  # the term of any row pointers, which take the place of an order

    @property
    def term(self) -> Term:
        return distinct(self.entries, [self.label])


class Network(NamedTuple):
    """All that a plan is made from. `hots` has the one-hots among the terms, by position."""

    terms: Sequence[Term]
    hots: Mapping[int, Hot]
    output: Term
    sizes: Mapping[Label, int]


@dataclasses.dataclass(frozen=True)
class Loops:
    """A one-hot gives the position along its label, which then needs no loop.

    It cannot where another has given it, or where its own entries depend on it. It is then a mask.
    """

    hots: Sequence[Hot]

    @functools.cached_property
    def givers(self) -> dict[Label, int]:
        givers: dict[Label, int] = {}

        def depends(entries: Term, label: Label) -> bool:
            return any(
                x == label or (x in givers and depends(self.hots[givers[x]].entries, label)) for x in entries
            )

        for number, hot in enumerate(self.hots):
            if hot.label not in givers and not depends(hot.entries, hot.label):
                givers[hot.label] = number
        return givers

    def behind(self, labels: Term) -> Term:
        """The loop labels on which the positions along `labels` depend."""
        return distinct(
            *(self.behind(self.hots[self.givers[x]].entries) if x in self.givers else [x] for x in labels)
        )

    def indices(self, taken: Sequence[Term]) -> tuple[Index, ...]:
        """An index for each one-hot. A mask gives a new label of size 1, so that its zeros are padding."""
        indices: list[Index] = []
        for number, hot in enumerate(self.hots):
            if self.givers.get(hot.label) != number:
                label = fresh_label(
                    "mask", *taken, (index.label for index in indices), *(x.term for x in self.hots)
                )
                indices.append(Index(label, self.behind(hot.term), 1))
            elif (term := self.behind(hot.entries)) == hot.entries and (hot.is_sorted or hot.is_prepared):
                order = term if hot.is_prepared else hot.pointers
                indices.append(
                    Index(hot.label, term, hot.classes, term, order, has_pointers=bool(hot.pointers))
                )
            else:
                indices.append(Index(hot.label, term, hot.classes))
            if (indices[-1].label, indices[-1].term) == (hot.label, hot.entries):
                indices[-1] = indices[-1]._replace(known=hot.known)
        return tuple(indices)
