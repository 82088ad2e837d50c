"""What every stage of a grouped kernel works with: its buffers, its scratch memory, and loops along rows."""

from collections.abc import Iterator

from jaxops._backends.llvm.code import I32, Int, Value
from jaxops._backends.llvm.cpus import LINE_BYTES
from jaxops._backends.llvm.grouped.blocks import Blocks, Cut
from jaxops._backends.llvm.grouped.work import GroupedWork
from jaxops._backends.llvm.program import StageCode
from jaxops._backends.llvm.vectors import Arithmetic
from jaxops._core.arrays import ceil_div

UNROLL = 4


def spaced(nbytes: int) -> int:
    """An odd number of whole cache lines, so that things this far apart do not compete for a cache's set."""
    return (ceil_div(nbytes, LINE_BYTES) | 1) * LINE_BYTES


class Frame:
    def __init__(self, code: StageCode, work: GroupedWork, blocks: Blocks) -> None:
        self.code, self.work, self.blocks, self.numbers = code, work, blocks, Arithmetic(code, work.total)
        self.buffers = {name: code.operand(at) for at, name in enumerate(work.operands)}
        self.buffers[work.form], self.itemsize = code.result, work.total.itemsize

    def number(self, name: str, row: Int, count: int) -> Int:
        """An item of one of the arrays of int32. Any that is not below `count` becomes `count`."""
        item = self.code.load(self.buffers[name] + row * 4, I32)
        return self.code.select(item.is_within(count), item, count)

    def left_of(self, row: Int) -> Int:
        number = self.number("left_row", row, self.work.lefts - 1)
        return self.element("left", number * self.work.depth)

    def right_of(self, row: Int) -> Int:
        number = self.number("right_row", row, self.work.rights - 1)
        return self.element("right", number * self.work.width)

    def scale_of(self, row: Int) -> Int | None:
        return self.buffers["scale"] + row * self.itemsize if self.work.is_scaled else None

    def element(self, name: str, position: Int, start: Int | None = None) -> Int:
        """The address of an element of a tensor, counted from its start or from another."""
        return (start or self.buffers[name]) + position * self.work.dtype(name).itemsize

    def load(self, start: Int, position: Int | int, lanes: int, name: str = "total") -> Value:
        dtype = self.work.dtype(name)
        return self.numbers.load([start + position * dtype.itemsize], dtype, lanes)

    def store(self, vector: Value, start: Int, position: Int | int, name: str = "total") -> None:
        dtype = self.work.dtype(name)
        self.numbers.store(vector, [start + position * dtype.itemsize], dtype)

    def clear(self, start: Int, nbytes: Int | int) -> None:
        self.code.call("memset", start, 0, nbytes)

    def lines(self, name: str, length: int, whole: int) -> list[int]:
        """An offset into each cache line of a piece of a tensor's row, which is `whole` long."""
        nbytes, stride = (count * self.work.dtype(name).itemsize for count in (length, whole))
        is_aligned = nbytes % LINE_BYTES == stride % LINE_BYTES == 0 or LINE_BYTES % stride == 0
        return [*range(0, nbytes, LINE_BYTES), *[nbytes - 1] * (not is_aligned)]

    def length(self, cut: Cut, index: Int) -> Int:
        if cut.last == cut.block:
            return self.code.integer(cut.block)
        return self.code.select(index.compared("<", cut.count - 1), cut.block, cut.last)

    def lengths(self, cut: Cut, index: Int) -> Iterator[int]:
        """Each length that the block may have, within a branch for it."""
        if cut.last == cut.block:
            yield cut.block
            return
        for relation, length in (("<", cut.block), ("==", cut.last)):
            with self.code.when(index.compared(relation, cut.count - 1)):
                yield length

    def pieces(
        self, length: int, span: int, carried: list[Value] | None = None
    ) -> Iterator[tuple[Int, int, int]]:
        """Vectors that cover `length` exactly: which span each is in, its place in that, and its lanes."""
        lanes, whole = self.blocks.lanes, length // span
        if whole:
            with self.code.loop(0, whole, carried) as number:
                yield from ((number, within, lanes) for within in range(0, span, lanes))
        within = 0
        while left := length % span - within:
            short = min(1 << left.bit_length() - 1, lanes)
            yield self.code.integer(whole), within, short
            within += short

    def along(self, length: int, carried: list[Value] | None = None) -> Iterator[tuple[Int, int]]:
        """The position and the lanes of vectors that cover `length` exactly."""
        span = UNROLL * self.blocks.lanes
        for number, within, lanes in self.pieces(length, span, carried):
            yield number * span + within, lanes
