"""Copy row pointers, clamped to the entries. Any that do not ascend are sorted, as for row ids."""

import numpy as np
from llvmlite import ir

from jaxops._backends.llvm.code import I32, Code
from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.program import Program, StageCode
from jaxops._backends.llvm.rows.lanes import lanes_of, read
from jaxops._backends.llvm.rows.walk import Addresses, Walk
from jaxops._backends.llvm.tables import StartsOfPointers
from jaxops._ir.axes import Axis

INT32 = np.dtype("int32")


def generate(work: StartsOfPointers, processor: Processor) -> Program:
    compare = Code(module := ir.Module(), "compare", 2)
    compare.finish(compare.load(compare.arguments[0], I32) - compare.load(compare.arguments[1], I32))
    code, vector = StageCode(module, "starts"), processor.vectors.nbytes // 4
    walk = Walk(code, [4, 4])

    def copy(places: Addresses, width: int) -> None:
        pointers = read(code, places[0], "int32", INT32, width).at_least(0).at_most(work.entries)
        lanes_of(code, INT32).store(pointers.value, places[1], "int32")

    def check(places: Addresses, width: int) -> None:
        start, stop = (read(code, pieces, "int32", INT32, width) for pieces in places)
        falls[0] = code.builder.or_(falls[0], (stop < start).any())

    walk.along([code.operand(0), code.result], Axis(work.pointers, [1, 1]), vector, copy)
    with code.variables([ir.IntType(1)(0)]) as falls:
        walk.along([code.result, code.result + 4], Axis(work.pointers - 1, [1, 1]), vector, check)
    with code.when(falls[0], likely=False):
        code.call("qsort", code.result, work.pointers, 4, code.address_of(compare.function))
    return Program(module, [code.stage(1, 1)], 4 * work.pointers, 0)
