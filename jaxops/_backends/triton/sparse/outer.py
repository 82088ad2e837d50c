"""Cut a contraction that is shaped like a matmul into tiles whose terms are a column joined with a row."""

from collections.abc import Sequence
from typing import Any

from jaxops._backends.common.nest_layout import Access, Axes, ProductLayout
from jaxops._core.arrays import align
from jaxops._ir.labels import volume

# With a shorter side, too few terms share a load.
SHORTEST_SIDE = 8


def outer_axes(layout: ProductLayout) -> Axes | None:
    """Axes along which no factor that changes from term to term has both rows and columns, if any."""
    spec, sizes, depth = layout.problem.spec, layout.sizes, layout.axes.depth
    if spec.indices:
        return None
    changing = [term for term in spec.factors if any(sizes[x] > 1 for x in term if x in depth)]
    holders = {x: {at for at, term in enumerate(changing) if x in term} for x in spec.output}
    for held in filter(None, reversed(holders.values())):
        column = tuple(x for x in spec.output if holders[x] == held)
        row = tuple(x for x in spec.output if not holders[x] & held)
        if min(volume(row, sizes), volume(column, sizes)) >= SHORTEST_SIDE:
            batch = tuple(x for x in spec.output if x not in (*row, *column))
            return Axes(spec, sizes, row, column, depth, batch)
    return None


def columns_last(axes: Axes, factors: Sequence[Any]) -> tuple[list[Any], list[Access]]:
    """Transpose factors so that a warp reads neighbours. Each is read many times, so the copy is cheap."""
    terms = [
        (*(x for x in term if x not in axes.column), *(x for x in axes.column if x in term))
        for term in axes.spec.factors
    ]
    return list(map(align, factors, axes.spec.factors, terms)), list(map(axes.access, terms))
