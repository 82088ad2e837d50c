"""Which labels of a nest are rows, which are summed within a row, and which lie across it."""

from typing import NamedTuple

from jaxops._backends.common.nest_layout import ProductLayout
from jaxops._backends.common.ordering import Ordering
from jaxops._core.operation import Problem
from jaxops._ir.addressing import PAIR
from jaxops._ir.labels import Term, distinct
from jaxops._ir.nest import Nest
from jaxops._ir.patterns import block_labels, inner_entries


class RowLayout(NamedTuple):
    ordering: Ordering  # of the rows, by what they choose of the result
    depth: Term
    block: Term  # of the result, along which a row's own terms choose their places
    columns: Term
    rows_meet: bool


def row_layout(problem: Problem[Nest], written_out: Term = ()) -> RowLayout:
    """`written_out` holds further labels of the result, along which the body has several results."""
    spec, plain = problem.spec, ProductLayout(problem)
    if spec.old:
        columns = tuple(label for label in spec.addressing.window if label != PAIR)
        return RowLayout(Ordering(spec, plain.sizes, spec.output, spec.entries), (), (), columns, True)
    if spec.indices and not spec.reduces:
        # Whatever comes before the last entry in the result is walked as rows, so that writes run in order.
        split = max((at + 1 for at, label in enumerate(spec.output) if label in spec.entries), default=0)
        return RowLayout(
            Ordering(spec, plain.sizes, spec.output, spec.output[:split]),
            (),
            written_out,
            spec.output[split:],
            False,
        )
    if written_out or not (inner := inner_entries(spec, plain.sizes)):
        return RowLayout(plain.ordering, plain.axes.depth, written_out, plain.axes.column, plain.rows_meet)
    block = block_labels(spec, inner)
    leading = [label for label in spec.output[: spec.output.index(block[0])] if label in spec.window]
    rows = (*leading, *(label for label in spec.entries if label not in inner))
    columns = tuple(label for label in plain.axes.column if label not in leading)
    chosen = tuple(label for label in spec.output if label not in block)
    meet = any(label in spec.given for label in chosen) or not set(rows) <= set(chosen)
    depth = tuple(label for label in distinct(inner, plain.axes.depth) if label not in rows)
    return RowLayout(Ordering(spec, plain.sizes, chosen, rows), depth, block, columns, meet)
