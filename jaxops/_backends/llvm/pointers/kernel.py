"""Count the rows that start at each entry, and take the running sum. No branch depends on a row's length.

A task takes a block of entries that stays in the cache. If a first stage finds that the pointers ascend, it
searches for its own; otherwise it looks at them all.
"""

import json

from llvmlite import ir

from jaxops._backends.llvm.code import I32, Code, Int, Value
from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.program import Program, Stage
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


def _check(code: Code, pointers: int) -> None:
    """Leave a word for each matrix, which is 0 if its pointers ascend."""
    buffers, _, first, last = code.arguments
    with code.loop(first, last) as matrix:
        own, flag = code.load(buffers + 16) + matrix * (4 * pointers), code.load(buffers) + matrix * 8
        code.store(flag, 0)
        with code.counting(0, pointers - 1) as row:
            start, stop = (code.load(own + (row + at) * 4, I32) for at in (0, 1))
            with code.when(stop.compared("<", start), likely=False):
                code.store(flag, 1)
    code.finish()


def _count_below(code: Code, own: Int, pointers: int, entry: Int) -> Int:
    """Of ascending pointers."""
    found = code.integer(0)
    for power in reversed(range(pointers.bit_length())):
        more = (found + (1 << power)).at_most(pointers)
        found = code.select(
            code.load(own + (more - 1) * 4, I32).at_least(0).compared("<", entry), more, found
        )
    return found


def _fill(code: Code, pointers: int, entries: int, block: int) -> None:
    (buffers, _, first, last), blocks = code.arguments, ceil_div(entries, block)
    shared, result, operand = (code.load(buffers + 8 * at) for at in range(3))
    with code.loop(first, last) as task:
        matrix, begin = task // blocks, task % blocks * block
        own, ids = operand + matrix * (4 * pointers), result + (matrix * entries + begin) * 4
        length = (code.integer(entries) - begin).at_most(block)
        code.call("memset", ids, 0, length * 4)
        ascend = code.load(shared + matrix * 8).compared("==", 0)
        low, high = (
            code.select(ascend, _count_below(code, own, pointers, entry), otherwise)
            for entry, otherwise in ((begin, 0), (begin + length, pointers))
        )
        with code.variables([low.value]) as before, code.counting(low, high) as row:
            start = code.load(own + row * 4, I32).at_least(0) - begin
            before[0] = (Int(code, before[0]) + code.select(start.compared("<", 0), 1, 0)).value
            with code.when(start.is_within(length), likely=True):
                code.store(ids + start * 4, code.load(ids + start * 4, I32) + 1, I32)
        earlier = code.builder.trunc((Int(code, before[0]) - 1).value, I32)
        lanes = _shuffled(code, code.builder.bitcast(earlier, ir.VectorType(I32, 1)), [0] * LANES)
        with code.variables([lanes]) as total, code.counting(0, length // LANES) as step:
            total[0] = _accumulate(code, ids + step * (4 * LANES), LANES, total[0])
        if rest := entries % LANES:
            with code.when((length % LANES).compared("!=", 0)):
                _accumulate(code, ids + (length - rest) * 4, rest, total[0])
    code.finish()


def program(text: str, processor: Processor) -> Program:
    (matrices, pointers, entries), module = json.loads(text), ir.Module()
    _check(Code(module, "check", 4), pointers)
    _fill(Code(module, "fill", 4), pointers, entries, BLOCK)
    stages = [
        Stage("check", matrices, max(matrices * pointers // THREAD_ENTRIES, 1), 0),
        Stage("fill", matrices * ceil_div(entries, BLOCK), max(matrices * entries // THREAD_ENTRIES, 1), 0),
    ]
    return Program(module, stages, 4 * matrices * entries, 8 * matrices)
