"""Estimate a plan's cycles on one core, and make the choices that follow from its blocks."""

import functools
import math

from jaxops._backends.common.contraction_layout import LHS, OUT, RHS
from jaxops._backends.llvm.cpus import LINE_BYTES, Vectors, transposable
from jaxops._backends.llvm.dense.footprint import Footprint, footprint, neighbours, piece_length
from jaxops._backends.llvm.dense.prices import Caches, Weights, miss_rate
from jaxops._backends.llvm.dense.tiles import KEPT_BYTES, Blocks, Tiles
from jaxops._core.arrays import ceil_div

WEIGHTS = Weights()
WANTED_TASKS = 64
CYCLES_PER_TASK = 100_000
# What a plan loses, by this estimate, for having half of the tasks that are wanted.
IDLE_SHARE = 0.15


def _term_cycles(rows: int, columns: int, parts: int, latency: float) -> float:
    """Two multiply-adds and two loads start in each cycle."""
    return max(rows * columns * parts / 2, (rows + columns * parts) / 2, latency)


@functools.lru_cache(4096)
def register_tile(vectors: Vectors, rows: int, columns: int, parts: int) -> tuple[int, int]:
    def balanced(length: int, most: int) -> int:
        return ceil_div(length, ceil_div(length, most))

    def fitting(most_rows: int, most_columns: int) -> tuple[int, int]:
        most_columns = max(most_columns // parts, 1)  # a complex sum takes two registers
        most_rows = min(most_rows, (vectors.registers - 1) // (most_columns * parts + 1))
        return balanced(rows, most_rows), balanced(columns, most_columns)

    def cycles(tile: tuple[int, int]) -> float:
        count = ceil_div(rows, tile[0]) * ceil_div(columns, tile[1])
        return count * (_term_cycles(*tile, parts, 4) + 0.2 * sum(tile))

    return min((fitting(*tile) for tile in vectors.tiles), key=cycles)


class Estimate:
    """The cycles of the parts of a plan. Each tensor's depend only on the choices that are made for it."""

    def __init__(self, blocks: Blocks, order: str, weights: Weights, splits: int | None = None) -> None:
        self.blocks, self.work, self.weights = blocks, blocks.work, weights
        work, lengths, parts = blocks.work, blocks.lengths, 1 + (blocks.work.arithmetic.kind == "c")
        rows, columns = self.tile = register_tile(blocks.vectors, lengths["M"], lengths["N"], parts)
        self.counts = {group: ceil_div(lengths[group], items) for group, items in zip("BMN", (1, *self.tile))}
        self.loops = [group for group in reversed(order) if self.counts[group] > 1]  # innermost first
        self.tiles, self.size = math.prod(self.counts.values()), work.arithmetic.itemsize
        # Where the sum is short, the additions of one tile overlap those of the next.
        term = _term_cycles(rows, columns, parts, min(lengths["K"] / 4, 4))
        overhead = weights.term + (rows + columns * parts) * weights.load
        self.arithmetic = self.tiles * (weights.tile + lengths["K"] * (term + overhead))

        self.wanted = min(WANTED_TASKS, work.rough_cycles / CYCLES_PER_TASK)
        self.steps = ceil_div(blocks.steps, splits or max(math.ceil(self.wanted / blocks.result_blocks), 1))
        self.splits = ceil_div(blocks.steps, self.steps)
        self.caches = Caches(blocks.vectors, weights)
        self.whole = {tensor: footprint(work, tensor, blocks.extents) for tensor in (*work.operands, OUT)}
        self.block_room = sum(whole.lines for whole in self.whole.values()) * LINE_BYTES
        self.tile_extents = self._tile_extents()

    def _tile_extents(self) -> list[float]:
        blocks = self.blocks
        extents: list[float] = list(blocks.extents)
        for group, items in zip("BMN", (1, *self.tile)):
            left, axes = float(items), self.work.list_order[group]
            if group == blocks.lane_group:
                left *= blocks.width
                axes = [*blocks.lanes, *(at for at in axes if at not in blocks.lanes)]
            for at in axes:
                if left < extents[at]:
                    extents[at] = left
                left /= extents[at]
        return extents

    def _swept(self, tensor: int, groups: list[str]) -> Footprint:
        """What the tiles have touched once the loops of `groups` have run."""
        extents = list(self.tile_extents)
        for group in groups:
            for at in self.work.groups[group]:
                extents[at] = self.blocks.extents[at]
        return footprint(self.work, tensor, extents)

    def _fetching(self, tensor: int, scattered: float) -> tuple[float, float]:
        whole, nbytes = self.whole[tensor], self.work.nbytes[tensor]
        busy = self.arithmetic * (self.steps if tensor == OUT else 1)
        return self.caches.fetching(whole, nbytes, tensor == OUT, scattered, busy, self.block_room)

    def _packing(self, operand: int) -> float:
        blocks, work, weights = self.blocks, self.work, self.weights
        lanes = blocks.lanes if blocks.is_vector(operand) else work.list_order["N"]
        width = blocks.width if blocks.is_vector(operand) else self.tile[RHS]
        piece = piece_length(work, operand, blocks.extents, lanes, width)
        beside = neighbours(
            work, operand, blocks.extents, set(range(len(work.axes))).difference(lanes), piece
        )
        together = transposable(width // piece, piece * self.size, beside)
        extras = (width / piece / together - 1) * weights.moved_piece + together // 2 * weights.shuffle
        nbytes = blocks.packed_bytes(operand)
        moving = nbytes / (width * self.size) * (weights.moved_vector + extras)
        return moving + self.caches.rereading(nbytes / LINE_BYTES, 2 * nbytes)

    def operand(self, operand: int) -> dict[tuple[bool, bool], float]:
        """A block's cycles, by whether the operand is packed and whether it is prefetched."""
        blocks, weights, rereading = self.blocks, self.weights, self.caches.rereading
        own, other = "MN"[operand], "NM"[operand]
        whole, nbytes, depth = self.whole[operand], blocks.packed_bytes(operand), blocks.lengths["K"]
        repeats = blocks.repeats(operand) if self.steps * nbytes <= KEPT_BYTES else 1
        # A panel is what one tile reads. It is read again once the loops inside the other group's have run.
        between = self.loops[: self.loops.index(other)] if other in self.loops else []
        first_reads = self.tiles / self.counts[other]
        rereads = self.tiles - first_reads
        others = depth * self.tile[1 - operand] * self.size * blocks.width ** blocks.is_vector(1 - operand)

        panel_bytes = nbytes / self.counts["B"] / self.counts[own]
        since_packed = self.steps * self.block_room if repeats > 1 else nbytes + whole.room
        since_read = others + panel_bytes * math.prod([self.counts[group] for group in between])
        packed = self._packing(operand) / repeats + rereading(nbytes / LINE_BYTES, since_packed)
        packed += rereads * rereading(panel_bytes / LINE_BYTES, since_read)

        panel, extra_loads = self._swept(operand, []), int(self.work.itemsizes[operand] != self.size)
        if blocks.is_vector(operand):
            piece = piece_length(self.work, operand, blocks.extents, blocks.lanes, blocks.width)
            extra_loads += blocks.width // piece - 1
        since_read = others + (self._swept(operand, between) if between else panel).room
        direct = self.tiles * depth * self.tile[operand] * extra_loads * weights.loaded_piece
        direct += rereads * rereading(panel.lines, since_read, panel.runs)
        direct += (
            first_reads * rereading(panel.lines, self.steps * whole.room, panel.runs) * (1 - 1 / repeats)
        )
        direct += rereading(max(first_reads * panel.lines - whole.lines, 0), whole.room)  # that tiles share

        swept = self._swept(operand, [group for group in self.loops if group != other][:1])
        in_order = self._fetching(operand, 0)
        in_tiles = self._fetching(operand, _scattered(panel, swept, weights.streams))
        needless = whole.lines * weights.prefetch * (1 - 1 / repeats)
        return {
            (True, False): packed + in_order[0] / repeats,
            (True, True): packed + in_order[1] / repeats + needless,
            (False, False): direct + in_tiles[0] * weights.unpacked_share / repeats,
            (False, True): direct + in_tiles[1] / repeats + needless,
        }

    def _summing(self, width: int) -> float:
        """A task's cycles to add up lanes, blocks and splits."""
        blocks, weights, sums, cycles = self.blocks, self.weights, self.tiles * math.prod(self.tile), 0.0
        if blocks.lane_group == "K":
            masks = self.tiles * sum(self.tile) * blocks.lengths["K"] * blocks.masks_lanes / 2
            cycles += self.steps * (sums * math.log2(blocks.width) + masks) * weights.reduction
        lines = sums * width * self.size / LINE_BYTES
        if blocks.steps > 1:
            traffic = 2 * weights.partial_line * self.caches.rereading(lines, self.block_room)
            cycles += self.steps * (sums * weights.partial_vector + traffic)
        if self.splits > 1:
            far = miss_rate(lines * LINE_BYTES * self.splits * blocks.result_blocks, weights.level3_bytes)
            cycles += 2 * lines * (weights.cached_line + far * weights.written_line)
        return cycles

    def _storing(self, width: int) -> float:
        """The cycles of one tile's stores."""
        blocks, work, weights, columns = self.blocks, self.work, self.weights, self.work.list_order["N"]
        piece = piece_length(work, OUT, blocks.extents, blocks.lanes, width) if width > 1 else 1
        is_beside = columns and work.axes[columns[0]].strides[OUT] == piece
        beside = neighbours(work, OUT, blocks.extents, columns, piece) if is_beside else 1
        beside = self.tile[RHS] if beside >= blocks.lengths["N"] else math.gcd(beside, self.tile[RHS])
        together = transposable(width // piece, piece * self.size, beside)
        extras = (width / piece / together - 1) * weights.stored_piece + together // 2 * weights.shuffle
        return math.prod(self.tile) * (weights.stored_vector + extras)

    def result(self) -> dict[bool, float]:
        """A task's cycles for its sums and its stores, by whether the result is prefetched."""
        width, rereading = 1 if self.blocks.lane_group == "K" else self.blocks.width, self.caches.rereading
        tile, swept, whole = self._swept(OUT, []), self._swept(OUT, self.loops[:1]), self.whole[OUT]
        # A line that is written in parts may leave the cache between them: in the innermost loop, or later.
        sweeps = self.tiles / self.counts[self.loops[0]] if self.loops else 1
        soon = max(self.tiles * tile.lines - sweeps * swept.lines, 0)
        later = max(self.tiles * tile.lines - soon - whole.lines, 0)
        rewriting = self.weights.level2_write * (
            rereading(soon, 4 * tile.room) + rereading(later, whole.room)
        )
        storing, summing = self.tiles * self._storing(width) + rewriting, self._summing(width)
        fetching = self._fetching(OUT, _scattered(tile, swept, self.weights.written_streams))
        return {choice: summing + (storing + fetching[choice]) / self.splits for choice in (False, True)}

    def total(self, operands: float, result: float) -> float:
        per_block = self.weights.block + self.arithmetic + operands
        return self.blocks.result_blocks * (self.blocks.steps * per_block + self.splits * result)


def _scattered(tile: Footprint, swept: Footprint, streams: float) -> float:
    """The hardware follows a few streams, if each tile takes them up where the last one left them."""
    return miss_rate(swept.runs, streams) * min(3 * tile.runs / tile.lines, 1)


@functools.lru_cache(1024)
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
