"""Estimate a plan's cycles on one core, and make the choices that follow from its blocks."""

import functools
import math
from typing import NamedTuple

from jaxops._backends.llvm.cpus import LINE_BYTES, Vectors, transposable
from jaxops._backends.llvm.dense.footprint import footprint, miss_rate, neighbours, piece_length
from jaxops._backends.llvm.dense.tiles import KEPT_BYTES, Blocks, Tiles
from jaxops._backends.llvm.dense.work import LHS, OUT, RHS
from jaxops._core.arrays import ceil_div

WANTED_TASKS = 64
CYCLES_PER_TASK = 100_000
# What a plan loses, by this estimate, for having half of the tasks that are wanted.
IDLE_SHARE = 0.15


class Weights(NamedTuple):
    """Cycles for each thing named, unless it is a share or a size. Fitted to timings of random plans."""

    block: float = 50
    tile: float = 4.9
    term: float = 0.19
    load: float = 0.31
    moved_vector: float = 2.4
    moved_piece: float = 0.74
    shuffle: float = 0.26
    loaded_piece: float = 0.77
    stored_vector: float = 0.81
    stored_piece: float = 1.5
    partial_vector: float = 0.77
    reduction: float = 0.75
    prefetch: float = 2.2
    level2_line: float = 0.62
    level2_run: float = 0.72
    level3_line: float = 4.0
    level3_run: float = 3.2
    cached_line: float = 2.1
    cached_run: float = 2.2
    memory_line: float = 9.9
    memory_run: float = 15
    page: float = 60
    written_page: float = 20
    partial_line: float = 1
    scattered_line: float = 0.67
    written_line: float = 28
    written_run: float = 8.7
    scattered_write: float = 0.47
    level2_write: float = 2.0
    streams: float = 31
    written_streams: float = 60
    unpacked_share: float = 1.0
    prefetched_share: float = 0.1
    overlap_share: float = 0.33
    level1_share: float = 0.96
    level2_share: float = 1.5
    level3_bytes: float = 26_000_000


