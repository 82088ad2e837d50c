"""The two kernels of a pattern. A place is a root and a column, which numbers the rest of its coordinates.

The first lists each root's distinct columns in order. It sorts nothing: it marks them in a set of bits, and
reads that back through a tree of summaries. Its result holds the row pointers, where each task's columns
start, and those columns, in the order in which the tasks ended. The second puts them in the rows' order.
"""

from typing import NamedTuple

from llvmlite import ir

from jaxops._backends.llvm.code import BYTE, I32, WORD, Int, Value
from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.joins.route import Key, Route
from jaxops._backends.llvm.joins.walker import Positions, Walker, number_of, roots_of
from jaxops._backends.llvm.joins.work import PlacesWork
from jaxops._backends.llvm.program import Program, Stage, StageCode
from jaxops._core.arrays import ceil_div
from jaxops._ir.join import MOST_PLACES

FAN = 64  # the bits of a word, and the bytes of a summary
# So many set bits are listed at a time, there or not, since a branch for each would be mispredicted.
BITS_AT_ONCE, SUMMARIES_AT_ONCE = 3, 8
THREAD_ENTRIES = 1 << 18


class _ColumnSet:
    """Level 0 has a bit for each column. Each later level has a byte for FAN items of the one before."""

    def __init__(self, code: StageCode, columns: int) -> None:
        self._code, groups = code, ceil_div(columns, FAN)
        self._levels = [code.reserve(8 * groups, 0)]
        while groups > 1:
            self._levels.append(code.reserve(FAN * (groups := ceil_div(groups, FAN)), 0))
        self._lists = [code.reserve(4 * (ceil_div(columns, FAN) + SUMMARIES_AT_ONCE)) for _ in range(2)]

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
        code, carried = self._code, [bits, target]
        with code.repeat(carried) as leave_if:
            bits, target = carried
            for slot in range(at_once):
                lowest = code.call_named("llvm.cttz.i64", WORD, bits.value, ir.IntType(1)(0))
                code.store(target + 4 * slot, first + Int(code, lowest), I32)
                bits = Int(code, code.builder.and_(bits.value, (bits - 1).value))
            carried[:] = bits, target + 4 * at_once
            leave_if(bits.compared("==", 0))

    def _drain_level(self, level: int, groups: Int, count: Int, target: Int) -> Int:
        """List the items of some groups, and clear those. Each is read ahead, as in a batch."""
        code, at_once = self._code, SUMMARIES_AT_ONCE if level else BITS_AT_ONCE
        code.store(groups + count * 4, 0)  # two more, which are read and not used
        first, second = (code.load(groups + 4 * at, I32) for at in (0, 1))
        initial = [0, self._bits(level, first), first, second]
        with code.variables(initial) as carried, code.counting(0, count) as at:
            listed, bits, group, following = carried
            total = listed + Int(code, code.call_named("llvm.ctpop.i64", WORD, bits))
            later = [total, self._bits(level, following), following, code.load(groups + at * 4 + 8, I32)]
            code.builder.store(self._kind(level)(None), self._group(level, group), align=8)
            self._list_bits(Int(code, bits), group * FAN, target + listed * 4, at_once)
            carried[:] = later
        return carried[0]

    def drain(self, columns: Int) -> Int:
        """List them at that address, ascending, and count them. The set is left empty."""
        (source, target), count = self._lists, self._code.integer(1)
        self._code.store(source, 0, I32)
        for level in reversed(range(1, len(self._levels))):
            source, target, count = target, source, self._drain_level(level, source, count, target)
        return self._drain_level(0, source, count, columns)


class _Places(NamedTuple):
    route: Route
    column: Key
    nse: int

    def _parts(self, listing: Int) -> tuple[Int, Int, Int]:
        """The addresses of the pointers, the tasks' starts and the columns."""
        starts = listing + 4 * (self.route.root.slots + 1)
        return listing, starts, starts + 4 * self.route.tasks

    def _reset(self, module: ir.Module) -> Stage:
        """Shared memory counts the columns that have been given room."""
        code = StageCode(module, "reset")
        code.store(code.shared, 0)
        return code.stage(1, 1)

    def _walk(self, module: ir.Module) -> Stage:
        """It leaves each row's length in place of its end. Columns past `nse` are only counted."""
        code = (walker := Walker(module, self.route)).code
        marked, (pointers, starts, columns) = _ColumnSet(code, self.column.slots), self._parts(code.result)
        own = code.reserve(4 * (self.nse + self.column.slots + BITS_AT_ONCE))

        def reach(at: Positions, is_whole: bool) -> None:
            if is_whole:
                append(number_of(code, self.column, at).value)

        with code.tasks() as task:
            with (
                code.variables([0]) as found,
                walker.roots(task, self.route.tasks) as root,
            ):
                with walker.batched(lambda number: marked.add(Int(code, number))) as append:
                    walker.each_tuple(root, reach)
                count = marked.drain(own + found[0].at_most(self.nse) * 4)
                code.store(pointers + root * 4 + 4, count, I32)
                found[0] += count
            start = code.atomic("add", code.shared, count := found[0])
            with code.when((start + count).compared("<=", self.nse)):
                code.store(starts + task * 4, start, I32)
                code.call("memcpy", columns + start * 4, own, count * 4)
        return code.stage(self.route.tasks, self.route.threads)

    def _running_sum(self, module: ir.Module) -> Stage:
        code = StageCode(module, "running_sum", hides_counters=False)
        pointers, total = code.result, [code.integer(0)]
        code.store(pointers, 0, I32)
        with code.loop(1, self.route.root.slots + 1, total) as root:
            total[0] += code.load(pointers + root * 4, I32)
            code.store(pointers + root * 4, total[0].at_most(MOST_PLACES), I32)
        return code.stage(1, 1)

    def listing(self) -> Program:
        module = ir.Module()
        stages = [self._reset(module), self._walk(module), self._running_sum(module)]
        return Program(module, stages, 4 * self.route.listing_length(self.nse), 8)

    def arranging(self) -> Program:
        """Padding gets the column past the last. If the places do not fit, there is nothing but padding."""
        code = StageCode(module := ir.Module(), "arrange", hides_counters=False)
        roots, tasks = self.route.root.slots, self.route.tasks
        result, (pointers, starts, columns) = code.result, self._parts(code.operand(0))
        fits = (total := code.load(pointers + roots * 4, I32)).compared("<=", self.nse)
        padding = code.integer(self.nse) - (used := code.select(fits, total, 0))
        with code.tasks() as task:
            start, stop = (code.load(pointers + root * 4, I32) for root in roots_of(task, tasks, roots))
            with code.when(fits):
                listed = columns + code.load(starts + task * 4, I32) * 4
                code.call("memcpy", result + start * 4, listed, (stop - start) * 4)
            with code.counting(padding * task // tasks, padding * (task + 1) // tasks) as entry:
                code.store(result + (used + entry) * 4, self.column.slots, I32)
        return Program(module, [code.stage(tasks, self.nse // THREAD_ENTRIES)], 4 * self.nse, 0)


def generate(work: PlacesWork, processor: Processor) -> Program:
    places = _Places(work.route, work.column, work.nse)
    return places.arranging() if work.arranges else places.listing()
