"""The interpreter must catch what would go unnoticed on a GPU."""

import numpy as np
import pytest

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from jaxops._backends.triton import interpret  # noqa: E402
from jaxops._backends.triton.launch import Launch  # noqa: E402
from jaxops._ir.types import ArrayType  # noqa: E402


@triton.jit
def copy(source, target, READ: tl.constexpr, WRITE: tl.constexpr, KEEP: tl.constexpr):
    lane = tl.arange(0, 4)
    tl.store(target + lane + WRITE, tl.load(source + lane + READ), lane < KEEP)


def run_copy(read=0, write=0, keep=4):
    output = ArrayType((4,), np.dtype("float32"))
    launch = Launch(copy, 1, (output,), {"READ": read, "WRITE": write, "KEEP": keep})
    return interpret._run_on_host(launch, np.arange(4, dtype="float32"))[0]


def test_a_sound_kernel_runs_and_leaves_triton_unpatched():
    before = tl.load, tl.core.load, tl.tensor.__add__
    np.testing.assert_array_equal(run_copy(), [0, 1, 2, 3])
    assert (tl.load, tl.core.load, tl.tensor.__add__) == before


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"read": 1}, "load of source at element 4, outside its 4"),
        ({"read": -1}, "load of source at element -1"),
        ({"write": 2}, "store of target at element 4"),
        ({"keep": 3}, "element 3 of target was never written"),
    ],
)
def test_faults_are_caught(fault, message):
    with pytest.raises(interpret.KernelFault, match=message):
        run_copy(**fault)
