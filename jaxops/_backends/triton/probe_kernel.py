"""The smallest kernel that exercises the Triton toolchain."""

import triton
import triton.language as tl


@triton.jit
def copy_one(source: tl.tensor, target: tl.tensor) -> None:
    tl.store(target, tl.load(source))
