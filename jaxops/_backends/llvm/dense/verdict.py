"""Whether "auto" takes the CPU kernel. It asks only about shapes, so it costs a small step nothing."""

from jaxops._backends.common.contraction_layout import LHS, OUT, RHS
from jaxops._backends.llvm.cpus import LINE_BYTES, Processor
from jaxops._backends.llvm.dense.work import DenseWork
from jaxops._backends.xla.dense import is_written_out
from jaxops._core.backend import Verdict
from jaxops._core.operation import Problem
from jaxops._ir.contraction import Contraction

# About a million float32 multiplications. Below it, a kernel saves microseconds and takes 0.1 s to compile.
LEAST_CYCLES = 50_000
# From this extent on, XLA's own matmul is near the peak too. Other CPUs have not been timed, and take 256.
LARGE_EXTENT = {"avx2": 1024}
# With more products than this for each byte, instructions for bfloat16 may outweigh XLA's copies.
MATRIX_WORK = 16
# XLA's loops over more axes than this spend their time on indices.
FEW_AXES = 4
# XLA pays for each sum along memory as for this many terms. On the shortest, that outweighs any fusion.
SHORT_SUM, SHORTEST_SUM = 128, 8


def _is_matrix(work: DenseWork, tensor: int) -> bool:
    """Whether a batched matmul could take the tensor as it lies."""
    groups = [work.axes[at].group for at, _ in work.axes_of[tensor]]
    return "B" not in groups[:-1] and all(len(work.groups[group]) <= 1 for group in groups)


def _elementwise_verdict(work: DenseWork, computes_much: bool) -> Verdict:
    """XLA fuses this with its neighbours, and may never store the result, so only a bad layout pays."""
    largest = max((OUT, LHS, RHS), key=work.nbytes.__getitem__)
    large = [tensor for tensor in (LHS, RHS, OUT) if 4 * work.nbytes[tensor] >= work.nbytes[largest]]
    innermost = [work.axes[work.axes_of[tensor][0][0]] for tensor in large if work.axes_of[tensor]]
    is_across = any(
        axis.strides[tensor] * work.itemsizes[tensor] >= LINE_BYTES for axis in innermost for tensor in large
    )
    if is_across and len(work.axes) > 2 + (not work.dtypes[RHS]):
        return Verdict(True, "XLA would take one number at a time from each cache line")
    if (
        len(work.axes) > FEW_AXES
        and len(large) > 1
        and any(x.size * work.itemsizes[largest] < LINE_BYTES for x in innermost)
    ):
        return Verdict(True, "XLA would loop over many short axes")
    is_short = work.extents["K"] <= (SHORTEST_SUM if computes_much else SHORT_SUM)
    if is_short and any(axis.group == "K" for axis in innermost):
        return Verdict(True, "XLA takes short sums one at a time")
    if work.extents["K"] > 2 and not computes_much and all(axis.group != "K" for axis in innermost):
        return Verdict(True, "XLA is slow to sum along an outer axis")
    return Verdict(False, "XLA fuses elementwise work and plain sums with their neighbours")


def verdict(work: DenseWork, processor: Processor, problem: Problem) -> Verdict:
    extents, nbytes = work.extents, sum(work.nbytes)
    if work.rough_cycles < LEAST_CYCLES:
        return Verdict(False, "it is too small to repay a kernel's compilation")
    is_dot = extents["K"] > extents["M"] == extents["N"] == 1
    if is_dot and isinstance(problem.spec, Contraction) and is_written_out(problem):
        return Verdict(False, "so short a sum is written out, which XLA fuses with its neighbours")
    large = {x for x in work.operands if 4 * work.nbytes[x] >= nbytes}
    if getattr(problem.spec, "is_stored", False) and not large & problem.computed:
        return Verdict(True, "a later step needs this product in memory, so XLA could not fuse it away")
    if not work.dtypes[RHS] or extents["K"] == 1 or extents["M"] == extents["N"] == 1:
        return _elementwise_verdict(work, bool(large & problem.computed))
    has_instructions = bool({"amx-bf16", "avx512bf16"} & processor.features)
    if has_instructions and work.dtypes[LHS] == "bfloat16" and work.products > MATRIX_WORK * nbytes:
        return Verdict(False, "XLA can use this CPU's bfloat16 instructions")
    if not all(_is_matrix(work, tensor) for tensor in (LHS, RHS, OUT)):
        return Verdict(True, "XLA would make transposed copies")
    if work.arithmetic.kind != "c" and min(extents[group] for group in "MNK") >= LARGE_EXTENT.get(
        processor.vectors.name, 256
    ):
        return Verdict(False, "it is a plain, large matmul, which XLA does as well")
    if large & problem.transposed:
        return Verdict(False, "it is a plain matmul, into which XLA folds the transpose of a large operand")
    is_native = work.dtypes[LHS] == work.dtypes[RHS] in ("float32", "float64")
    if is_native and extents["B"] == 1 and 1 in (extents["M"], extents["N"]):
        innermost, _ = work.axes_of[LHS if extents["N"] == 1 else RHS][0]
        if work.axes[innermost].group != "K" and extents["K"] >= extents["M"] * extents["N"]:
            return Verdict(True, "XLA is slow to sum the rows of a tall matrix, and may transpose it first")
        return Verdict(False, "it is a plain product with a vector, which XLA does as well")
    return Verdict(True, "a kernel made for these extents is faster than XLA's general matmul")
