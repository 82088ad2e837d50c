"""The sink for narrow rows, which cost less to read than to sort. It takes their int32 keys.

Each of a fixed number of tasks reduces a stretch of the rows into its own copy of the targets, and a second
stage joins the copies in order. A copy is cleared only as far as its keys reach, so on sorted keys all the
copies together are no larger than the result.

With a `longest_sum`, each target of a copy has a tally: the number of its spare row, if it has needed one,
times that length, plus its additions since it was last moved there.
"""

from collections.abc import Callable

from llvmlite import ir

from jaxops._backends.llvm.code import I32, WORD, Int, Value
from jaxops._backends.llvm.cpus import LINE_BYTES, Processor, in_lines
from jaxops._backends.llvm.program import Program, StageCode
from jaxops._backends.llvm.rows.effort import bytes_a_row, result_bytes, rows_ahead, threads_for
from jaxops._backends.llvm.rows.narrow import source_of
from jaxops._backends.llvm.rows.source import Adder, Row, Source
from jaxops._backends.llvm.rows.terms import load_index
from jaxops._backends.llvm.rows.work import RowWork
from jaxops._core.arrays import ceil_div, ceil_power_of_two
from jaxops._ir.axes import extent

BLOCK = 1024  # rows, whose keys are copied and checked together
CHECKED = 8  # keys at a time
PAGE = 256  # targets, which are cleared and joined together
# Where under this share of a block's keys differ from a neighbour, runs are summed before they are stored.
RUNS_BELOW = 1 / 3
CACHED_BYTES, MOST_PREFETCHED = 1 << 21, 8  # the second in lines of a row


def _line_offsets(row_bytes: int) -> list[int]:
    """One in each line of a row, wherever it starts."""
    straddles = LINE_BYTES % row_bytes and row_bytes % LINE_BYTES
    return [*range(0, row_bytes, LINE_BYTES), *[row_bytes - 1] * bool(straddles)][:MOST_PREFETCHED]


