"""Write a body out as a Triton function.

A kernel could walk the body as a constant, but Triton takes time quadratic in its length to compile that.
"""

import functools
import hashlib
import linecache
from collections.abc import Iterator, Sequence
from typing import Any

import triton
import triton.language as tl

from jaxops._backends.triton.sparse import operations
from jaxops._backends.triton.sparse.launches import bits_of, function_name
from jaxops._ir.body import CAST, CONSTANT, OPERAND, STACK, Body

# For each operand of a body, the factor that it reads and the offset at which it does.
Reads = Sequence[tuple[int, int]]


def _statements(body: Body, reads: Reads) -> Iterator[str]:
    for at, op in enumerate(body.ops):
        arguments, dtype = (
            [f"v{x}" for x in op.arguments],
            "tl.int1" if op.dtype == "bool" else f"tl.{op.dtype}",
        )
        if op.name == OPERAND:
            factor, offset = reads[op.value]
            loaded = f"tl.load(pointers[{factor}] + {offset}, masks[{factor}])"
            yield f"v{at} = operations.{CAST}({loaded}, {dtype})"
        elif op.name == CONSTANT:
            yield f"v{at} = operations.constant({bits_of(op.number)}, {dtype})"
        elif op.name != STACK:
            arguments += [dtype] * (op.name == CAST)
            yield f"v{at} = operations.{function_name(op)}({', '.join(arguments)})"
    yield f"results = ({''.join(f'v{at}, ' for at in body.results)})"


@functools.cache
def _defined(text: str) -> Any:
    """Triton reads a function's source through `linecache`, and may tell functions apart by name alone."""
    name = f"terms_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    source, file = f"def {name}(pointers, masks, GROUP: tl.constexpr):\n{text}", f"<jaxops {name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "operations": operations}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])


def function_of(groups: Sequence[Body], reads: Reads) -> Any:
    """It takes pointers and masks for each factor, and the number of a group, whose results it gives."""
    lines = []
    for number, body in enumerate(groups):
        lines += [f"if GROUP == {number}:", *(f"    {line}" for line in _statements(body, reads))]
    return _defined("".join(f"    {line}\n" for line in (*lines, "return results")))
