"""Where each row starts in a list that is promised to be sorted, with any padding at its ends.

It is one pass forwards, so the starts ascend and stay within the list even if the promise is false.
"""

from llvmlite import ir

from jaxops._backends.llvm.code import I32, Code, Int, Value
from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.program import Program, StageCode
from jaxops._backends.llvm.tables import Starts

LANES = 8


def _leading(code: Code, holds: Value) -> Int:
    """How many lanes hold before the first that does not."""
    bits = code.builder.zext(code.builder.bitcast(holds, ir.IntType(LANES)), ir.IntType(64))
    return Int(code, code.call_named("llvm.cttz.i64", bits.type, code.builder.not_(bits), ir.IntType(1)(0)))


def generate(work: Starts, processor: Processor) -> Program:
    code = StageCode(module := ir.Module(), "starts", hides_counters=False)
    (entries, rows), starts, keys = work, code.result, code.operand(0)
    kind, builder = ir.VectorType(I32, LANES), code.builder

    def past(first: Int, relation: str, bound: Int | int) -> Int:
        """The first rank from `first` whose key, without a sign, is not in that relation to `bound`."""
        bounds, carried = code.every_lane(bound, kind), [first]
        with code.repeat(carried) as leave_if:
            rank = carried[0]
            with code.variables([0]) as passed:
                with code.when(has_vector := rank.compared("<=", entries - LANES), likely=True):
                    vector = builder.load(code.pointer(keys + rank * 4, kind), align=4)
                    passed[0] = _leading(code, builder.icmp_unsigned(relation, vector, bounds))
                with code.when(builder.and_(builder.not_(has_vector), rank.compared("<", entries))):
                    holds = builder.icmp_unsigned(
                        relation, code.load(keys + rank * 4, I32).value, code.integer(bound).value
                    )
                    passed[0] = code.select(holds, 1, 0)
            leave_if(passed[0].compared("!=", step := code.select(has_vector, LANES, 1)))
            carried[0] = rank + step
        return rank + passed[0]

    reached = [past(code.integer(0), ">=", rows)]
    with code.loop(0, rows + 1, reached) as row:
        code.store(starts + row * 4, start := past(reached[0], "<", row), I32)
        reached[0] = start
    return Program(module, [code.stage(1, 1)], 4 * (rows + 1), 0)
