"""A region: the equations that end in one result, as one einsum or as several that each make a part of it."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxops._ir.labels import Label, Term, distinct, volume
from jaxops._rewrite.expressions import Expression, Leaf, Lookup, leaves_of
from jaxops._rewrite.graph import Node, Value
from jaxops._rewrite.positions import Digits, Range, Refine, labels_of
from jaxops._rewrite.pull import Puller
from jaxops._rewrite.survey import Survey

MOST_PIECES = 64


@dataclasses.dataclass
class Piece:
    """The reduction of `term` over all labels but `output`."""

    term: Expression
    lookups: Sequence[Lookup]
    output: Term
    sizes: Mapping[Label, int]
    nodes: Sequence[Node]
    path: Any = "auto"

    @functools.cached_property
    def leaves(self) -> list[Leaf]:
        return leaves_of(self.term)

    @functools.cached_property
    def labels(self) -> Term:
        """Those that some array has."""
        arrays = (*self.leaves, *(lookup.indices for lookup in self.lookups))
        return distinct(*(labels_of(leaf.index) for leaf in arrays), (x.label for x in self.lookups))

    @property
    def loops(self) -> Term:
        return tuple(x for x in self.labels if all(x != lookup.label for lookup in self.lookups))

    @property
    def terms(self) -> int:
        return volume(self.loops, self.sizes)

    @property
    def dots(self) -> list[Node]:
        return [node for node in self.nodes if node.name == "dot_general"]

    @property
    def gathers(self) -> bool:
        return any(leaf.border for leaf in self.leaves)


class Parts(NamedTuple):
    """Each part has `label` refined by its own choice."""

    label: Label
    parts: "Sequence[tuple[Digits | Range, Piece | Parts]]"
    output: Term


Region = Piece | Parts


class NotRewritten(Exception):
    """Says why an equation stays as it is."""


def pieces_of(region: Region) -> Iterator[Piece]:
    if isinstance(region, Piece):
        yield region
        return
    for _, part in region.parts:
        yield from pieces_of(part)


def inputs_of(region: Region) -> list[Value]:
    leaves = (x for piece in pieces_of(region) for x in (*piece.leaves, *(y.indices for y in piece.lookups)))
    return list(dict.fromkeys(leaf.value for leaf in leaves))


def region_of(
    term_of: Callable[[Puller], Expression | None],
    output: Term,
    survey: Survey,
    stored: Collection[Value],
    dense_dots: int = 0,
) -> Region:
    """`term_of` makes the loops, `output` among them, and pulls the term."""
    count = 0

    def with_choices(choices: dict[Label, Digits | Range]) -> Region:
        nonlocal count
        puller = Puller(survey, stored, choices, dense_dots)
        labels = puller.domain.labels(output)
        try:
            term = term_of(puller)
        except Refine as wish:
            if (count := count + len(wish.options) - 1) >= MOST_PIECES:
                raise NotRewritten(f"it would take more than {MOST_PIECES} einsums") from None
            parts = [(option, with_choices({**choices, wish.label: option})) for option in wish.options]
            return Parts(wish.label, parts, labels)
        # Each part would hold the whole of a sum that was cut and then not reached.
        if term is None or puller.domain.unused:
            raise NotRewritten("no einsum has its layout")
        piece = Piece(term, list(puller.lookups.values()), labels, puller.domain.sizes, list(puller.nodes))
        if any(size > 1 and x not in (*piece.labels, *labels) for x, size in piece.sizes.items()):
            raise NotRewritten("it sums an array that is the same along that axis")
        return piece

    return with_choices({})
