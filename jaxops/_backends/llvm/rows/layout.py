"""Which labels of a one-hot step are rows, which are summed within a row, and which lie across it."""

from typing import NamedTuple

from jaxops._core.labels import Term, distinct
from jaxops._core.operation import Problem
from jaxops._ops.sparse.layout import ProductLayout, block_labels, inner_entries
from jaxops._ops.sparse.ordering import Ordering
from jaxops._ops.sparse.spec import Sparse


class RowLayout(NamedTuple):
    ordering: Ordering  # of the rows, by what they choose of the result
    depth: Term
    block: Term  # of the result, along which a row's own terms choose their places
    columns: Term
    rows_meet: bool


def row_layout(problem: Problem[Sparse]) -> RowLayout:
    spec, plain = problem.spec, ProductLayout(problem)
    if not (inner := inner_entries(spec, plain.sizes)):
        return RowLayout(plain.ordering, plain.axes.depth, (), plain.axes.column, plain.rows_meet)
    block = block_labels(spec, inner)
    leading = [label for label in spec.output[: spec.output.index(block[0])] if label in spec.window]
    rows = (*leading, *(label for label in spec.entries if label not in inner))
    columns = tuple(label for label in plain.axes.column if label not in leading)
    chosen = tuple(label for label in spec.output if label not in block)
    meet = any(label in spec.given for label in chosen) or not set(rows) <= set(chosen)
    depth = tuple(label for label in distinct(inner, plain.axes.depth) if label not in rows)
    return RowLayout(Ordering(spec, plain.sizes, chosen, rows), depth, block, columns, meet)
