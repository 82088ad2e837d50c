"""Whether "auto" takes a row kernel."""

from jaxops._backends.llvm.rows.effort import effort
from jaxops._backends.llvm.rows.work import RowWork
from jaxops._backends.llvm.toolchain import TOO_SMALL
from jaxops._backends.xla.rows import mostly_overwrites
from jaxops._core.backend import Verdict
from jaxops._core.operation import Problem
from jaxops._ir.axes import extent
from jaxops._ir.labels import volume
from jaxops._ir.nest import Nest
from jaxops._ir.reductions import EXP, UPDATE
from jaxops._ops.index.keys import KeySpace

# With fewer terms, a kernel saves microseconds and takes 0.1 s to compile.
FEWEST_MOVED, FEWEST_COMPUTED, FEWEST_COMBINED = 1 << 19, 1 << 15, 1 << 12
# Sorting a row costs about as much as XLA spends on this many of its elements.
NARROWEST_SORTED = 32
LONGEST_ROW, FEWEST_LONG_ROWS = 1 << 14, 16  # the first in terms
# A larger array is new to the process each time, and XLA faults its pages in one by one.
FRESH_BYTES = 32 << 20
# A row's exponential takes a whole vector, where XLA fills one with several rows.
NARROWEST_EXPONENTIAL = 3
TOO_NARROW = Verdict(False, "XLA takes the exponentials of several such narrow rows at once")
MOST_KEY_BYTES = 64 << 20  # or an operand's size
UPDATES = 1  # among the operands


def _across_memory(work: RowWork) -> Verdict | None:
    """Vectors would be put together one number at a time."""
    if work.width >= 4 and not {work.columns[-1].strides[array] for array in (0, -1)} <= {0, 1}:
        return Verdict(False, "its rows do not lie along memory")
    return None


def _term_count(problem: Problem[Nest]) -> int:
    return volume((*problem.spec.entries, *problem.spec.window), problem.sizes)


def _is_fresh(problem: Problem) -> bool:
    return problem.result.size * problem.result.dtype.itemsize >= FRESH_BYTES


def _looks_up_numbers(nest: Nest, work: RowWork) -> bool:
    return nest.is_gather and work.width == 1 and len(nest.indices) > 1 and not nest.promises.in_bounds


def _gather(problem: Problem[Nest], work: RowWork) -> Verdict:
    if _looks_up_numbers(problem.spec, work) and 0 not in problem.computed:
        return Verdict(True, "XLA takes longer to check several indices than the kernel to store the result")
    if not _is_fresh(problem):
        return Verdict(False, "XLA may fuse it with what follows, and never store it")
    if 0 in problem.computed and problem.operands[0].size > problem.result.size:
        return Verdict(False, "XLA computes only the rows that it reads")
    return Verdict(True, "it writes a large result on every core, and into huge pages")


def _scatter(problem: Problem[Nest], work: RowWork) -> Verdict:
    nest, is_wide, copies = problem.spec, work.width >= NARROWEST_SORTED, work.schedule.copies
    if work.keeps_old and extent(work.targets) > extent(work.rows):
        return Verdict(False, "the kernel visits every place, and most get no update")
    is_copied = work.schedule.copies_old and is_wide and _is_fresh(problem)
    if is_copied and not (
        nest.reduction is UPDATE and mostly_overwrites(nest, KeySpace(nest.addressing, problem.sizes))
    ):
        return Verdict(True, "it writes a large result once, on every core, where XLA first copies x")
    if nest.reduction is UPDATE:
        return Verdict(False, "no rows are combined, and XLA skips the writes that lose")
    if nest.reduction is EXP and work.width < NARROWEST_EXPONENTIAL:
        return TOO_NARROW
    if work.pair:
        return Verdict(True, "it takes one pass over the rows, where XLA takes three and stores one")
    widens = problem.operands[UPDATES].dtype.name in ("bfloat16", "float16") and nest.reduction.rounds
    if widens and (is_wide or copies):
        return Verdict(True, "it widens 16-bit rows as it reads them, where XLA stores a wide copy")
    if copies > 1:
        return Verdict(True, "each core reduces its own stretch of the rows")
    if is_wide or (nest.promises.is_sorted and work.width > 4):
        return Verdict(True, "it reduces each place's rows in registers, on every core")
    return Verdict(False, f"sorting rows of under {NARROWEST_SORTED} elements costs more than XLA's one pass")


def _terms(problem: Problem[Nest], work: RowWork) -> Verdict:
    nest = problem.spec
    if not (nest.indices or nest.is_product):
        if not nest.reduces:
            return Verdict(False, "XLA fuses elementwise work with what makes and uses it")
        if len(work.factors) < 2:
            return Verdict(False, "XLA fuses a reduction of one operand with whatever makes it")
        return Verdict(True, "it scores and reduces the terms in registers, on every core")
    if not nest.reduces and effort(work.body) >= 1 and work.width < NARROWEST_EXPONENTIAL:
        return TOO_NARROW
    if nest.is_product and not nest.reduces and work.width == 1 < volume(nest.window, problem.sizes):
        return Verdict(False, "the result's rows do not lie along memory")
    is_light = not work.depth and (work.width < NARROWEST_SORTED or bool(_across_memory(work)))
    is_sparse = nest.is_product and nest.scatters and 2 * _term_count(problem) < problem.result.size
    if is_light and is_sparse and not work.schedule.copies:
        return Verdict(False, "the kernel visits every place, and most get no term")
    # XLA would copy a long window that one entry reads, which takes as long as the kernel's sum.
    is_window = bool(work.indices) and work.terms_a_place <= volume(nest.window, problem.sizes)
    if work.terms_a_place > LONGEST_ROW and extent(work.rows) < FEWEST_LONG_ROWS and not is_window:
        return Verdict(False, "one core would take each of a few long sums, and XLA shares them out")
    if work.targets is not None and 4 * extent(work.rows) > max(
        MOST_KEY_BYTES, *(4 * x.size for x in problem.operands)
    ):
        return Verdict(False, "it would hold a key for every pair of entries, where XLA takes them in chunks")
    return Verdict(True, "it gathers, computes and reduces in one pass, on every core")


def _fewest_terms(nest: Nest, work: RowWork) -> int:
    if (nest.is_gather and not _looks_up_numbers(nest, work)) or (nest.old and not work.pair):
        return FEWEST_MOVED // min(max(work.schedule.copies, 1), 4)
    if not nest.old and (len(work.factors) > 1 or not (nest.indices or nest.is_product)):
        return FEWEST_COMBINED
    return FEWEST_COMPUTED if work.factors or work.pair else FEWEST_MOVED


def verdict(problem: Problem[Nest], work: RowWork) -> Verdict:
    nest = problem.spec
    if _term_count(problem) < _fewest_terms(nest, work):
        return TOO_SMALL
    if nest.old or nest.is_gather:
        return _across_memory(work) or (_scatter if nest.old else _gather)(problem, work)
    return _terms(problem, work)
