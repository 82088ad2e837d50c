"""Put off the stores of a walk, and do them a batch at a time.

A store's address comes at the end of a chain of loads, and a CPU that does not speculate past stores holds
later loads until it is known. Appending to a batch has a known address, so neighbouring chains overlap.
"""

import contextlib
from collections.abc import Callable, Iterator

from llvmlite import ir

from jaxops._backends.llvm.code import Code, Int, Value

LENGTH = 256
READ_AHEAD = 2  # items, which are loaded before the stores that would hold them up
FIELD_BYTES, MOST_FIELDS = 16, 2
BATCH_BYTES = (LENGTH + READ_AHEAD) * FIELD_BYTES * MOST_FIELDS


@contextlib.contextmanager
def batched(code: Code, memory: Int, treat: Callable[..., None]) -> Iterator[Callable[..., None]]:
    """Yields a function to call, at one place in the code, instead of `treat`. All is done by the end."""
    kinds: list[ir.Type] = []

    def pointers(item: Int) -> list[Value]:
        return [code.pointer(item + at * FIELD_BYTES, kind) for at, kind in enumerate(kinds)]

    def loaded(item: Int) -> list[Value]:
        return [code.builder.load(pointer) for pointer in pointers(item)]

    def flush() -> None:
        stride, fields = FIELD_BYTES * len(kinds), len(kinds)
        ahead = [value for at in range(READ_AHEAD) for value in loaded(memory + at * stride)]
        with code.loop(0, held[0], ahead) as at:
            item, ahead[:] = ahead[:fields], [*ahead[fields:], *loaded(memory + (at + READ_AHEAD) * stride)]
            treat(*item)
        held[0] = code.integer(0)

    def append(*item: Value) -> None:
        kinds[:] = [value.type for value in item]
        count = held[0]
        for value, pointer in zip(item, pointers(memory + count * (FIELD_BYTES * len(kinds)))):
            code.builder.store(value, pointer)
        held[0] = count + 1
        with code.when((count + 1).compared("==", LENGTH), likely=False):
            flush()

    with code.variables([0]) as held:
        yield append
        with code.when(held[0].compared("!=", 0)):
            flush()
