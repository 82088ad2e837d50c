"""Count the rows that start at each entry, and take the running sum. No branch depends on a row's length."""

import json

from llvmlite import ir

from jaxops._backends.llvm.code import I32, Code, Int, Value
from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.program import Program, Stage

LANES = 8
THREAD_ENTRIES = 1 << 17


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


def program(text: str, processor: Processor) -> Program:
    matrices, pointers, entries = json.loads(text)
    code = Code(module := ir.Module(), "row_ids", 4)
    buffers, _, first, last = code.arguments
    result, operand = code.load(buffers + 8), code.load(buffers + 16)
    with code.loop(first, last) as matrix:
        ids = result + matrix * (4 * entries)
        code.call("memset", ids, 0, 4 * entries)
        with code.loop(0, pointers) as row:
            start = code.load(operand + (matrix * pointers + row) * 4, I32).at_least(0)
            with code.when(start.compared("<", entries), likely=True):
                code.store(ids + start * 4, code.load(ids + start * 4, I32) + 1, I32)
        total, (whole, rest) = [ir.VectorType(I32, LANES)([-1] * LANES)], divmod(entries, LANES)
        if whole:
            with code.loop(0, whole, total) as step:
                total[0] = _accumulate(code, ids + step * (4 * LANES), LANES, total[0])
        if rest:
            _accumulate(code, ids + 4 * LANES * whole, rest, total[0])
    code.finish()
    threads = max(matrices * entries // THREAD_ENTRIES, 1)
    return Program(module, [Stage("row_ids", matrices, threads, 0)], 4 * matrices * entries, 0)
