"""The loops around the micro-kernel: over tasks, the blocks of a task's sum, and a block's tiles."""

import contextlib
import math
from collections.abc import Iterator, Sequence

from llvmlite import ir

from jaxops._backends.common.contraction_layout import ADDEND, GROUPS, OUT
from jaxops._backends.llvm.code import Int, Value
from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.dense.micro_kernel import MicroKernel, Prefetch
from jaxops._backends.llvm.dense.packing import pack
from jaxops._backends.llvm.dense.tiles import Tiles
from jaxops._backends.llvm.dense.tiling import tilings
from jaxops._backends.llvm.dense.views import View, line_offsets, packed_view, view_in_place
from jaxops._backends.llvm.dense.work import TiledWork
from jaxops._backends.llvm.program import Program, StageCode
from jaxops._backends.llvm.vectors import Arithmetic, Pieces

# Less work than this, in cycles, is done before another thread has woken up.
CYCLES_PER_THREAD = 100_000


class _Function:
    """What both stages of a kernel do: find a block, and finish its tiles."""

    def __init__(self, module: ir.Module, name: str, tiles: Tiles) -> None:
        self.tiles, self.blocks, self.work = tiles, tiles.blocks, tiles.blocks.work
        code = self.code = StageCode(module, name)
        self.numbers = Arithmetic(code, self.work.arithmetic)
        operands = self.work.operands[:: -1 if self.blocks.swapped else 1]
        names = [*operands, *["alpha"] * self.work.scaled]
        names += ["beta", ADDEND] * (self.work.dtypes[ADDEND] is not None)
        self.buffers = {OUT: code.result} | {name: code.operand(at) for at, name in enumerate(names)}
        self.written = {t: view_in_place(tiles, t) for t in (OUT, ADDEND) if t in self.buffers}
        self.width = 1 if self.blocks.lane_group == "K" else self.blocks.width
        self.vector_bytes = self.width * self.work.arithmetic.itemsize
        self.tile_count = math.prod(tiles.tile_counts.values())
        self.tile_bytes = math.prod(tiles.tile) * self.vector_bytes

    def corner(self, axes: Sequence[int], number: Int) -> tuple[list[Int], dict[int, Int]]:
        """Each tensor's offset to block `number` along `axes`, and how far each ragged axis moved back."""
        offsets, skips = [self.code.integer(0)] * 4, {}
        for at in axes:
            (size, strides, _), extent = self.work.axes[at], self.blocks.extents[at]
            count = self.blocks.counts[at]
            start, number = number % count * extent, number // count
            if self.blocks.is_ragged(at):
                wanted, start = start, start.at_most(size - extent)
                skips[at] = wanted - start
            moves = (start * (stride * itemsize) for stride, itemsize in zip(strides, self.work.itemsizes))
            offsets = [offset + move for offset, move in zip(offsets, moves)]
        return offsets, skips

    def tile_offsets(self, view: View, group: str, index: Int) -> list[Pieces]:
        row = self.code.row(view.tile_table(group), index)
        return [row[at : at + view.pieces] for at in range(0, len(row), view.pieces)]

    def partial_places(self, start: Int) -> list[Pieces]:
        return [[start + offset] for offset in range(0, self.tile_bytes, self.vector_bytes)]

    def plus_partial(self, sums: Sequence[Value], start: Int) -> list[Value]:
        earlier = (self.numbers.load(at, self.numbers.dtype, self.width) for at in self.partial_places(start))
        return list(map(self.code.builder.fadd, earlier, sums))

    def finish(self, sums: Sequence[Value], offsets: Sequence[Int], indices: dict[str, Int]) -> None:
        """Scale a tile, add the addend to it, and store it in the result."""
        numbers = self.numbers

        def places(tensor: int) -> list[Pieces]:
            (batch,), rows, columns = (self.tile_offsets(self.written[tensor], x, indices[x]) for x in "BMN")
            start = self.buffers[tensor] + offsets[tensor]
            return [
                [start + b + m + n for b, m, n in zip(batch, row, column)]
                for row in rows
                for column in columns
            ]

        def scaled(name: str, vectors: Sequence[Value]) -> list[Value]:
            scale = numbers.load([self.buffers[name]] * self.width, self.work.scale_dtype, self.width)
            return [numbers.multiply(vector, scale) for vector in vectors]

        if self.work.scaled:
            sums = scaled("alpha", sums)
        if ADDEND in self.written:
            addends = numbers.load_all(places(ADDEND), self.work.dtype(ADDEND), self.width)
            sums = list(map(self.code.builder.fadd, sums, scaled("beta", addends)))
        numbers.store_all(sums, places(OUT), self.work.dtype(OUT))


