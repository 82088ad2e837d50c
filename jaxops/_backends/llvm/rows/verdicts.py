"""Whether "auto" takes a row kernel."""

from jaxops._backends.llvm.rows.describe import gather_work, scatter_work, softmax_work, sparse_work
from jaxops._backends.llvm.rows.sinks import plans
from jaxops._backends.llvm.rows.work import Work, extent
from jaxops._backends.llvm.toolchain import UNTESTED, is_tested_platform
from jaxops._core.backend import Verdict
from jaxops._core.consumers import Fate
from jaxops._core.devices import Cpu
from jaxops._core.labels import volume
from jaxops._core.operation import Problem
from jaxops._core.reductions import EXP, UPDATE
from jaxops._ops.index.softmax import Softmax
from jaxops._ops.index.spec import Gather, Scatter
from jaxops._ops.sparse.scored import Scored
from jaxops._ops.sparse.spec import Sparse

# With fewer terms, a kernel saves microseconds and takes 0.1 s to compile.
FEWEST_MOVED, FEWEST_COMPUTED, FEWEST_SCORED = 1 << 19, 1 << 16, 1 << 12
# Sorting a row costs about as much as XLA spends on this many of its elements.
NARROWEST_SORTED = 32
LONGEST_ACCURATE_SUM = 1 << 14
# A larger array is new to the process each time, and XLA faults its pages in one by one.
FRESH_BYTES = 32 << 20
# A row's exponential takes a whole vector, where XLA fills one with several rows.
NARROWEST_EXPONENTIAL = 3
TOO_NARROW = Verdict(False, "XLA takes the exponentials of several such narrow rows at once")
MOST_KEY_BYTES = 64 << 20  # or an operand's size
UPDATES = 1  # among the operands


def _objection(work: Work, fewest: int) -> Verdict | None:
    if not is_tested_platform():
        return UNTESTED
    if extent(work.rows) * extent(work.depth) * work.width < fewest:
        return Verdict(False, "it is too small to repay a kernel")
    if extent(work.depth) > extent(work.block) * LONGEST_ACCURATE_SUM:
        return Verdict(False, "the kernel would add a long sum in one run, and XLA's is more accurate")
    return None


def _across_memory(work: Work) -> Verdict | None:
    """Vectors would be put together one number at a time."""
    if work.width >= 4 and not {work.columns[-1].strides[array] for array in (0, -1)} <= {0, 1}:
        return Verdict(False, "its rows do not lie along memory")
    return None


def _is_fresh(problem: Problem) -> bool:
    return problem.result.size * problem.result.dtype.itemsize >= FRESH_BYTES


def _first_plan(work: Work) -> Work:
    found = plans(work)
    assert not isinstance(found, str)
    return found[0]


def gather(problem: Problem[Gather], cpu: Cpu) -> Verdict:
    work, fate = gather_work(problem), problem.fate
    if objection := _objection(work, FEWEST_MOVED) or _across_memory(work):
        return objection
    if fate is Fate.OVERWRITTEN and not _is_fresh(problem):
        return Verdict(False, "XLA fuses it with the elementwise work that follows")
    if fate is not Fate.UNKNOWN and 0 in problem.computed and problem.operands[0].size > problem.result.size:
        return Verdict(False, "XLA computes only the rows that it reads")
    return Verdict(fate is not Fate.UNKNOWN, fate.value)


def scatter(problem: Problem[Scatter], cpu: Cpu) -> Verdict:
    work, spec = _first_plan(scatter_work(problem)), problem.spec
    rows, targets, is_wide = extent(work.rows), extent(work.targets), work.width >= NARROWEST_SORTED
    # Where most writes lose, XLA copies nothing: each place reads its winner.
    is_copied = work.copies_old and not (spec.reduction is UPDATE and rows >= 2 * targets)
    if is_tested_platform() and is_copied and is_wide and _is_fresh(problem) and not _across_memory(work):
        return Verdict(True, "it writes a large result once, on every core, where XLA first copies x")
    fewest = FEWEST_COMPUTED if work.pair else FEWEST_MOVED // min(max(work.copies, 1), 4)
    if objection := _objection(work, fewest) or _across_memory(work):
        return objection
    if work.keeps_old and targets > rows:
        return Verdict(False, "the kernel visits every place, and most get no update")
    if spec.reduction is UPDATE:
        return Verdict(False, "no rows are combined, and XLA skips the writes that lose")
    if spec.reduction is EXP and work.width < NARROWEST_EXPONENTIAL:
        return TOO_NARROW
    if work.pair:
        return Verdict(True, "it takes one pass over the rows, where XLA takes three and stores one")
    widens = problem.operands[UPDATES].dtype.name in ("bfloat16", "float16") and spec.reduction.rounds
    if widens and (is_wide or work.copies):
        return Verdict(True, "it widens 16-bit rows as it reads them, where XLA stores a wide copy")
    if work.copies > 1:
        return Verdict(True, "each core reduces its own stretch of the rows")
    if is_wide or (spec.addressing.is_sorted and work.width > 4):
        return Verdict(True, "it reduces each place's rows in registers, on every core")
    return Verdict(False, f"sorting rows of under {NARROWEST_SORTED} elements costs more than XLA's one pass")


def softmax(problem: Problem[Softmax], cpu: Cpu) -> Verdict:
    work = softmax_work(problem)
    if work.width < NARROWEST_EXPONENTIAL:
        return TOO_NARROW
    reason = "it reads, exponentiates and divides in one pass, on every core"
    return _objection(work, FEWEST_COMPUTED) or _across_memory(work) or Verdict(True, reason)


def _dense_scores(problem: Problem[Sparse], work: Work) -> Verdict:
    terms = volume(problem.spec.window, problem.sizes)
    if not is_tested_platform():
        return UNTESTED
    if terms < FEWEST_SCORED:
        return Verdict(False, "it is too small to repay a kernel")
    if len(work.factors) < 2:
        return Verdict(False, "XLA fuses a reduction of one operand with whatever makes it")
    return Verdict(True, "it scores and reduces the terms in registers, on every core")


def sparse(problem: Problem[Sparse], cpu: Cpu) -> Verdict:
    work = sparse_work(problem)
    if isinstance(problem.spec, Scored) and not problem.spec.indices:
        return _dense_scores(problem, work)
    if work.targets is not None and 4 * extent(work.rows) > max(
        MOST_KEY_BYTES, *(4 * x.size for x in problem.operands)
    ):
        return Verdict(False, "it would hold a key for every pair of entries, where XLA takes them in chunks")
    fewest = FEWEST_COMPUTED if work.indices or len(work.factors) > 1 else FEWEST_MOVED
    reason = "it gathers, multiplies and sums in one pass, on every core"
    return _objection(work, fewest) or Verdict(True, reason)
