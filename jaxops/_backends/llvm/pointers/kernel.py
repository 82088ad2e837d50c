"""Count the rows that start at each entry, and take the running sum. No branch depends on a row's length.

A task takes a block of entries that stays in the cache. If a first stage finds that the pointers ascend, it
searches for its own; otherwise it looks at them all.
"""

from llvmlite import ir

from jaxops._backends.llvm.code import I32, Code, Int, Value
from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.program import Program, StageCode
from jaxops._backends.llvm.tables import RowsOfEntries
from jaxops._core.arrays import ceil_div

LANES = 8
BLOCK, THREAD_ENTRIES = 1 << 14, 1 << 17


def _shuffled(code: Code, vector: Value, lanes: list[int]) -> Value:
    """Lanes past the vector's own are zero."""
    return code.builder.shuffle_vector(vector, vector.type(None), ir.VectorType(I32, len(lanes))(lanes))


def _accumulate(code: Code, address: Int, width: int, before: Value) -> Value:
    """Replace `width` numbers by their running sum. `before` holds the sum so far in every lane."""
    builder, pointer = code.builder, code.pointer(address, ir.VectorType(I32, width))
    sums = builder.load(pointer, align=4)
    for shift in (1 << power for power in range((width - 1).bit_length())):
        sums = builder.add(sums, _shuffled(code, sums, [*[width] * shift, *range(width - shift)]))
    builder.store(builder.add(sums, _shuffled(code, before, list(range(width)))), pointer, align=4)
    return builder.add(before, _shuffled(code, sums, [width - 1] * LANES))


def _check(code: StageCode, pointers: int) -> None:
    """Leave a word for each matrix, which is 0 if its pointers ascend."""
    operand = code.operand(0)
    with code.tasks() as matrix:
        own, flag = operand + matrix * (4 * pointers), code.shared + matrix * 8
        code.store(flag, 0)
        with code.counting(0, pointers - 1) as row:
            start, stop = (code.load(own + (row + at) * 4, I32) for at in (0, 1))
            with code.when(stop.compared("<", start), likely=False):
                code.store(flag, 1)


def _count_below(code: Code, own: Int, pointers: int, entry: Int) -> Int:
    """Of ascending pointers."""
    found = code.integer(0)
    for power in reversed(range(pointers.bit_length())):
        more = (found + (1 << power)).at_most(pointers)
        found = code.select(
            code.load(own + (more - 1) * 4, I32).at_least(0).compared("<", entry), more, found
        )
    return found


def _fill(code: StageCode, pointers: int, entries: int, block: int) -> None:
    blocks, shared, result, operand = ceil_div(entries, block), code.shared, code.result, code.operand(0)
    with code.tasks() as task:
        matrix, begin = task // blocks, task % blocks * block
        own, ids = operand + matrix * (4 * pointers), result + (matrix * entries + begin) * 4
        length = (code.integer(entries) - begin).at_most(block)
        code.call("memset", ids, 0, length * 4)
        ascend = code.load(shared + matrix * 8).compared("==", 0)
        low, high = (
            code.select(ascend, _count_below(code, own, pointers, entry), otherwise)
            for entry, otherwise in ((begin, 0), (begin + length, pointers))
        )
        with code.variables([low]) as before, code.counting(low, high) as row:
            start = code.load(own + row * 4, I32).at_least(0) - begin
            before[0] += code.select(start.compared("<", 0), 1, 0)
            with code.when(start.is_within(length), likely=True):
                code.take_next(ids + start * 4)
        lanes = code.every_lane(before[0] - 1, ir.VectorType(I32, LANES))
        with code.variables([lanes]) as total, code.counting(0, length // LANES) as step:
            total[0] = _accumulate(code, ids + step * (4 * LANES), LANES, total[0])
        if rest := entries % LANES:
            with code.when((length % LANES).compared("!=", 0)):
                _accumulate(code, ids + (length - rest) * 4, rest, total[0])


def generate(work: RowsOfEntries, processor: Processor) -> Program:
    (matrices, pointers, entries), module = work, ir.Module()
    _check(check := StageCode(module, "check", hides_counters=False), pointers)
    _fill(fill := StageCode(module, "fill", hides_counters=False), pointers, entries, BLOCK)
    stages = [
        check.stage(matrices, matrices * pointers // THREAD_ENTRIES),
        fill.stage(matrices * ceil_div(entries, BLOCK), matrices * entries // THREAD_ENTRIES),
    ]
    return Program(module, stages, 4 * matrices * entries, 8 * matrices)
