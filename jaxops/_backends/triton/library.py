"""Triton functions that the kernels of several operations call."""

import triton
import triton.language as tl


@triton.jit
def offsets_of(count: tl.tensor, DIGITS: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    """The offset of each count, by the `Digits` of an array. `WIDE` asks for 64 bits."""
    if WIDE:
        count = count.to(tl.int64)
    offsets = tl.zeros_like(count)
    for d in tl.static_range(len(DIGITS)):
        digit = count // DIGITS[d][0]
        if d + 1 < len(DIGITS):
            digit %= DIGITS[d][1]
        offsets += digit * DIGITS[d][2]
    return offsets


@triton.jit
def load_keys(keys: tl.tensor, at: tl.tensor, inside: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Keys, with -1 for those outside [0, COUNT) and for lanes that are not `inside`."""
    key = tl.load(keys + at, inside, -1)
    return tl.where((key >= 0) & (key < COUNT), key, -1)


@triton.jit
def rounded_to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores truncate, which biases a sum. Half a unit is added as a float, so that NaN stays NaN."""
    power = (x.to(tl.int32, bitcast=True) & -(1 << 23)).to(tl.float32, bitcast=True)
    raised = x + power * (1 / (1 << 11))
    return (raised.to(tl.int32, bitcast=True) & -(1 << 13)).to(tl.float32, bitcast=True)


@triton.jit
def jaxops_copy_one(source: tl.tensor, target: tl.tensor) -> None:
    """The smallest kernel that exercises the toolchain."""
    tl.store(target, tl.load(source))
