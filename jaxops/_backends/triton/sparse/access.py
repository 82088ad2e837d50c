"""Triton functions that follow an `Access`."""

import triton
import triton.language as tl

from jaxops._backends.triton.library import offsets_of


@triton.jit
def along(
    offsets: tl.tensor,
    mask: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    DIGITS: tl.constexpr,
    WIDE: tl.constexpr,
) -> tuple:
    """Offsets and mask take on the shape of `count` only if the array varies along it."""
    if len(DIGITS) > 0:
        offsets = offsets + offsets_of(count, DIGITS, WIDE)
        mask = mask & (count < SIZE)
    return offsets, mask


@triton.jit
def load_indices(
    indices: tl.tuple, row: tl.tensor, depth: tl.tensor, DEPTH: tl.constexpr, INDICES: tl.constexpr
) -> tuple:
    """Each index, and whether all are in range. Padding becomes 0, so that it is safe to follow."""
    chosen = ()  # type: tuple
    live = row >= 0
    for j in tl.static_range(len(INDICES)):
        start = offsets_of(row, INDICES[j].row, INDICES[j].wide)
        offsets, mask = along(start, row >= 0, depth, DEPTH, INDICES[j].depth, INDICES[j].wide)
        index = tl.load(indices[j] + offsets, mask, 0)
        inside = (index >= 0) & (index < INDICES[j].classes)
        live = live & inside
        chosen = chosen + (tl.where(inside, index, 0),)  # noqa: RUF005  (Triton has no unpacking)
    return chosen, live


@triton.jit
def row_offsets(chosen: tl.tuple, row: tl.tensor, ACCESS: tl.constexpr) -> tl.tensor:
    offsets = offsets_of(row, ACCESS.row, ACCESS.wide)
    for j in tl.static_range(len(ACCESS.steps)):
        if ACCESS.steps[j] != 0:
            offsets = offsets + chosen[j].to(offsets.dtype) * ACCESS.steps[j]
    return offsets
