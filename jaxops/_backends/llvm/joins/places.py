"""The two kernels of a pattern. A place is a root and a column, which numbers the rest of its coordinates.

The first counts each root's distinct columns, and gives row pointers. The second lists them in order. It
sorts nothing: it marks them in a set of bits, and reads that back through a tree of summaries.
"""

import json
from collections.abc import Callable

from llvmlite import ir

from jaxops._backends.llvm.code import BYTE, I32, WORD, Code, Int, Value
from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.joins.route import CACHED_WORDS, Key, Route
from jaxops._backends.llvm.joins.walker import MOST_TASKS, Positions, Walker, number_of
from jaxops._backends.llvm.program import Program, Stage
from jaxops._core.arrays import ceil_div
from jaxops._ir.join import MOST_PLACES

FAN = 64  # the bits of a word, and the bytes of a summary
# So many set bits are listed at a time, there or not, since a branch for each would be mispredicted.
BITS_AT_ONCE, SUMMARIES_AT_ONCE = 3, 8


def _each_column(
    walker: Walker, root: Int, column: Key, visit: Callable[[Int], None], words: Int | None = None
) -> None:
    """`words` is any table with 4 bytes for each column that `visit` uses."""

    def reach(at: Positions, is_whole: bool) -> None:
        if is_whole:
            number = number_of(walker.code, column, at)
            if words is not None and column.slots > CACHED_WORDS:
                walker.code.prefetch(words + number * 4)
            append(number.value)

    def treat(number: Value) -> None:
        visit(Int(walker.code, number))

    with walker.batched(treat) as append:
        walker.each_tuple(root, reach)


def _running_sum(module: ir.Module, roots: int) -> Stage:
    code = Code(module, "running_sum", 4)
    pointers, total = code.load(code.arguments[0] + 8), [code.integer(0).value]
    code.store(pointers, 0, I32)
    with code.loop(1, roots + 1, total) as root:
        total[0] = (Int(code, total[0]) + code.load(pointers + root * 4, I32)).value
        code.store(pointers + root * 4, Int(code, total[0]).at_most(MOST_PLACES), I32)
    code.finish()
    return Stage("running_sum", 1, 1, 0)


def _counting(route: Route, column: Key) -> Program:
    walker = Walker(module := ir.Module(), "count", route, 0)
    code, last_roots = walker.code, walker.reserve(4 * column.slots, -1)
    tasks = min(route.root.slots, MOST_TASKS)
    with walker.roots(tasks) as (_, root), code.variables([code.integer(0).value]) as found:

        def count(number: Int) -> None:
            is_new = code.load(last_roots + number * 4, I32).compared("!=", root)
            code.store(last_roots + number * 4, root, I32)
            found[0] = code.builder.add(found[0], code.builder.zext(is_new, WORD))

        _each_column(walker, root, column, count, last_roots)
        code.store(walker.result + root * 4 + 4, Int(code, found[0]), I32)
    stages = [walker.finished(tasks), _running_sum(module, route.root.slots)]
    return Program(module, stages, 4 * (route.root.slots + 1), 0)


