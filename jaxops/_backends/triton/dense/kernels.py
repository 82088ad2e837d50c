"""The Triton kernel of a contraction. It reads each operand where it lies."""

import triton
import triton.language as tl

from jaxops._backends.triton.library import offsets_of, rounded_to_tf32


@triton.jit
def _span_offsets(lane: tl.tensor, program: tl.tensor, step: tl.tensor, SPAN: tl.constexpr) -> tuple:
    index = tl.zeros_like(lane)
    if SPAN.tile > 1:
        index = lane // SPAN.lane_period % SPAN.tile
    if SPAN.tiles > 1:
        number = step if SPAN.summed else program
        index += (number // SPAN.period % SPAN.tiles).to(lane.dtype) * SPAN.tile
    inside = index < SPAN.extent if SPAN.extent % SPAN.tile != 0 else tl.full(lane.shape, True, tl.int1)
    return offsets_of(index, SPAN.digits, False), inside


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
def _finish(total: tl.tensor, epilogue: tl.tuple, out: tl.tensor, tile: tl.tensor, C: tl.constexpr) -> None:
    if C.scaled:
        total *= tl.load(epilogue[0]).to(C.total)
    if C.has_addend:
        offsets, inside = _tile_offsets(tile, tile, C.addend)
        beta, addend = (
            tl.load(epilogue[len(epilogue) - 2]),
            tl.load(epilogue[len(epilogue) - 1] + offsets, inside),
        )
        result = (_reorder(total, C.out) + beta.to(C.total) * addend.to(C.total)).to(out.dtype.element_ty)
    else:
        result = _reorder(total.to(out.dtype.element_ty), C.out)
    offsets, inside = _tile_offsets(tile, tile, C.out)
    tl.store(out + offsets, result, inside)


@triton.jit
def jaxops_contract(
    lhs: tl.tensor, rhs: tl.tensor, epilogue: tl.tuple, out: tl.tensor, C: tl.constexpr
) -> None:
    """`epilogue` holds those of alpha, beta and the addend that apply. `C` is a `backend.Constants`."""
    program = tl.program_id(0)
    if C.splits > 1:
        split = program // C.result_tiles
        first = split * C.steps_each
        stop = tl.minimum(first + C.steps_each, C.steps)
    else:
        first = 0
        stop = C.steps

    total = tl.zeros(C.shape, C.total)
    for step in range(first, stop):
        left = _load_factor(lhs, program, program * 0 + step, C.lhs, C.factor)
        right = _load_factor(rhs, program, program * 0 + step, C.rhs, C.factor)
        left, right = _prepared(left, C.preparation[0]), _prepared(right, C.preparation[1])
        if C.as_matrices:
            total = tl.dot(left, right, total, input_precision=C.precision, out_dtype=C.total)
        else:
            total += left.to(C.total)[:, :, :, None] * right.to(C.total)[:, :, None, :]
    if not C.as_matrices:
        total = tl.sum(total, 0)

    if C.splits > 1:
        out += split.to(tl.int64) * C.result_size
    _finish(total, epilogue, out, program, C)
