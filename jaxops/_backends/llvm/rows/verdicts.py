"""Whether "auto" takes a row kernel."""

from jaxops._backends.llvm.rows.describe import scatter_work, sparse_work
from jaxops._backends.llvm.rows.work import Work, extent
from jaxops._backends.llvm.toolchain import UNTESTED, is_tested_platform
from jaxops._core.backend import Verdict
from jaxops._core.devices import Cpu
from jaxops._core.operation import Problem
from jaxops._core.reductions import UPDATE
from jaxops._ops.index.spec import Gather, Scatter
from jaxops._ops.sparse.grouping import grouping_of
from jaxops._ops.sparse.spec import Sparse

# Fewer elements stay in the cache, where XLA's one thread is as quick as a sort and a kernel.
FEWEST_STORED, FEWEST_PRODUCTS = 1 << 22, 1 << 20
# Sorting a row costs about as much as XLA spends on this many of its elements.
NARROWEST = 32
LONGEST_ACCURATE_SUM = 1 << 14
WIDE_ROW_BYTES = 256
LARGE_RESULT_BYTES = 32 << 20  # past the cache, and in pages that are new to the process
UPDATES = 1  # among the operands


def _objection(work: Work, fewest: int) -> Verdict | None:
    rows, terms = extent(work.rows), work.width * extent(work.depth)
    if not is_tested_platform():
        return UNTESTED
    if rows * terms < fewest:
        return Verdict(False, "it is too small to repay a kernel")
    if terms < NARROWEST:
        return Verdict(False, f"on rows of under {NARROWEST} elements, XLA's plain loop is quicker")
    if extent(work.depth) > LONGEST_ACCURATE_SUM:
        return Verdict(False, "the kernel would add a long sum in one run, and XLA's is more accurate")
    if work.in_place and extent(work.targets or ()) > rows:
        return Verdict(False, "the kernel visits every place, and most get no update")
    return None


def gather(problem: Problem[Gather], cpu: Cpu) -> Verdict:
    return Verdict(False, "XLA fuses a gather with what follows, and may never store it")


def scatter(problem: Problem[Scatter], cpu: Cpu) -> Verdict:
    if problem.spec.reduction is UPDATE:
        return Verdict(False, "no rows are combined, and XLA skips the writes that lose")
    work = scatter_work(problem)
    if not any(axis.strides[0] == 1 for axis in work.columns[-1:]):
        return Verdict(False, "the rows of updates do not lie along memory")
    if work.columns[-1].strides[-1] != 1:
        return Verdict(False, "the rows of the result do not lie along memory")
    if objection := _objection(work, FEWEST_STORED):
        return objection
    if work.pair:
        return Verdict(True, "it takes one pass over the rows, where XLA takes three and stores one")
    if problem.operands[UPDATES].dtype.name in ("bfloat16", "float16") and problem.spec.reduction.rounds:
        return Verdict(True, "it widens 16-bit rows as it reads them, where XLA stores a wide copy")
    if work.row_bytes >= WIDE_ROW_BYTES and not work.in_place:
        if problem.result.size * work.result.itemsize >= LARGE_RESULT_BYTES:
            return Verdict(True, "it writes each row of a large result once, on every core")
        if problem.spec.addressing.is_sorted and UPDATES not in problem.computed:
            return Verdict(True, "sorted rows are read in order, on every core")
    return Verdict(False, "XLA reads the rows in order, which gains more than other cores do")


def sparse(problem: Problem[Sparse], cpu: Cpu) -> Verdict:
    if grouping_of(problem.spec, problem.spec.sizes(problem.operands)):
        return Verdict(False, "many rows share a matrix, for which XLA has a matmul")
    reason = "it gathers, multiplies and sums in one pass, on every core"
    return _objection(sparse_work(problem), FEWEST_PRODUCTS) or Verdict(True, reason)


def softmax(problem: Problem, cpu: Cpu) -> Verdict:
    return Verdict(True, "x")
