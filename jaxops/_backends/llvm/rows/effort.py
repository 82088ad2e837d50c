"""How much work rows are, counted in bytes, and so how they are shared among threads."""

from jaxops._backends.llvm.cpus import LINE_BYTES
from jaxops._backends.llvm.rows.operations import instructions
from jaxops._backends.llvm.rows.work import RowWork
from jaxops._ir.axes import extent
from jaxops._ir.body import STACK, Body

TASK_BYTES = 1 << 18
THREAD_BYTES = 1 << 19  # less work than this does not repay waking a thread
AHEAD_BYTES = 8192  # are read in the time of one trip to memory
NEAREST, FARTHEST = 4, 48
PREFETCHED_FROM_BYTES = 32  # over narrower rows that are in order, the CPU runs far enough ahead by itself
COSTLY = 12  # instructions: an operation with so many hides the loads around it
INSTRUCTIONS_A_READ = 7  # of such an operation take as long as a vector does from memory


def instructions_of(body: Body) -> int:
    return sum(instructions(op.name) for op in body.ops if op.arguments and op.name != STACK)


def bytes_a_row(work: RowWork) -> int:
    """Those that it moves, or that could be moved while it computes."""
    computed = 0 if work.schedule.tile else work.width * extent(work.depth) * instructions_of(work.body) // 4
    return max(work.row_bytes * work.terms_a_place, computed) + LINE_BYTES // 2


def effort(body: Body) -> float:
    """A term in registers takes about as long as this share of its bytes does from memory."""
    costly = sum(count for op in body.ops if (count := instructions(op.name)) >= COSTLY)
    return max(costly / INSTRUCTIONS_A_READ, min(len(body.ops) // 6 + 1, 3) / 4)


def threads_for(nbytes: int) -> int:
    return max(nbytes // THREAD_BYTES, 1)


def rows_ahead(work: RowWork) -> int:
    """How early to prefetch."""
    return min(max(AHEAD_BYTES // bytes_a_row(work), NEAREST), FARTHEST)


def result_bytes(work: RowWork) -> int:
    places = extent(work.rows if work.targets is None else work.targets)
    return places * work.row_size * work.result.itemsize * (2 if work.reduction == "exp" else 1)
