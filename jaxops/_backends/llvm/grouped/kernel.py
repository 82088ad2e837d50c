"""Put a grouped kernel's stages together."""

from llvmlite import ir

from jaxops._backends.llvm.code import Code
from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.grouped.blocks import Blocks, blocks_of
from jaxops._backends.llvm.grouped.frame import Frame
from jaxops._backends.llvm.grouped.matrix_sums import sum_into_matrices
from jaxops._backends.llvm.grouped.row_sums import sum_into_targets
from jaxops._backends.llvm.grouped.scores import scores
from jaxops._backends.llvm.grouped.stretches import Stretches
from jaxops._backends.llvm.grouped.work import MATRIX, RIGHT, SCORE, GroupedWork
from jaxops._backends.llvm.program import Program, Stage

# Less work than this does not repay waking a thread.
THREAD_PRODUCTS, THREAD_BYTES = 1 << 21, 1 << 21
_FORMS = {RIGHT: sum_into_targets, MATRIX: sum_into_matrices, SCORE: scores}


def generate(work: GroupedWork, blocks: Blocks) -> Program:
    module = ir.Module()
    frame = Frame(Code(module, "multiply", 4, hides_counters=True), work, blocks)
    stretches = Stretches(frame)
    tasks = _FORMS[work.form](frame, stretches)
    frame.code.finish()
    stages = [Stage("multiply", tasks, max(work.products // THREAD_PRODUCTS, 1), frame.scratch_bytes)]
    if work.form == SCORE:
        return Program(module, stages, work.rows * work.total.itemsize, 0)
    result_bytes = work.targets * stretches.elements * work.dtype(work.form).itemsize
    if stretches.needs_closing:
        closing = Stretches(Frame(Code(module, "closing", 4, hides_counters=True), work, blocks))
        closing.close()
        closing.code.finish()
        stages.append(Stage("closing", closing.closing_tasks, max(result_bytes // THREAD_BYTES, 1), 0))
    return Program(module, stages, result_bytes, stretches.shared_bytes)


def program(text: str, processor: Processor) -> Program:
    work = GroupedWork.parse(text)
    return generate(work, blocks_of(work, processor.vectors))
