"""Complete a plan from its blocks, and estimate its cycles on one core."""

import functools
import math

from jaxops._backends.llvm.cpus import LINE_BYTES, Vectors
from jaxops._backends.llvm.dense.tiles import KEPT_BYTES, Blocks, Tiles, ceil_div
from jaxops._backends.llvm.dense.work import LHS, OUT, RHS
from jaxops._backends.llvm.cpus import transposable

WANTED_TASKS = 64
CYCLES_PER_TASK = 100_000
LEVEL3_BYTES = 2**23
# Cycles for each byte and for each contiguous run, from the second cache, the third, and memory.
BYTE = (0.02, 0.07, 0.2)
RUN = (1.0, 12.0, 60.0)
BLOCK, TILE, PIECE, FAR = 100.0, 12.0, 0.8, 1.0


def _run(blocks: Blocks, tensor: int, skipped: tuple[int, ...] = (), start: int = 1) -> int:
    run = start
    for at, stride in blocks.work.axes_of[tensor]:
        if stride == run and at not in skipped:
            run *= blocks.extents[at]
    return run // start


def _piece(blocks: Blocks, tensor: int, axes: tuple[int, ...], width: int) -> int:
    run = 1
    for at in axes:
        if blocks.extents[at] > 1 and blocks.work.axes[at].strides[tensor] != run:
            return math.gcd(run, width)
        run *= blocks.extents[at]
    return width


