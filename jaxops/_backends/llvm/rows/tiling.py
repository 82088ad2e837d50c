"""Choose the rows of a step that has no index, and so is free to walk its labels in any order."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxops._backends.llvm.cpus import Vectors
from jaxops._backends.llvm.rows.effort import effort
from jaxops._backends.llvm.rows.work import FEWEST_LANES, RowWork
from jaxops._ir.axes import Axis, axes_along
from jaxops._ir.body import OPERAND, Op
from jaxops._ir.labels import Label, Term, distinct, volume
from jaxops._ir.nest import Nest

FEWEST_REUSES = 4  # of a packed copy
FEWEST_FLAGGED = 1 << 21  # terms
MOST_PACKED_BYTES = 4 << 20


def _only_sums_can_be_nan(work: RowWork) -> bool:
    """Whether all that the work checks for NaN is the sum of its first two factors, which are floats."""
    ops, dtype = work.body.ops, work.body.dtype.name
    total = (Op(OPERAND, dtype, value=0), Op(OPERAND, dtype, value=1), Op("add", dtype, (0, 1)))
    checks = {op.arguments for op in ops if op.name == "ne"}
    return (
        "float" in dtype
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

    work = work._replace(depth=along(summed))
    if not (kept and summed):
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
        cpu.registers // (4 if effort(work.body) >= 1 else 2) // (1 + work.schedule.sums_in_float64), 1
    )
    height = min(sizes[tall], vectors // 2 or 1) if tall else 1
    width = min(vectors // height * vector, sizes[lane])
    packed = shared(tall) if tall and sizes[tall] >= FEWEST_REUSES else []
    if len(packed) * volume(summed, sizes) * width * cpu.nbytes // vector > MOST_PACKED_BYTES:
        packed = []
    is_scattered = any(strides[at][lane] > 1 for at in streamed if at not in packed)
    last = work.depth[-1]
    if (is_scattered or width < FEWEST_LANES) and last.size >= FEWEST_LANES and 1 in last.strides:
        return work._replace(rows=along(kept), columns=[])  # vectors run along the sum
    outer = along(tuple(x for x in kept if x not in (lane, tall)))
    (across,), (down,) = along((lane,)), along((tall,)) if tall else [Axis(1, [0] * len(strides))]
    is_flagged = _only_sums_can_be_nan(work) and bool(packed) and volume(spec.window, sizes) >= FEWEST_FLAGGED
    work = work._replace(
        rows=[*outer, across, down], columns=[down._replace(size=height), across._replace(size=width)]
    )
    return work.scheduled(tile=[*[1] * len(outer), width, height], packed=packed, has_nan_flag=is_flagged)