@functools.lru_cache(4096)
def _register_tile(vectors: Vectors, rows: int, columns: int, parts: int) -> tuple[int, int]:
    def balanced(length: int, most: int) -> int:
        return ceil_div(length, ceil_div(length, most))

    def cycles(tile: tuple[int, int]) -> float:
        return (
            ceil_div(rows, tile[0])
            * ceil_div(columns, tile[1])
            * (_term_cycles(*tile, parts, 4) + 0.2 * sum(tile))
        )

    def fitting(most_rows: int, most_columns: int) -> tuple[int, int]:
        # A complex sum takes two registers.
        kept = max(most_columns // parts, 1)
        return balanced(rows, min(most_rows, (vectors.registers - 1) // (kept * parts + 1))), balanced(
            columns, kept
        )

    return min((fitting(*tile) for tile in vectors.tiles), key=cycles)


def _term_cycles(rows: int, columns: int, parts: int, latency: float) -> float:
    """Two multiply-adds and two loads start in each cycle."""
    return max(rows * columns * parts / 2, (rows + columns * parts) / 2, latency)


class Estimate:
    """The cycles of the parts of a plan. Each tensor's depend only on the choices that are made for it."""

    def __init__(self, blocks: Blocks, order: str, weights: Weights, splits: int | None = None) -> None:
        self.blocks, self.order, self.weights = blocks, order, weights
        work, lengths = blocks.work, blocks.lengths
        self.parts = 1 + (work.arithmetic.kind == "c")
        rows, columns = self.tile = _register_tile(blocks.vectors, lengths["M"], lengths["N"], self.parts)
        self.counts = {
            "B": lengths["B"],
            "M": ceil_div(lengths["M"], rows),
            "N": ceil_div(lengths["N"], columns),
        }
        self.tiles, self.visits = math.prod(self.counts.values()), blocks.result_blocks * blocks.steps
        # Where the sum is short, the additions of one tile overlap those of the next.
        term = _term_cycles(rows, columns, self.parts, min(lengths["K"] / 4, 4))
        loads = rows + columns * self.parts
        self.arithmetic = self.tiles * (
            weights.tile + lengths["K"] * (term + weights.term + loads * weights.load)
        )
        self.wanted = min(WANTED_TASKS, work.rough_cycles / CYCLES_PER_TASK)
        splits = splits or max(math.ceil(self.wanted / blocks.result_blocks), 1)
        self.steps = ceil_div(blocks.steps, splits)
        self.splits = ceil_div(blocks.steps, self.steps)
        self.level1 = blocks.vectors.level1_bytes * weights.level1_share
        self.level2 = blocks.vectors.level2_bytes * weights.level2_share
        self.whole = {tensor: footprint(work, tensor, blocks.extents) for tensor in (*work.operands, OUT)}
        self.block_room = sum(whole.lines for whole in self.whole.values()) * LINE_BYTES
        self.tile_extents = self._tile_extents()
        self.loops = [group for group in reversed(order) if self.counts[group] > 1]

    def _tile_extents(self) -> list[float]:
        blocks = self.blocks
        extents: list[float] = list(blocks.extents)
        for group, items in zip("BMN", (1, *self.tile)):
            left: float = items
            axes = blocks.work.list_order[group]
            if group == blocks.lane_group:
                left, axes = (
                    items * blocks.width,
                    [*blocks.lanes, *(x for x in axes if x not in blocks.lanes)],
                )
            for at in axes:
                extents[at] = min(left, extents[at])
                left /= extents[at]
        return extents

    def _swept(self, groups: list[str]) -> list[float]:
        """The box of a tile, after the loops of `groups` have run."""
        extents = list(self.tile_extents)
        for group in groups:
            for at in self.blocks.work.groups[group]:
                extents[at] = self.blocks.extents[at]
        return extents

    def _fetching(self, tensor: int, scattered: float) -> tuple[float, float]:
        """The cycles to bring a block into the caches, without prefetches and with them.

        `scattered` is the share of its lines that the hardware cannot foresee.
        """
        weights, whole, nbytes = self.weights, self.whole[tensor], self.blocks.work.nbytes[tensor]
        is_result = tensor == OUT
        line, run = (
            (weights.written_line, weights.written_run)
            if is_result
            else (weights.memory_line, weights.memory_run)
        )
        far, near = miss_rate(nbytes, weights.level3_bytes), miss_rate(nbytes, self.level2)
        streaming = whole.lines * (near * weights.cached_line + far * line)
        starting = whole.runs * (near * weights.cached_run + far * run)
        plain = (
            streaming * (1 + scattered * (weights.scattered_write if is_result else weights.scattered_line))
            + starting
        )
        busy = self.arithmetic * weights.overlap_share * (self.steps if is_result else 1)
        lost = miss_rate(whole.room + self.block_room, 2 * self.level2)
        exposed = weights.prefetched_share * plain + lost * whole.lines * weights.level3_line
        # A prefetch waits for its page to be looked up, as a load does.
        walks = whole.pages * far * (weights.written_page if is_result else weights.page)
        return plain + walks, walks + exposed + streaming**2 / (
            streaming + busy
        ) + whole.lines * weights.prefetch

    def _rereading(self, lines: float, runs: float, room: float) -> float:
        weights = self.weights
        near = miss_rate(room, self.level1) * (lines * weights.level2_line + runs * weights.level2_run)
        return near + miss_rate(room, self.level2) * (lines * weights.level3_line + runs * weights.level3_run)

    def operand(self, operand: int) -> dict[tuple[bool, bool], float]:
        """A block's cycles, by whether the operand is packed and whether it is prefetched."""
        blocks, work, weights = self.blocks, self.blocks.work, self.weights
        own, other = "MN"[operand], "NM"[operand]
        is_vector, depth, size = blocks.is_vector(operand), blocks.lengths["K"], work.arithmetic.itemsize
        packed_bytes = blocks.packed_bytes(operand)
        repeats = blocks.repeats(operand) if self.steps * packed_bytes <= KEPT_BYTES else 1
        # A panel is what one tile reads. It is read again once the loops inside the other group's have run.
        between = self.loops[: self.loops.index(other)] if other in self.loops else []
        rereads = self.tiles * (1 - 1 / self.counts[other])
        panel = footprint(work, operand, self.tile_extents)
        room = footprint(work, operand, self._swept(between)).room if between else panel.room
        panel_bytes = packed_bytes / self.counts["B"] / self.counts[own]
        packed_room = panel_bytes * math.prod([self.counts[group] for group in between])
        others = (
            depth * self.tile[1 - operand] * size * (blocks.width if blocks.is_vector(1 - operand) else 1)
        )

        lanes, width = (blocks.lanes, blocks.width) if is_vector else (work.list_order["N"], self.tile[RHS])
        piece = piece_length(work, operand, blocks.extents, lanes, width)
        across = [at for at in range(len(work.axes)) if at not in lanes]
        together = transposable(
            width // piece, piece * size, neighbours(work, operand, blocks.extents, across, piece)
        )
        moving = (
            weights.moved_vector
            + (width / piece / together - 1) * weights.moved_piece
            + together // 2 * weights.shuffle
        )
        lines = packed_bytes / LINE_BYTES
        packed = (
            packed_bytes / (width * size) * moving + self._rereading(lines, 0, 2 * packed_bytes)
        ) / repeats
        packed += self._rereading(
            lines, 0, self.steps * self.block_room if repeats > 1 else packed_bytes + self.whole[operand].room
        )
        packed += rereads * self._rereading(panel_bytes / LINE_BYTES, 0, packed_room + others)

        extra_loads = (width // piece - 1) * is_vector + (work.itemsizes[operand] != size)
        direct = self.tiles * depth * self.tile[operand] * extra_loads * weights.loaded_piece
        direct += rereads * self._rereading(panel.lines, panel.runs, room + others)
        first_reads = self.tiles - rereads
        direct += (
            first_reads
            * self._rereading(panel.lines, panel.runs, self.steps * self.whole[operand].room)
            * (1 - 1 / repeats)
        )
        # Lines that tiles share are read again too.
        direct += max(first_reads * panel.lines / self.whole[operand].lines - 1, 0) * self._rereading(
            self.whole[operand].lines, 0, self.whole[operand].room
        )

        scattered = self._scattered(
            operand, panel.runs, panel.lines, [x for x in self.loops if x != other], weights.streams
        )
        in_order, in_tiles = self._fetching(operand, 0), self._fetching(operand, scattered)
        always = self.whole[operand].lines * weights.prefetch * (1 - 1 / repeats)
        return {
            (True, False): packed + in_order[0] / repeats,
            (True, True): packed + in_order[1] / repeats + always,
            (False, False): direct + in_tiles[0] * weights.unpacked_share / repeats,
            (False, True): direct + in_tiles[1] / repeats + always,
        }

    def _scattered(self, tensor: int, runs: float, lines: float, loops: list[str], most: float) -> float:
        """The hardware follows a few streams, if each tile takes them up where the last one left them."""
        swept = footprint(self.blocks.work, tensor, self._swept(loops[:1]))
        return miss_rate(swept.runs, most) * min(runs * 3 / lines, 1)

    def result(self) -> dict[bool, float]:
        """A task's cycles for its sums and its stores, by whether the result is prefetched."""
        blocks, work, weights = self.blocks, self.blocks.work, self.weights
        size, sums = work.arithmetic.itemsize, self.tiles * self.tile[0] * self.tile[1]
        width, cycles = blocks.width, 0.0
        if blocks.lane_group == "K":
            masks = self.tiles * sum(self.tile) * blocks.lengths["K"] * blocks.masks_lanes / 2
            width, cycles = 1, self.steps * (sums * math.log2(blocks.width) + masks) * weights.reduction
        if blocks.steps > 1:
            lines = sums * width * size / LINE_BYTES
            cycles += self.steps * (
                sums * weights.partial_vector
                + 2 * weights.partial_line * self._rereading(lines, 0, self.block_room)
            )
            if self.splits > 1:
                far = miss_rate(lines * LINE_BYTES * self.splits * blocks.result_blocks, weights.level3_bytes)
                cycles += 2 * lines * (weights.cached_line + far * weights.written_line)
        piece = piece_length(work, OUT, blocks.extents, blocks.lanes, width) if width > 1 else 1
        beside = neighbours(work, OUT, blocks.extents, work.groups["N"], piece)
        if work.list_order["N"][:1] and work.axes[work.list_order["N"][0]].strides[OUT] != piece:
            beside = 1
        beside = self.tile[1] if beside >= blocks.lengths["N"] else math.gcd(beside, self.tile[1])
        together = transposable(width // piece, piece * size, beside)
        storing = sums * (
            weights.stored_vector
            + (width / piece / together - 1) * weights.stored_piece
            + together // 2 * weights.shuffle
        )
        tile, whole = footprint(work, OUT, self.tile_extents), self.whole[OUT]
        swept = footprint(work, OUT, self._swept(self.loops[:1]))
        # A line that is written in parts may have left the cache between them.
        within = max(
            self.tiles * tile.lines - self.tiles / self.counts[(self.loops or "B")[0]] * swept.lines, 0
        )
        later = max(self.tiles * tile.lines - within - whole.lines, 0)
        storing += weights.level2_write * (
            self._rereading(within, 0, tile.room * 4) + self._rereading(later, 0, whole.room)
        )
        plain, prefetched = self._fetching(
            OUT, self._scattered(OUT, tile.runs, tile.lines, self.loops, weights.written_streams)
        )
        return {
            False: cycles + (storing + plain) / self.splits,
            True: cycles + (storing + prefetched) / self.splits,
        }

    def total(self, operands: float, result: float) -> float:
        per_block = self.weights.block + self.arithmetic + operands
        return self.visits * per_block + self.blocks.result_blocks * self.splits * result


WEIGHTS = Weights()


def complete(blocks: Blocks, order: str = "BMN") -> Tiles:
    estimate = Estimate(blocks, order, WEIGHTS)
    chosen = [min(estimate.operand(x).items(), key=lambda item: item[1]) for x in blocks.work.operands]
    result = estimate.result()
    prefetched = [operand for operand, ((_, prefetches), _) in enumerate(chosen) if prefetches]
    prefetched += [OUT] * (blocks.steps == 1 and result[True] < result[False])
    cycles = estimate.total(sum(cycles for _, cycles in chosen), result[OUT in prefetched])
    cycles *= 1 + IDLE_SHARE * max(estimate.wanted / (blocks.result_blocks * estimate.splits) - 1, 0)
    packed = (chosen[LHS][0][0], len(chosen) > RHS and chosen[RHS][0][0])
    return Tiles(blocks, estimate.tile, order, packed, estimate.splits, tuple(prefetched), cycles)