class _Main(_Function):
    """A task sums a run of blocks for one block of the result.

    Its scratch memory holds the key of each packed operand, the packed blocks, and the sums so far.
    """

    def __init__(self, module: ir.Module, tiles: Tiles) -> None:
        super().__init__(module, "main", tiles)
        self.views = [
            (packed_view if tiles.packed[x] else view_in_place)(tiles, x) for x in self.work.operands
        ]
        self.micro_kernel = MicroKernel(self.numbers, tiles, self.views)
        self.summed = [at for at in self.work.list_order["K"] if self.blocks.counts[at] > 1]
        self.slots = [
            self.code.reserve(view.nbytes * (tiles.steps_per_task if tiles.keeps(operand) else 1))
            for operand, view in enumerate(self.views)
        ]
        has_partials = tiles.steps_per_task > 1 and tiles.splits == 1
        self.partials = self.code.reserve(self.tile_count * self.tile_bytes * has_partials)

    def _steps(self, task: Int) -> tuple[Int, Int]:
        if self.tiles.splits == 1:
            return self.code.integer(0), self.code.integer(self.blocks.steps)
        first = task // self.blocks.result_blocks * self.tiles.steps_per_task
        return first, (first + self.tiles.steps_per_task).at_most(self.blocks.steps)

    def _is_new(self, operand: int, key: Int) -> Value:
        """Whether this thread's previous task needed another part of `operand`. Keys are not 0."""
        is_new = self.code.load(self.code.remembered(operand)).compared("!=", key)
        self.code.store(self.code.remembered(operand), key)
        return is_new

    def _prefetches(self, task: Int, step: Int, stop: Int) -> list[Prefetch]:
        if not self.tiles.prefetched:
            return []
        ends = (step + 1).compared("==", stop)
        task, step = (
            self.code.select(ends, task + 1, task),
            self.code.select(ends, self._steps(task + 1)[0], step + 1),
        )
        outer, inner = self.corner(self.blocks.task_axes, task)[0], self.corner(self.summed, step)[0]
        return [
            Prefetch(self.buffers[tensor] + outer[tensor] + inner[tensor], line_offsets(self.blocks, tensor))
            for tensor in self.tiles.prefetched
        ]

    @contextlib.contextmanager
    def _each_tile(self, starts: Sequence[Int]) -> Iterator[tuple[Int, dict[str, Int], list[list[Pieces]]]]:
        """Yields a tile's number, its index along each group, and the places of its rows and columns."""
        tile, indices = self.code.integer(0), {}
        places: list[list[Pieces]] = [[[start] * view.pieces] for start, view in zip(starts, self.views)]
        with contextlib.ExitStack() as stack:
            for group in self.tiles.order:
                count = self.tiles.tile_counts[group]
                indices[group] = stack.enter_context(self.code.loop(0, count))
                tile = tile * count + indices[group]
                for operand in set(GROUPS[group]).intersection(self.work.operands):
                    moves = self.tile_offsets(self.views[operand], group, indices[group])
                    places[operand] = [
                        [a + b for a, b in zip(at, move)] for at in places[operand] for move in moves
                    ]
            yield tile, indices, places

    def emit(self) -> None:
        code, tiles, blocks = self.code, self.tiles, self.blocks
        with code.tasks() as task:
            offsets, (first, stop) = self.corner(blocks.task_axes, task)[0], self._steps(task)
            keys = {x: offsets[x] * blocks.steps + first + 1 for x in self.work.operands if tiles.keeps(x)}
            is_new = {operand: self._is_new(operand, key) for operand, key in keys.items()}
            partials = self.partials
            if tiles.splits > 1:
                partials = code.shared + task * (self.tile_count * self.tile_bytes)
            with code.loop(first, stop) as step:
                along_sum, skips = self.corner(self.summed, step)
                starts = [self.buffers[x] + offsets[x] + along_sum[x] for x in self.work.operands]
                for operand, view in enumerate(self.views):
                    if tiles.packed[operand]:
                        slot = self.slots[operand] + ((step - first) * view.nbytes if operand in keys else 0)
                        with code.when(is_new[operand]) if operand in keys else contextlib.nullcontext():
                            pack(self.numbers, view, operand, starts[operand], slot)
                        starts[operand] = slot
                prefetches = self._prefetches(task, step, stop)
                with self._each_tile(starts) as (tile, indices, places):
                    sums = self.micro_kernel.emit(places, skips, tile, prefetches)
                    self._deliver(
                        sums, partials + tile * self.tile_bytes, (first, step, stop), offsets, indices
                    )

    def _deliver(
        self,
        sums: list[Value],
        partial: Int,
        steps: Sequence[Int],
        offsets: Sequence[Int],
        indices: dict[str, Int],
    ) -> None:
        """Add a tile's sums to those of the task's earlier blocks, and finish it after the last."""
        code, (first, step, stop) = self.code, steps
        if self.tiles.steps_per_task > 1:
            alone = sums
            sums = code.updated_when(
                step.compared(">", first), alone, lambda: self.plus_partial(alone, partial)
            )
        if self.blocks.steps == 1:
            self.finish(sums, offsets, indices)
        elif self.tiles.splits > 1:
            self.numbers.store_all(sums, self.partial_places(partial), self.numbers.dtype)
        else:
            with code.builder.if_else((step + 1).compared("==", stop)) as (at_end, before_end):
                with at_end:
                    self.finish(sums, offsets, indices)
                with before_end:
                    self.numbers.store_all(sums, self.partial_places(partial), self.numbers.dtype)


