"""Which sums of products the cell kernel serves, and its launch."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._backends.common.wrapping import wrapped_first
from jaxops._backends.llvm.cells.recipe import recipe
from jaxops._backends.llvm.cells.work import CellWork, Lookup, Tensor
from jaxops._backends.llvm.rows.describe import held_dtype, index_dtype
from jaxops._backends.llvm.rows.sinks import MOST_ARRAYS, MOST_COPIES, MOST_ROWS_IN_FLOAT32
from jaxops._backends.llvm.tables import Launcher
from jaxops._backends.llvm.toolchain import TOO_SMALL
from jaxops._core.arrays import cast
from jaxops._core.backend import Verdict
from jaxops._core.operation import Problem
from jaxops._ir.axes import axes_along, extent, strides_of
from jaxops._ir.cells import cell_of
from jaxops._ir.labels import volume
from jaxops._ir.nest import Nest
from jaxops._ir.types import arithmetic_dtype

MOST_INSTRUCTIONS = 2048  # take about half a second to compile
# A copy of the result is cleared and joined, which must cost less than the sums that go into it.
SUMS_FOR_EACH_COPIED, FEWEST_TERMS_A_COPY = 8, 1 << 14
WAYS, LIGHTEST_ALONE = 4, 8  # the second in terms of a cell, which then hide the wait for an addition
FEWEST_TERMS = 1 << 12  # with fewer, a kernel saves microseconds and takes 0.1 s to compile


def _with_copies(work: CellWork) -> CellWork:
    cells, places = extent(work.outer), work.volume(work.reach(work.result))
    affordable = max(cells * places // work.size // SUMS_FOR_EACH_COPIED, 2)
    most = min(affordable, cells * extent(work.inner) // FEWEST_TERMS_A_COPY, MOST_COPIES)
    copies = 1 << max(most, 1).bit_length() - 1
    meeting = cells * work.volume(work.reach(work.result) & work.entries) // copies
    return work._replace(
        copies=copies, copy_dtype="float64" if meeting > MOST_ROWS_IN_FLOAT32 else work.total
    )


def work_of(problem: Problem[Nest]) -> CellWork | None:
    nest, sizes = problem.spec, problem.sizes
    factors, indices, _ = nest.unpack(problem.operands)
    dtypes = [*(factor.dtype for factor in factors), nest.dtype]
    are_floats = all(jnp.issubdtype(x, jnp.floating) and held_dtype(x) == x for x in dtypes)
    if not (are_floats and len(nest.inputs) < MOST_ARRAYS and (cell := cell_of(nest, sizes))):
        return None
    strides = [strides_of(term, sizes) for term in (*nest.tensors, *(x.term for x in nest.indices))]
    work = CellWork(
        [
            Tensor(x.name, [own.get(index.label, 0) for index in nest.indices])
            for x, own in zip(dtypes, strides)
        ],
        [Lookup(index_dtype(x.dtype).name, index.classes) for x, index in zip(indices, nest.indices)],
        axes_along(cell.outer, sizes, strides),
        axes_along(cell.inner, sizes, strides),
        np.dtype(arithmetic_dtype(*dtypes)).name,
        volume(nest.output, sizes),
    )
    if cell.shares_places:
        work = _with_copies(work)._replace(
            ways=WAYS if extent(work.inner) < LIGHTEST_ALONE and not work.entries else 1
        )
    return (
        work if recipe(work, frozenset(range(len(work.inner))), 8).instructions <= MOST_INSTRUCTIONS else None
    )


def verdict(problem: Problem[Nest], work: CellWork) -> Verdict:
    if extent(work.outer) * extent(work.inner) < FEWEST_TERMS:
        return TOO_SMALL
    return Verdict(True, "it writes out each entry's few terms, and reads each number once")


def run(problem: Problem[Nest], work: CellWork, launch: Launcher, *operands: Any) -> jax.Array:
    factors, indices, _ = problem.spec.unpack(wrapped_first(problem, operands)[1])
    arrays = (cast(x, np.dtype(lookup.dtype)) for x, lookup in zip(indices, work.indices))
    return launch(work, jax.ShapeDtypeStruct(*problem.result), *factors, *arrays)
