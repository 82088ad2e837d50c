"""Give a nest to the generator for its pattern."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jaxops._backends.llvm.cells import backend as cells
from jaxops._backends.llvm.cells.work import CellWork
from jaxops._backends.llvm.grouped import backend as grouped
from jaxops._backends.llvm.grouped.work import GroupedWork
from jaxops._backends.llvm.joins import backend as joins
from jaxops._backends.llvm.joins.work import JoinWork
from jaxops._backends.llvm.layouts import with_rows_last
from jaxops._backends.llvm.rows import backend as rows
from jaxops._backends.llvm.rows.work import RowWork
from jaxops._backends.llvm.tables import Launcher
from jaxops._core.arrays import align
from jaxops._core.backend import Kernel, Verdict
from jaxops._core.devices import Cpu
from jaxops._core.operation import Problem
from jaxops._ir.join import is_join
from jaxops._ir.nest import Nest

# Each has a `verdict` on its own work, and a `run`.
_BY_WORK: dict[type, Any] = {CellWork: cells, GroupedWork: grouped, JoinWork: joins, RowWork: rows}


def _with_stored_orders(
    problem: Problem[Nest], operands: Sequence[Any] = ()
) -> tuple[Problem[Nest], list[Any]]:
    """The kernels' own sort is quicker than to compute or check an order, and XLA then drops that work."""
    nest = problem.spec
    orders = nest.unpack(range(len(nest.inputs)))[2]
    permutations = (at for x, at in zip(nest.indices, orders) if x.is_permuted)
    if not (dropped := problem.computed.intersection(permutations)):
        return problem, list(operands)
    indices = (
        x._replace(sorted_along=None, order=None) if at in dropped else x
        for x, at in zip(nest.indices, orders)
    )
    rest = dataclasses.replace(
        problem,
        spec=dataclasses.replace(nest, indices=tuple(indices)),
        operands=tuple(x for at, x in enumerate(problem.operands) if at not in dropped),
        computed=problem.computed - dropped,
    )
    return rest, [x for at, x in enumerate(operands) if at not in dropped]


def _tilings(given: Problem[Nest], cpu: Cpu) -> list[Any] | str:
    """Cells come first, unless row pointers spare the row kernel its keys. The tuner tries both."""
    if is_join((problem := with_rows_last(_with_stored_orders(given)[0])).spec.indices):
        return joins.tilings(problem)
    found: Any = [work] if (work := grouped.work_of(problem)) else rows.tilings(problem)
    in_cells = cells.work_of(problem)
    if in_cells is None or isinstance(found, str):
        return [in_cells] if in_cells else found
    has_pointers = isinstance(found[0], RowWork) and found[0].schedule.follows_pointers
    return [*found, in_cells] if has_pointers else [in_cells, *found]


def _verdict(problem: Problem[Nest], cpu: Cpu) -> Verdict:
    work = _tilings(problem, cpu)[0]
    return _BY_WORK[type(work)].verdict(with_rows_last(_with_stored_orders(problem)[0]), work)


def _run(problem: Problem[Nest], work: Any, launch: Launcher, *given: Any) -> jax.Array:
    rest, operands = _with_stored_orders(problem, given)
    terms, rest = rest.spec.inputs, with_rows_last(rest)
    operands = [
        x if old == new else align(x, old, new) for x, old, new in zip(operands, terms, rest.spec.inputs)
    ]
    return align(
        _BY_WORK[type(work)].run(rest, work, launch, *operands), rest.spec.output, problem.spec.output
    )


KERNEL: Kernel[Nest, Any, Cpu] = Kernel(_tilings, _verdict, _run)