def _emit_closing(function: _Function) -> None:
    """A task adds up one tile's splits, in order, and finishes it."""
    code, tiles = function.code, function.tiles
    split_bytes = tiles.blocks.result_blocks * function.tile_count * function.tile_bytes
    with code.tasks() as task:
        sums = [function.numbers.filled(function.width, 0)] * math.prod(tiles.tile)
        start = code.shared + task * function.tile_bytes
        with code.loop(0, tiles.splits, sums) as split:
            sums[:] = function.plus_partial(sums, start + split * split_bytes)
        indices = {}
        for group in reversed(tiles.order):
            indices[group], task = task % tiles.tile_counts[group], task // tiles.tile_counts[group]
        function.finish(sums, function.corner(tiles.blocks.task_axes, task)[0], indices)


def with_tiles(tiles: Tiles) -> Program:
    """The operands are lhs, rhs, alpha, beta and the addend, less those that the work lacks."""
    module = ir.Module()
    main = _Main(module, tiles)
    main.emit()
    threads = min(tiles.tasks, math.ceil(tiles.cycles / CYCLES_PER_THREAD))
    stages, shared_bytes = [main.code.stage(tiles.tasks, threads)], 0
    if tiles.splits > 1:
        _emit_closing(closing := _Function(module, "closing", tiles))
        tasks = tiles.blocks.result_blocks * main.tile_count
        shared_bytes = tiles.splits * tasks * main.tile_bytes
        stages.append(closing.code.stage(tasks, min(tasks, math.ceil(shared_bytes / 4 / CYCLES_PER_THREAD))))
    return Program(module, stages, tiles.blocks.work.nbytes[OUT], shared_bytes)


def generate(tiled: TiledWork, processor: Processor) -> Program:
    plans = tilings(tiled.work, processor.vectors)
    return with_tiles(next((tiles for tiles in plans if str(tiles) == tiled.tuned), plans[0]))
