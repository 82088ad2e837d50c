"""Write Triton functions out as text: those of a body, of a reduction, and a kernel's entry point.

A kernel could walk a body as a constant, but Triton takes time quadratic in its length to compile that.
"""

import functools
import hashlib
import linecache
import pathlib
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jaxops._backends.triton.operations import OPERATIONS
from jaxops._backends.triton.reductions import REDUCTIONS
from jaxops._ir.body import CAST, CONSTANT, OPERAND, STACK, Body
from jaxops._ir.reductions import Reduction


def _function(name: str, parameters: Iterable[str], lines: Iterable[str]) -> str:
    return f"@triton.jit\ndef {name}({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines)


@functools.cache
def _module(text: str, kernel: Any = None) -> types.ModuleType:
    """Triton's caches know a module by its name alone, so that covers the text and all that it calls."""
    import triton
    from triton.language.extra import libdevice

    from jaxops._backends.triton import arithmetic

    digest = hashlib.sha256(text.encode() + pathlib.Path(arithmetic.__file__).read_bytes())
    module = types.ModuleType(f"jaxops_{digest.hexdigest()[:32]}")
    scope, file = vars(module), f"<{module.__name__}>"
    scope.update(triton=triton, tl=triton.language, libdevice=libdevice, arithmetic=arithmetic, kernel=kernel)
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file  # where Triton reads it
    exec(compile(text, file, "exec"), scope)
    return module


def _statements(body: Body, operand: Callable[[int], str]) -> Iterator[str]:
    """Operation n gives the variable vn."""
    for at, op in enumerate(body.ops):
        arguments = [f"v{x}" for x in op.arguments]
        dtype = "tl.int1" if op.dtype == "bool" else f"tl.{op.dtype}"
        if op.name in (OPERAND, CAST):
            yield f"v{at} = arithmetic.cast({arguments[0] if arguments else operand(op.value)}, {dtype})"
        elif op.name == CONSTANT:
            yield f"v{at} = arithmetic.constant({op.number.view(f'uint{8 * op.number.itemsize}')}, {dtype})"
        elif op.name != STACK:
            yield f"v{at} = {OPERATIONS[op.name].format(*arguments, dtype=dtype)}"


def of_loaded_factors(body: Body) -> types.ModuleType:
    """Its function `term` takes a tile of each factor."""
    lines = [*_statements(body, "factors[{}]".format), f"return v{len(body.ops) - 1}"]
    return _module(_function("term", ["factors"], lines))


def of_pointers(groups: Sequence[Body], reads: Sequence[tuple[int, int]]) -> types.ModuleType:
    """Its function `terms` takes pointers and masks for each factor, and gives the results of one group.

    `reads` has, for each operand of the bodies, the factor that it reads and the offset at which it does.
    """

    def load(operand: int) -> str:
        factor, offset = reads[operand]
        return f"tl.load(pointers[{factor}] + {offset}, masks[{factor}])"

    lines = []
    for number, body in enumerate(groups):
        results = f"results = ({''.join(f'v{at}, ' for at in body.results)})"
        lines += [f"if GROUP == {number}:", *(f"    {line}" for line in (*_statements(body, load), results))]
    return _module(
        _function("terms", ["pointers", "masks", "GROUP: tl.constexpr"], [*lines, "return results"])
    )


def reducer(reduction: Reduction) -> types.ModuleType:
    """Its function `combine` joins two states. `in_runs` is a scan's operator: a flag begins each run."""
    a, b, joined = ([f"{stem}{part}" for part in range(2 if reduction.leader else 1)] for stem in "abc")
    expression = REDUCTIONS[reduction].expression.format(*a, *b)
    kept = ", ".join(f"tl.where(begins, {own}, {both})" for own, both in zip(b, joined))
    scan = [f"{', '.join(joined)} = {expression}", f"return began | begins, {kept}"]
    combine = _function("combine", [*a, *b], [f"return {expression}"])
    return _module(combine + _function("in_runs", ["began", *a, "begins", *b], scan))


def entry_point(
    name: str, kernel: Any, pointers: Sequence[str], arguments: Sequence[Any], constants: Sequence[str]
) -> Any:
    """It takes `pointers` one by one, since jax-triton passes no tuple and no None. `arguments` nest them."""
    given = ", ".join(map(str, [*arguments, *constants])).replace("'", "")
    parameters = [*pointers, *(f"{constant}: tl.constexpr" for constant in constants)]
    return getattr(_module(_function(name, parameters, [f"kernel({given})"]), kernel), name)