class _ColumnSet:
    """Level 0 has a bit for each column. Each later level has a byte for FAN items of the one before."""

    def __init__(self, walker: Walker, columns: int) -> None:
        self._code, groups = walker.code, ceil_div(columns, FAN)
        self._levels = [walker.reserve(8 * groups, 0)]
        while groups > 1:
            self._levels.append(walker.reserve(FAN * (groups := ceil_div(groups, FAN)), 0))
        self._lists = [walker.reserve(4 * (columns + SUMMARIES_AT_ONCE)) for _ in range(2)]

    def add(self, column: Int) -> None:
        code, word = self._code, self._levels[0] + column // FAN * 8
        bit = code.builder.shl(WORD(1), (column % FAN).value)
        code.store(word, Int(code, code.builder.or_(code.load(word).value, bit)))
        for level, start in enumerate(self._levels[1:], 1):
            code.store(start + column // FAN**level, -1, BYTE)

    def _kind(self, level: int) -> ir.Type:
        return ir.VectorType(BYTE, FAN) if level else WORD

    def _group(self, level: int, group: Int) -> Value:
        return self._code.pointer(self._levels[level] + group * (FAN if level else 8), self._kind(level))

    def _bits(self, level: int, group: Int) -> Value:
        """One for each item of a group that is set."""
        builder = self._code.builder
        items = builder.load(self._group(level, group), align=8)
        return builder.bitcast(builder.icmp_signed("<", items, items.type(None)), WORD) if level else items

    def _list_bits(self, bits: Int, first: Int, target: Int, at_once: int) -> None:
        code, carried = self._code, [bits.value, target.value]
        with code.repeat(carried) as leave_if:
            bits, target = (Int(code, value) for value in carried)
            for slot in range(at_once):
                lowest = code.call_named("llvm.cttz.i64", WORD, bits.value, ir.IntType(1)(0))
                code.store(target + 4 * slot, first + Int(code, lowest), I32)
                bits = Int(code, code.builder.and_(bits.value, (bits - 1).value))
            carried[:] = bits.value, (target + 4 * at_once).value
            leave_if(bits.compared("==", 0))

    def _drain_level(self, level: int, groups: Int, count: Int, target: Int) -> Int:
        """List the items of some groups, and clear those. Each is read ahead, as in a batch."""
        code, at_once = self._code, SUMMARIES_AT_ONCE if level else BITS_AT_ONCE
        code.store(groups + count * 4, 0)  # two more, which are read and not used
        first, second = (code.load(groups + 4 * at, I32) for at in (0, 1))
        initial = [code.integer(0).value, self._bits(level, first), first.value, second.value]
        with code.variables(initial) as carried, code.counting(0, count) as at:
            listed, bits, group, following = (Int(code, value) for value in carried)
            total = code.builder.add(listed.value, code.call_named("llvm.ctpop.i64", WORD, bits.value))
            later = [
                total,
                self._bits(level, following),
                following.value,
                code.load(groups + at * 4 + 8, I32).value,
            ]
            code.builder.store(self._kind(level)(None), self._group(level, group), align=8)
            self._list_bits(bits, group * FAN, target + listed * 4, at_once)
            carried[:] = later
        return Int(code, carried[0])

    def drained(self) -> tuple[Int, Int]:
        """The address and the length of a list of the columns, ascending. The set is left empty."""
        (source, target), count = self._lists, self._code.integer(1)
        self._code.store(source, 0, I32)
        for level in reversed(range(len(self._levels))):
            source, target, count = target, source, self._drain_level(level, source, count, target)
        return source, count


def _listing(route: Route, column: Key, nse: int) -> Program:
    """The last operand is the row pointers. Padding gets the column past the last."""
    walker = Walker(module := ir.Module(), "list", route, 1)
    code, (pointers,), columns = walker.code, walker.rest, _ColumnSet(walker, column.slots)
    tasks = min(route.root.slots, MOST_TASKS)
    with walker.roots(tasks) as (_, root):
        start, stop = (code.load(pointers + (root + at) * 4, I32).at_most(nse) for at in (0, 1))
        with code.when(start.compared("<", stop)):
            _each_column(walker, root, column, columns.add)
            listed, count = columns.drained()
            code.call("memcpy", walker.result + start * 4, listed, count.at_most(stop - start) * 4)
        with code.when(root.compared("==", route.root.slots - 1)), code.counting(stop, nse) as entry:
            code.store(walker.result + entry * 4, column.slots, I32)
    return Program(module, [walker.finished(tasks)], 4 * nse, 0)


def program(text: str, processor: Processor) -> Program:
    """With no `nse` it counts."""
    route, column, nse = json.loads(text)
    arguments = Route.parse(route), Key.parse(column)
    return _counting(*arguments) if nse is None else _listing(*arguments, nse)
