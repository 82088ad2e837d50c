"""Put a grouped kernel's stages together."""

from llvmlite import ir

from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.grouped.blocks import Blocks, blocks_of
from jaxops._backends.llvm.grouped.frame import Frame
from jaxops._backends.llvm.grouped.matrix_sums import sum_into_matrices
from jaxops._backends.llvm.grouped.row_sums import sum_into_targets
from jaxops._backends.llvm.grouped.scores import scores
from jaxops._backends.llvm.grouped.targets import Targets
from jaxops._backends.llvm.grouped.work import MATRIX, RIGHT, SCORE, GroupedWork
from jaxops._backends.llvm.program import Program, StageCode

# Less work than this does not repay waking a thread.
THREAD_PRODUCTS, THREAD_BYTES = 1 << 21, 1 << 21
_FORMS = {RIGHT: sum_into_targets, MATRIX: sum_into_matrices, SCORE: scores}


def generate(work: GroupedWork, processor: Processor, blocks: Blocks | None = None) -> Program:
    module, blocks = ir.Module(), blocks or blocks_of(work, processor.vectors)
    targets = Targets(frame := Frame(StageCode(module, "multiply"), work, blocks))
    stages = [frame.code.stage(_FORMS[work.form](frame, targets), work.products // THREAD_PRODUCTS)]
    if work.form == SCORE:
        return Program(module, stages, work.rows * work.total.itemsize, 0)
    result_bytes = work.targets * targets.elements * work.dtype(work.form).itemsize
    if targets.path.can_split or not work.pooled:
        tasks = Targets(Frame(code := StageCode(module, "closing"), work, blocks)).closing()
        stages.append(code.stage(tasks, result_bytes // THREAD_BYTES))
    return Program(module, stages, result_bytes, targets.path.shared_bytes)
