"""The Triton kernel of a contraction. It reads each operand where it lies."""

import triton
import triton.language as tl

from jaxops._backends.triton.library import rounded_to_tf32


@triton.jit
def _span_offsets(lane: tl.tensor, program: tl.tensor, step: tl.tensor, SPAN: tl.constexpr) -> tuple:
    index = tl.zeros_like(lane)
    if SPAN.tile > 1:
        index = lane // SPAN.lane_period % SPAN.tile
    if SPAN.tiles > 1:
        number = step if SPAN.summed else program
        index += (number // SPAN.period % SPAN.tiles).to(lane.dtype) * SPAN.tile
    offsets = tl.zeros_like(lane)
    for d in tl.static_range(len(SPAN.digits)):
        digit = index // SPAN.digits[d][0]
        if d + 1 < len(SPAN.digits):
            digit %= SPAN.digits[d][1]
        offsets += digit * SPAN.digits[d][2]
    inside = index < SPAN.extent if SPAN.extent % SPAN.tile != 0 else tl.full(lane.shape, True, tl.int1)
    return offsets, inside


@triton.jit
def _side_offsets(program: tl.tensor, step: tl.tensor, SIDE: tl.constexpr, WIDE: tl.constexpr) -> tuple:
    lane = tl.arange(0, SIDE.lanes)
    if WIDE:
        lane = lane.to(tl.int64)
    offsets = tl.zeros_like(lane)
    inside = tl.full((SIDE.lanes,), True, tl.int1)
    for s in tl.static_range(len(SIDE.spans)):
        more, also_inside = _span_offsets(lane, program, step, SIDE.spans[s])
        offsets += more
        inside &= also_inside
    if SIDE.contiguous > 0:  # Triton cannot see this through the divisions
        offsets = tl.max_contiguous(tl.multiple_of(offsets, SIDE.contiguous), SIDE.contiguous)
    return offsets, inside


@triton.jit
def _tile_offsets(program: tl.tensor, step: tl.tensor, VIEW: tl.constexpr) -> tuple:
    offsets, inside = _side_offsets(program, step, VIEW.sides[0], VIEW.wide)
    for s in tl.static_range(1, len(VIEW.sides)):
        more, also_inside = _side_offsets(program, step, VIEW.sides[s], VIEW.wide)
        offsets = tl.expand_dims(offsets, s) + more
        inside = tl.expand_dims(inside, s) & also_inside
    return offsets, inside


@triton.jit
def _reorder(tile: tl.tensor, VIEW: tl.constexpr) -> tl.tensor:
    if len(VIEW.order) > 0:
        tile = tl.permute(tl.reshape(tile, VIEW.split), VIEW.order)
    return tl.reshape(tile, VIEW.shape)


@triton.jit
def _load_factor(
    array: tl.tensor, program: tl.tensor, step: tl.tensor, VIEW: tl.constexpr, FACTOR: tl.constexpr
) -> tl.tensor:
    offsets, inside = _tile_offsets(program, step, VIEW)
    factor = _reorder(tl.load(array + offsets, inside, 0.0), VIEW).to(FACTOR)
    if FACTOR.primitive_bitwidth > 2 * array.dtype.element_ty.primitive_bitwidth:
        # Triton 3.6 cannot compile a float64 dot that it traces back to a 16-bit load. It stops at a sum.
        factor = tl.sum(tl.expand_dims(factor, 0), 0)
    return factor


@triton.jit
def _prepared(factor: tl.tensor, PREPARATION: tl.constexpr) -> tl.tensor:
    if PREPARATION == "round":
        factor = rounded_to_tf32(factor)
    elif PREPARATION == "touch":
        factor += 0.0
    return factor


@triton.jit
def _finish(
    total: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    tile: tl.tensor,
    OUT: tl.constexpr,
    ADDEND: tl.constexpr,
    SUM: tl.constexpr,
    TOTAL: tl.constexpr,
) -> None:
    if SUM.scaled:
        total *= tl.load(alpha).to(TOTAL)
    if SUM.has_addend:
        offsets, inside = _tile_offsets(tile, tile, ADDEND)
        total = _reorder(total, OUT) + tl.load(beta).to(TOTAL) * tl.load(addend + offsets, inside).to(TOTAL)
        result = total.to(out.dtype.element_ty)
    else:
        result = _reorder(total.to(out.dtype.element_ty), OUT)
    offsets, inside = _tile_offsets(tile, tile, OUT)
    tl.store(out + offsets, result, inside)


@triton.jit
def jaxops_contract(
    lhs: tl.tensor,
    rhs: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    LHS: tl.constexpr,
    RHS: tl.constexpr,
    OUT: tl.constexpr,
    ADDEND: tl.constexpr,
    SUM: tl.constexpr,
    FACTOR: tl.constexpr,
    TOTAL: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if SUM.splits > 1:
        split = program // SUM.result_tiles
        first = split * SUM.steps_each
        stop = tl.minimum(first + SUM.steps_each, SUM.steps)
    else:
        first = 0
        stop = SUM.steps

    total = tl.zeros(SUM.shape, TOTAL)
    for step in range(first, stop):
        left = _load_factor(lhs, program, program * 0 + step, LHS, FACTOR)
        right = _load_factor(rhs, program, program * 0 + step, RHS, FACTOR)
        left, right = _prepared(left, SUM.preparation[0]), _prepared(right, SUM.preparation[1])
        if SUM.as_matrices:
            total = tl.dot(left, right, total, input_precision=SUM.precision, out_dtype=TOTAL)
        else:
            total += left.to(TOTAL)[:, :, :, None] * right.to(TOTAL)[:, :, None, :]
    if not SUM.as_matrices:
        total = tl.sum(total, 0)

    if SUM.splits > 1:
        out += split.to(tl.int64) * SUM.result_size
    _finish(total, alpha, beta, addend, out, program, OUT, ADDEND, SUM, TOTAL)
