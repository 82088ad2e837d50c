"""Whether a kernel beats XLA at a sum whose terms are more than products."""

from jaxops._backends.triton.limits import SMALLEST_BYTES
from jaxops._backends.xla.at_once import CHUNK_ELEMENTS
from jaxops._core.backend import Verdict
from jaxops._core.devices import Gpu
from jaxops._core.operation import Problem
from jaxops._ir.labels import volume
from jaxops._ir.nest import Nest

SCHEDULERS = 4  # of a core; each needs a warp
# So many loads, one after another, take about as long as a few launches.
LONGEST_LONE_SUM = 64
FEW_RESULTS = Verdict(False, "its few long sums would leave cores idle, and XLA splits a long reduction")


def is_starved(warps: int, trips: int, gpu: Gpu) -> bool:
    """`trips` are those of the loop in which a warp sums a row's terms."""
    return warps < SCHEDULERS * gpu.cores and trips > LONGEST_LONE_SUM


def function_verdict(problem: Problem[Nest]) -> Verdict:
    nest, sizes = problem.spec, problem.sizes
    terms = volume((*nest.entries, *nest.window), sizes)
    if not nest.reduces:
        return Verdict(False, "no terms are combined, and XLA fuses them with their neighbours")
    if terms * nest.dtype.itemsize < SMALLEST_BYTES:
        return Verdict(False, f"under {SMALLEST_BYTES >> 20} MiB of terms, launches cost more than they save")
    # The operands of XLA's loop are stored, as those of a kernel are.
    if terms > CHUNK_ELEMENTS:
        return Verdict(True, "it takes one pass, where XLA would loop over chunks of the terms")
    if any(at < len(nest.factors) and problem.operands[at].size >= terms for at in problem.computed):
        return Verdict(False, "XLA computes an operand inside its sum, where a kernel needs it stored")
    return Verdict(True, "its terms stay in registers, where XLA would store those that several sums share")
