"""How much work rows are, counted in bytes, and so how they are shared among threads."""

from jaxops._backends.llvm.cpus import LINE_BYTES
from jaxops._backends.llvm.rows.work import Work, extent

TASK_BYTES = 1 << 18
THREAD_BYTES = 1 << 19  # less work than this does not repay waking a thread
AHEAD_BYTES = 4096  # are read in the time of one trip to memory
NEAREST, FARTHEST = 4, 48


def bytes_a_row(work: Work) -> int:
    return work.row_bytes * max(extent(work.depth) // extent(work.block), 1) + LINE_BYTES // 2


def threads_for(nbytes: int) -> int:
    return max(nbytes // THREAD_BYTES, 1)


def rows_ahead(work: Work) -> int:
    """How early to prefetch."""
    return min(max(AHEAD_BYTES // bytes_a_row(work), NEAREST), FARTHEST)


def result_bytes(work: Work) -> int:
    places = extent(work.rows if work.targets is None else work.targets)
    return places * work.row_size * work.result.itemsize * (2 if work.reduction == "exp" else 1)
