"""Choose what vectors run along. A step that has no index is free to walk its labels in any order."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxops._backends.llvm.cpus import Vectors
from jaxops._backends.llvm.rows.effort import effort, instructions_of
from jaxops._backends.llvm.rows.work import FEWEST_LANES, RowWork
from jaxops._ir.axes import Axis, Strides, axes_along, extent
from jaxops._ir.body import OPERAND, Op
from jaxops._ir.labels import Label, Term, distinct, volume
from jaxops._ir.nest import Nest

FEWEST_REUSES = 4  # of a packed copy
FEWEST_FLAGGED = 1 << 21  # terms
MOST_PACKED_BYTES = 4 << 20
FEWEST_ACROSS, WIDEST_ACROSS = 6, 64  # instructions of a term, and elements of a row


def _only_sums_can_be_nan(work: RowWork) -> bool:
    """Whether all that the work checks for NaN is the sum of its first two factors, which are floats."""
    ops, dtype = work.body.ops, work.body.dtype.name
    total = (Op(OPERAND, dtype, value=0), Op(OPERAND, dtype, value=1), Op("add", dtype, (0, 1)))
    checks = {op.arguments for op in ops if op.name == "ne"}
    return (
        "float" in dtype
        and not work.reads
        and ops[:3] == total
        and (checks == {(2, 2)} if work.reduction == "add" else ops == total)
    )


def dense_work(
    work: RowWork,
    spec: Nest,
    sizes: Mapping[Label, int],
    strides: Sequence[Mapping[Label, int]],
    cpu: Vectors,
) -> RowWork:
    """`strides` has those of each factor and the result."""
    by_size = sorted(spec.factors, key=lambda term: -volume(term, sizes))
    kept = tuple(x for x in spec.output if sizes[x] > 1)
    summed = tuple(x for x in distinct(*by_size) if sizes[x] > 1 and x not in kept)

    def along(labels: Term) -> list[Axis]:
        return axes_along(labels, sizes, strides)

    work = work._replace(depth=axes_along(summed, sizes, [*strides, *[Strides()] * bool(work.block)]))
    if not (kept and (summed or work.block)):
        return work._replace(rows=along(kept[:-1]), columns=along(kept[-1:]))
    vector = cpu.nbytes // np.dtype(work.total).itemsize
    lane = max(reversed(kept), key=lambda x: min(sizes[x], vector))
    streamed = [at for at, term in enumerate(spec.factors) if lane in term and set(term) & set(summed)]

    def shared(label: Label) -> list[int]:
        """The vectors that serve every position along a label."""
        return [at for at in streamed if label not in spec.factors[at]]

    others = [x for x in kept if x != lane and shared(x)]
    tall = max(others, key=lambda x: (min(sizes[x], FEWEST_REUSES), len(shared(x)), sizes[x]), default=None)
    # Half the registers hold results. An exponential needs more of them for itself.
    vectors = max(
        cpu.registers
        // (4 if effort(work.body) >= 1 else 2)
        // (1 + work.schedule.sums_in_float64)
        // extent(work.block),
        1,
    )
    height = min(sizes[tall], vectors // 2 or 1) if tall else 1
    width = min(vectors // height * vector, sizes[lane])
    # A copy holds one number for each place, so the body must read no other.
    is_whole = {at for at in streamed if all(offset == 0 for x, offset in work.reads if x == at)}
    packed = [at for at in shared(tall) if at in is_whole] if tall and sizes[tall] >= FEWEST_REUSES else []
    if len(packed) * volume(summed, sizes) * width * cpu.nbytes // vector > MOST_PACKED_BYTES:
        packed = []
    is_scattered = any(strides[at][lane] > 1 for at in streamed if at not in packed)
    runs_along_memory = any(last.size >= FEWEST_LANES and 1 in last.strides for last in work.depth[-1:])
    if (is_scattered or width < FEWEST_LANES) and runs_along_memory:
        return work._replace(rows=along(kept), columns=[])  # vectors run along the sum
    outer = along(tuple(x for x in kept if x not in (lane, tall)))
    (across,), (down,) = along((lane,)), along((tall,)) if tall else [Axis(1, [0] * len(strides))]
    is_flagged = _only_sums_can_be_nan(work) and bool(packed) and volume(spec.window, sizes) >= FEWEST_FLAGGED
    work = work._replace(
        rows=[*outer, across, down], columns=[down._replace(size=height), across._replace(size=width)]
    )
    return work.scheduled(tile=[*[1] * len(outer), width, height], packed=packed, has_nan_flag=is_flagged)


def with_rows_as_lanes(work: RowWork, cpu: Vectors) -> RowWork:
    """Where rows are narrow and a term is much work, it pays to make each vector of several rows."""
    vector = cpu.nbytes // np.dtype(work.total).itemsize
    fills_a_vector = any(
        last.size >= vector
        and 1 in last.strides
        and not any(last.strides[len(work.factors) : len(work.arrays) - 1])
        for last in work.depth[-1:]
    )
    across_rows = (
        work.total in ("float32", "float64")
        and work.reduction in ("add", "min", "max")
        and work.width < min(FEWEST_LANES, vector)
        and extent(work.rows) >= vector
        and work.row_size <= WIDEST_ACROSS
        and instructions_of(work.body) >= FEWEST_ACROSS
        and not (work.is_product or fills_a_vector or (work.block and not work.places))
    )
    return work.scheduled(across_rows=across_rows)
