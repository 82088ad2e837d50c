"""The ways in which some work could reach its result, most promising first."""

from jaxops._backends.llvm.rows.effort import effort
from jaxops._backends.llvm.rows.work import RowWork
from jaxops._ir.axes import extent

MOST_ARRAYS = 61  # with shared memory, the keys and old values, all that the handler has room for
MOST_ROWS = 2**31 - 2  # and targets, together; the sort counts in int32
LONGEST_SUM = 1 << 20  # of one row, which is added up in one run
# A copy of the targets is cleared and joined, which must cost less than the rows that go into it.
ROWS_FOR_EACH_COPIED, ROWS_FOR_TWO_COPIES = 8, 3
FEWEST_ROWS_A_COPY, MOST_COPIES = 1 << 13, 64
MOST_COPIED_BYTES = 32  # for each row
CACHED_COPY_BYTES = 1 << 19  # are cleared in less time than a sort takes to visit their targets
# For at least so many copies, the bytes of the widest row. A sort serves wider ones, and has more threads.
WIDEST_COPIED_BYTES = {1: 64, 2: 128, 8: 256}
MOST_ROWS_IN_FLOAT32 = 1 << 16  # of one copy; few of them are likely to meet at one target
# On rows of this many bytes, counting the additions and summing in two levels costs less than float64 does.
NARROWEST_IN_TWO_LEVELS, FIRST_LEVEL = 64, 1 << 10


def _in_copies(work: RowWork) -> RowWork | None:
    rows, targets = extent(work.rows), extent(work.targets)
    # It writes every target, and cannot tell which of them got no row.
    is_neutral = work.reads_old and not (work.reduction == "mul" and work.total.startswith("complex"))
    if work.reduction in ("update", "argmin", "argmax") or (work.keeps_old and not is_neutral):
        return None
    affordable = max(rows // targets // ROWS_FOR_EACH_COPIED, 2 * (rows >= ROWS_FOR_TWO_COPIES * targets))
    copies = 1 << max(min(affordable, rows // FEWEST_ROWS_A_COPY, MOST_COPIES), 1).bit_length() - 1
    is_long = rows * extent(work.depth) // copies > MOST_ROWS_IN_FLOAT32
    sums = work.reduction in ("add", "exp") and work.total in ("float32", "complex64")
    fits_two_levels = work.reduction == "add" and rows <= FIRST_LEVEL * MOST_ROWS_IN_FLOAT32
    if sums and is_long and fits_two_levels and work.row_bytes >= NARROWEST_IN_TWO_LEVELS:
        work = work.scheduled(copies=copies, longest_sum=FIRST_LEVEL)
    else:
        work = work.scheduled(
            copies=copies, sums_in_float64=work.schedule.sums_in_float64 or (sums and is_long)
        )
    while work.schedule.copies * targets * work.row_bytes > max(MOST_COPIED_BYTES * rows, CACHED_COPY_BYTES):
        work = work.scheduled(copies=work.schedule.copies // 2)
    return work if work.schedule.copies else None


def plans(work: RowWork) -> list[RowWork] | str:
    if work.targets is not None and extent(work.rows) + extent(work.targets) > MOST_ROWS:
        return f"the kernel takes up to {MOST_ROWS:,} entries and places together"
    if extent(work.depth) > LONGEST_SUM:
        return f"the kernel sums up to {LONGEST_SUM:,} terms for one entry"
    if len(work.arrays) > MOST_ARRAYS:
        return f"a step has at most {MOST_ARRAYS - 1} operands"
    if work.targets is None or work.schedule.follows_pointers or not (copied := _in_copies(work)):
        return [work]
    widest = max(width for fewest, width in WIDEST_COPIED_BYTES.items() if copied.schedule.copies >= fewest)
    is_starved = copied.schedule.copies == 1 and effort(work.body) >= 1
    return [copied, work] if copied.row_bytes <= widest and not is_starved else [work, copied]