class _Copies:
    def __init__(self, source: Source, block: int) -> None:
        self.source, self.code, self.work = source, source.code, source.work
        self.rows, self.targets = extent(self.work.rows), extent(self.work.targets)
        self.block, self.page = min(block, self.rows), min(PAGE, block, ceil_power_of_two(self.targets))
        self.pages = ceil_div(self.targets, self.page)
        self._tallies = self._spares = end = LINE_BYTES + self.pages * self.page * self.work.row_bytes
        if longest := self.work.schedule.longest_sum:
            self._spares += self.pages * self.page * 4
            end = (
                self._spares
                + (self.rows // self.work.schedule.copies + 2 * self.block) // longest * self.work.row_bytes
            )
        self.copy_bytes = in_lines(end)
        # Over lighter rows the CPU runs far enough ahead by itself.
        self._is_heavy = self.work.row_bytes * extent(self.work.depth) > 8
        self._shared, self._block_keys = self.code.shared, self.code.reserve(4 * self.block)
        self._scratch = self.code.reserve(self.page * self.work.row_bytes)

    def _cleared_pages(self, copy: Int) -> list[Int]:
        """Where the first of them is kept, and the one after the last."""
        return [self._shared + copy * self.copy_bytes + offset for offset in (0, 8)]

    def _row(self, copy: Int, target: Int) -> Int:
        return self._shared + copy * self.copy_bytes + LINE_BYTES + target * self.work.row_bytes

    def _tally(self, copy: Int, target: Int) -> Int:
        return self._shared + copy * self.copy_bytes + self._tallies + target * 4

    def _spares_taken(self, copy: Int) -> Int:
        return self._shared + copy * self.copy_bytes + 16

    def _spare(self, copy: Int, number: Int) -> Int:
        """They are numbered from 1."""
        return self._shared + copy * self.copy_bytes + self._spares + (number - 1) * self.work.row_bytes

    def _count_addition(self, copy: Int, target: Int) -> None:
        code, longest = self.code, self.work.schedule.longest_sum
        if not longest:
            return
        code.store(place := self._tally(copy, target), tally := code.load(place, I32) + 1, I32)
        with code.when((tally % longest).compared("==", 0), likely=False):
            code.store(place, tally - longest, I32)
            with code.when(tally.compared("==", longest)):
                code.store(self._spares_taken(copy), number := code.load(self._spares_taken(copy)) + 1)
                code.store(place, number * longest, I32)
                self.source.clear(self._spare(copy, number))
            self.source.merge(self._spare(copy, code.load(place, I32) // longest), self._row(copy, target))
            self.source.clear(self._row(copy, target))

    def _keys_of_block(self, start: Int) -> Callable[[Int], Int]:
        """Each row's key as it was checked. Another thread may have changed the caller's since."""
        origin = self._block_keys - start.at_most(self.rows - self.block) * 4
        return lambda number: self.code.load(origin + number * 4, I32)

    def _check_keys(self, start: Int) -> tuple[Int, Int, Int]:
        """A block's least live key, its greatest or -1, and about how many differ from the next."""
        code, builder, width = self.code, self.code.builder, min(CHECKED, self.block)
        kind, start = ir.VectorType(I32, width), start.at_most(self.rows - self.block)

        def each(number: int) -> Value:
            return kind([number] * width)

        found = [each(-1), each(-1), each(0)]
        with code.loop(0, ceil_div(self.block, width), found) as step:
            first = step * width if self.block % width == 0 else (step * width).at_most(self.block - width)
            code.prefetch(self.source.keys + (start + first + self.block) * 4)
            keys = builder.load(code.pointer(self.source.keys + (start + first) * 4, kind), align=4)
            if self.work.key_wrap:
                is_negative = builder.icmp_signed("<", keys, each(0))
                keys = builder.select(is_negative, builder.add(keys, each(self.work.key_wrap)), keys)
            live = builder.select(builder.icmp_unsigned("<", keys, each(self.targets)), keys, each(-1))
            builder.store(live, code.pointer(self._block_keys + first * 4, kind), align=4)
            turned = builder.shuffle_vector(
                keys, keys, kind([at ^ 1 if at ^ 1 < width else at for at in range(width)])
            )
            found[:] = [
                builder.select(builder.icmp_unsigned("<", live, found[0]), live, found[0]),
                builder.select(builder.icmp_signed(">", live, found[1]), live, found[1]),
                builder.add(found[2], builder.zext(builder.icmp_signed("!=", keys, turned), kind)),
            ]
        least, greatest, changes = (
            Int(
                code,
                builder.sext(code.call_named(f"llvm.vector.reduce.{name}.v{width}i32", I32, lanes), WORD),
            )
            for name, lanes in zip(("umin", "smax", "add"), found)
        )
        return least, greatest, changes

    def _clear_to_reach(self, copy: Int, least: Int, greatest: Int) -> None:
        code, places = self.code, self._cleared_pages(copy)
        first, stop = least // self.page, greatest // self.page + 1
        low, high = map(code.load, places)
        is_empty = low.compared("==", high)
        low, high = code.select(is_empty, first, low), code.select(is_empty, first, high)
        for start, end in ((first, low), (high, stop)):
            with code.counting(start * self.page, end * self.page) as target:
                self.source.clear(self._row(copy, target))
                if self.work.schedule.longest_sum:
                    code.store(self._tally(copy, target), 0, I32)
        code.store(places[0], low.at_most(first))
        code.store(places[1], high.at_least(stop))

    def _add_each(self, add: Adder, copy: Int, start: Int, stop: Int) -> None:
        code, source, key_of = self.code, self.source, self._keys_of_block(start)
        with code.loop(start, stop) as number:
            if self._is_heavy or self.copy_bytes > CACHED_BYTES:
                later = (number + rows_ahead(self.work)).at_most(self.rows - 1)
                target = self._row(copy, load_index(code, source.keys + later * 4, 4, self.work.key_wrap))
                for offset in _line_offsets(self.work.row_bytes):
                    code.prefetch(target + offset)
                source.prefetch(later, everything=False)
            key = key_of(number)
            with code.when(key.is_within(self.targets), likely=True):
                if source.has_one_term or self.work.schedule.across_rows:
                    add(self._row(copy, key), number)
                else:
                    with source.new_row(self._scratch) as row:
                        add(row, number)
                        source.merge(self._row(copy, key), row)
                self._count_addition(copy, key)

    def _add_runs(self, add: Adder, copy: Int, start: Int, stop: Int) -> None:
        code, source, key_of = self.code, self.source, self._keys_of_block(start)

        def end_run(row: Row, key: Int) -> None:
            with code.when(key.is_within(self.targets), likely=True):
                source.merge(self._row(copy, key), row)
                self._count_addition(copy, key)

        with source.new_row(self._scratch) as row, code.variables([key_of(start)]) as current:
            with code.loop(start, stop) as number:
                key = key_of(number)
                with code.when(key.compared("!=", current[0]), likely=False):
                    end_run(row, current[0])
                    source.clear(row)
                current[0] = key
                if self._is_heavy:
                    source.prefetch((number + rows_ahead(self.work)).at_most(self.rows - 1), everything=False)
                add(row, number)
            end_run(row, current[0])

    def reduce(self) -> None:
        code, spare = self.code, self.code.reserve(self.source.spare_bytes(self.block))
        blocks, copies = ceil_div(self.rows, self.block), self.work.schedule.copies
        with code.tasks() as copy:
            for place in (*self._cleared_pages(copy), self._spares_taken(copy)):
                code.store(place, 0)
            with code.counting(copy * blocks // copies, (copy + 1) * blocks // copies) as block:
                start, stop = block * self.block, ((block + 1) * self.block).at_most(self.rows)
                least, greatest, changes = self._check_keys(start)
                with code.when(greatest.compared(">=", 0)):
                    self._clear_to_reach(copy, least, greatest)
                    add = self.source.ready(spare, start, stop)
                    has_runs = changes.compared("<", int(RUNS_BELOW * self.block))
                    with code.builder.if_else(has_runs) as (in_runs, apart):
                        with in_runs:
                            self._add_runs(add, copy, start, stop)
                        with apart:
                            self._add_each(add, copy, start, stop)

    def join(self) -> None:
        code, source = self.code, self.source
        with code.tasks() as page:
            start = page * self.page
            with code.loop(0, self.page) as at:
                source.clear(self._scratch + at * self.work.row_bytes)
            with code.loop(0, self.work.schedule.copies) as copy:
                low, high = map(code.load, self._cleared_pages(copy))
                with code.when((page - low).is_within(high - low)), code.loop(0, self.page) as at:
                    source.merge(
                        total := self._scratch + at * self.work.row_bytes, self._row(copy, start + at)
                    )
                    if self.work.schedule.longest_sum:
                        number = (
                            code.load(self._tally(copy, start + at), I32) // self.work.schedule.longest_sum
                        )
                        with code.when(number.compared(">", 0), likely=False):
                            source.merge(total, self._spare(copy, number))
            with code.loop(0, (code.integer(self.targets) - start).at_most(self.page)) as at:
                source.write(self._scratch + at * self.work.row_bytes, self.work.targets, start + at)


def generate(work: RowWork, processor: Processor, length: int | None) -> Program:
    module = ir.Module()
    copies, joined = (
        _Copies(source_of(StageCode(module, name), work, processor), length or BLOCK)
        for name in ("reduce", "join")
    )
    copies.reduce()
    joined.join()
    shared_bytes = work.schedule.copies * copies.copy_bytes
    stages = [
        copies.code.stage(work.schedule.copies, threads_for(copies.rows * bytes_a_row(work))),
        joined.code.stage(copies.pages, threads_for(shared_bytes)),
    ]
    return Program(module, stages, result_bytes(work), shared_bytes)
