"""Recognise a sum of products that is many small ones, as for finite elements or particles on a grid."""

from collections.abc import Mapping
from typing import NamedTuple

from jaxops._ir.labels import Label, Term, distinct, innermost, volume
from jaxops._ir.nest import Nest, Old
from jaxops._ir.patterns import written_out
from jaxops._ir.reductions import ADD

WIDEST = 15  # a wider row fills vectors by itself
MOST_TERMS, MOST_LOOKUPS = 1024, 64  # of a cell
FEWEST_CELLS, FEWEST_IN_A_BIN = 64, 3
SPARSEST = 2  # elements of a shared result for each sum that goes into it
SMALL_RESULT = 1 << 17  # elements, which stay in the cache however few sums there are


class Cell(NamedTuple):
    """There is a cell at each position of `outer`, with a term at each position of `inner`."""

    outer: Term
    inner: Term
    shares_places: bool


def cell_of(spec: Nest, sizes: Mapping[Label, int]) -> Cell | None:
    # The row kernels would need a scatter's several indices as one key, and check each key in a pass apart.
    is_histogram = volume(spec.window, sizes) == 1 and volume(
        spec.entries, sizes
    ) >= FEWEST_IN_A_BIN * volume(spec.output, sizes)
    has_costly_keys = len(spec.indices) > 1 or is_histogram
    is_sum = spec.old is Old.BLANK and spec.reduction is ADD and has_costly_keys
    if (
        not ((spec.factors[2:] or (spec.indices and spec.factors)) and (spec.is_product or is_sum))
        or spec.slices
    ):
        return None
    labels = [x for x in distinct(spec.entries, spec.window) if sizes[x] > 1]
    lasts = {x for term in spec.tensors for x in innermost(term, sizes)}
    # What lies along memory must be inside a cell, and the longest label is left to count them.
    inner = [x for x in labels if x in lasts and x in spec.window]
    if any(sizes[x] > WIDEST for x in inner) or volume(inner, sizes) > MOST_TERMS:
        return None
    for label in sorted((x for x in reversed(labels) if x not in inner), key=sizes.__getitem__)[:-1]:
        more = {*inner, label}
        lookups = sum(volume(more.intersection(index.term), sizes) for index in spec.indices)
        if volume(more, sizes) <= MOST_TERMS and lookups <= MOST_LOOKUPS:
            inner.append(label)
    largest = max(map(spec.reach, spec.tensors), key=lambda term: volume(term, sizes))
    outer, kept = (
        [x for x in distinct(largest, labels) if x in labels and x not in inner],
        spec.reach(spec.output),
    )
    shares = spec.scatters or not set(outer) <= set(kept)
    is_sparse = shares and volume(spec.output, sizes) > max(
        SPARSEST * volume({*outer, *kept}, sizes), SMALL_RESULT
    )
    # A long sum for each result belongs in a register, and not in a copy.
    is_long = not spec.scatters and shares and bool(set(outer) & set(kept))
    if not (inner or spec.scatters) or volume(outer, sizes) < FEWEST_CELLS or is_sparse or is_long:
        return None
    if written_out(spec, sizes):
        return None
    return Cell(tuple(outer), tuple(x for x in distinct(largest, labels) if x in inner), shares)
