"""The description from which a join's kernel is generated, and the choice of its route."""

from typing import NamedTuple

import numpy as np

from jaxops._backends.llvm.joins.route import Key, Offer, Route, offers
from jaxops._core.operation import Problem
from jaxops._ir.body import Body
from jaxops._ir.join import Meeting
from jaxops._ir.labels import Term, volume
from jaxops._ir.nest import Nest
from jaxops._ir.reductions import ADD

MOST_COPIES = 64
ENTRIES_PER_COPIED_ELEMENT = 4
UNSHARED = 3  # how many times as long a walk counts if it has too few copies to keep threads busy
ENOUGH_COPIES = 16
WIDE_ELEMENTS = 1 << 16
_WIDER = {"float32": "float64", "complex64": "complex128"}


class JoinWork(NamedTuple):
    """Terms are reduced into totals. Those are the result itself, unless they are wider or have copies."""

    route: Route
    factors: tuple[Term, ...]
    output: Term
    window: Term
    body: Body
    reduction: str
    total: str  # the dtype of the totals
    copies: int | None  # one for each task, where different roots may reach the same place

    @property
    def is_staged(self) -> bool:
        return (self.copies or 1) > 1 or self.total != self.body.dtype.name

    def __str__(self) -> str:
        copies = f", into {self.copies} copies of the result" * ((self.copies or 1) > 1)
        return f"{self.route}{copies}"


class PlacesWork(NamedTuple):
    """A pattern's first kernel lists each root's columns, and its second arranges them."""

    route: Route
    column: Key
    nse: int
    arranges: bool = False


def stored_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype("uint8") if dtype.kind == "b" else dtype


def _owns_its_places(offer: Offer, output: Term) -> bool:
    """Whether a place of the result tells the root, so that no two tasks reach it."""
    told = (each.labels for each in offer.meeting.lists if set(each.term) <= set(output))
    return set(output).union(*told).issuperset(offer.route.root.labels)


def choose_work(problem: Problem[Nest]) -> tuple[JoinWork, Meeting]:
    nest, sizes, body = problem.spec, problem.sizes, problem.spec.body.plain
    candidates, elements = list(offers(nest.indices, sizes)), problem.result.size
    lengths = [volume(each.term, sizes) for each in candidates[0].meeting.lists]
    window = volume(nest.window, sizes)

    def copies(offer: Offer) -> int | None:
        affordable = max(sum(lengths) * window // (ENTRIES_PER_COPIED_ELEMENT * elements), 1)
        most = min(affordable, MOST_COPIES, offer.route.root.slots, 4 * offer.route.threads)
        return None if _owns_its_places(offer, nest.output) else most

    def time(offer: Offer) -> float:
        tasks = copies(offer) or offer.route.root.slots
        return offer.cost * (UNSHARED if tasks < ENOUGH_COPIES else 1)

    best = min(candidates, key=time)
    # With fewer places than a list has entries, one may get so many terms that float32 would lose the last.
    is_long = nest.reduction is ADD and elements <= max(WIDE_ELEMENTS, min(lengths) * window // 2)
    total = _WIDER.get(body.dtype.name, body.dtype.name) if is_long else body.dtype.name
    route = best.route._replace(threads=best.route.threads * window)
    work = JoinWork(
        route, nest.factors, nest.output, nest.window, body, nest.reduction.name, total, copies(best)
    )
    return work, best.meeting