def _move_cycles(pieces: int, together: int) -> float:
    return 1 + (pieces / together - 1) * PIECE + (together // 2) * 0.5


@functools.lru_cache(4096)
def _tile(vectors: Vectors, rows: int, columns: int, parts: int) -> tuple[int, int]:
    def balanced(length: int, most: int) -> int:
        return ceil_div(length, ceil_div(length, max(most, 1)))

    def cycles(tile: tuple[int, int]) -> float:
        r, c = tile
        return (
            ceil_div(rows, r) * ceil_div(columns, c) * (max(r * c * parts, r + c * parts, 8) + 0.1 * (r + c))
        )

    return min(((balanced(rows, r), balanced(columns, c // parts)) for r, c in vectors.tiles), key=cycles)


def _level(blocks: Blocks, nbytes: int) -> int:
    return (nbytes > blocks.vectors.level2_bytes // 2) + (nbytes > LEVEL3_BYTES)


def complete(blocks: Blocks) -> Tiles:
    work, lengths, width, vectors = blocks.work, blocks.lengths, blocks.width, blocks.vectors
    size, parts = work.arithmetic.itemsize, 1 + (work.arithmetic.kind == "c")
    tile = rows, columns = _tile(vectors, lengths["M"], lengths["N"], parts)
    counts = (ceil_div(lengths["M"], rows), ceil_div(lengths["N"], columns))
    tiles, depth = lengths["B"] * counts[0] * counts[1], lengths["K"]
    visits = blocks.result_blocks * blocks.steps
    rough = visits * tiles * depth * max(rows * columns * parts / 2, 2) + sum(work.nbytes) * BYTE[1]
    wanted = min(WANTED_TASKS, rough / CYCLES_PER_TASK)
    splits = min(max(math.ceil(wanted / blocks.result_blocks), 1), blocks.steps)
    per_task = ceil_div(blocks.steps, splits)
    splits = ceil_div(blocks.steps, per_task)

    cycles, packed, prefetched, footprint = BLOCK, [False, False], [], 0.0
    for operand in work.operands:
        is_vector = blocks.is_vector(operand)
        uses = tiles * depth * tile[operand]
        repeats = blocks.repeats(operand) if per_task * blocks.packed_bytes(operand) <= KEPT_BYTES else 1
        count = math.prod([blocks.extents[at] for at, _ in work.axes_of[operand]])
        nbytes, level = count * work.itemsizes[operand], _level(blocks, work.nbytes[operand])
        run = _run(blocks, operand)
        cycles += count / run * (RUN[level] + (run * work.itemsizes[operand] + 32) * BYTE[level]) / repeats
        if level == 2 and repeats == 1:
            prefetched.append(operand)
        if is_vector:
            lanes, across = blocks.lanes, width
        else:
            leader = max((RHS, OUT), key=work.nbytes.__getitem__)
            lanes = tuple(at for at, _ in work.axes_of[leader] if at in work.groups["N"])
            across = columns
        piece = _piece(blocks, operand, lanes, across)
        together = transposable(across // piece, piece * size, _run(blocks, operand, lanes, piece))
        moved = lengths["B"] * depth * (lengths["MN"[operand]] if is_vector else counts[RHS])
        packed_bytes = blocks.packed_bytes(operand)
        packing = moved * _move_cycles(across // piece, together) / repeats
        packing += packed_bytes * BYTE[_level(blocks, packed_bytes)] * (1 + 1 / repeats)
        direct = uses * ((across // piece - 1) * PIECE * is_vector + (work.itemsizes[operand] != size) * 0.5)
        strides = [work.axes[at].strides[operand] for at in work.groups["K"] if blocks.extents[at] > 1]
        stride = min(strides, default=0) * work.itemsizes[operand]
        if stride > 2 * LINE_BYTES and blocks.lane_group != "K" and nbytes > vectors.level1_bytes / 2:
            direct += (
                tiles * depth * FAR * (1 + (stride % 1024 == 0) + (stride % 4096 == 0)) * min(depth / 32, 1)
            )
        direct += nbytes * BYTE[_level(blocks, nbytes)] * (repeats > 1)
        packed[operand] = packing < direct
        cycles += min(packing, direct)
        footprint += nbytes * (1 + packed[operand] / repeats)

    products = rows * columns * parts
    loads = rows + columns * parts * (len(work.operands) - 1)
    cycles += tiles * (
        TILE + depth * max(products / 2, loads / 2, (products + loads + 1) / 4.5, min(depth / 4, 4))
    )
    streamed = blocks.packed_bytes(RHS) / lengths["B"]
    if streamed > vectors.level1_bytes / 2:
        cycles += lengths["B"] * counts[0] * streamed * BYTE[_level(blocks, int(streamed))] * 0.5
    resident = rows * depth * width * size
    if resident > vectors.level1_bytes * 0.6:
        cycles += tiles * resident * BYTE[_level(blocks, resident)] * 0.5
    cycles *= 1 + 0.03 * max(math.log2(footprint / (vectors.level2_bytes / 2)), 0)
    out_width = width if blocks.lane_group != "K" else 1
    if blocks.lane_group == "K":
        cycles += (
            tiles * rows * columns * math.log2(width) * (1 + (blocks.lane_length % width > 0) * depth / 8)
        )
    sums = tiles * rows * columns
    if blocks.steps > 1:
        cycles += sums * (1 + 2 * out_width * size * BYTE[_level(blocks, sums * out_width * size)])
    cycles *= visits

    piece = _piece(blocks, OUT, blocks.lanes, width) if out_width > 1 else 1
    others = tuple(at for at in range(len(work.axes)) if at not in work.groups["N"])
    beside = _run(blocks, OUT, others, piece)
    together = transposable(
        out_width // piece, piece * size, columns if beside >= lengths["N"] else math.gcd(beside, columns)
    )
    count, run = math.prod([blocks.extents[at] for at, _ in work.axes_of[OUT]]), _run(blocks, OUT)
    level = _level(blocks, work.nbytes[OUT])
    finishing = sums * _move_cycles(out_width // piece, together)
    finishing += count / run * (RUN[level] + (run * work.itemsizes[OUT] + 32) * BYTE[level]) * 1.5
    finishing += (
        count * work.itemsizes[OUT] * BYTE[_level(blocks, count * work.itemsizes[OUT])] * (per_task == 1)
    )
    cycles += blocks.result_blocks * finishing
    if splits > 1:
        shared = splits * blocks.result_blocks * sums * out_width * size
        cycles += shared * 3 * BYTE[_level(blocks, shared)]
    cycles *= 1 + 0.2 * max(wanted / (blocks.result_blocks * splits) - 1, 0)
    return Tiles(blocks, tile, "BMN", (packed[LHS], packed[RHS]), splits, tuple(prefetched), cycles)
