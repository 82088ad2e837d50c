"""Run a generated CPU kernel outside XLA, with every buffer against a page that kills the process."""

import ctypes
import mmap

import numpy as np

from jaxops._backends.llvm.handler import SCRATCH_HEADER_BYTES
from jaxops._backends.llvm.launch import compiling

_STAGE = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4)


def guarded(values, at_end):
    """A copy of `values` that ends where a guard page starts, or starts where one ends."""
    inside = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * mmap.PAGESIZE), np.uint8)
    for guard in (0, mmap.PAGESIZE + inside):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + guard), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (inside - values.nbytes) * at_end
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def run_guarded(program, processor, result, operands, random, start=None):
    """The results with guards before the buffers, and after. Tasks are shuffled, as among two threads."""
    record, results = compiling(program, processor)(), []

    def unset(nbytes):  # NaN in every dtype
        return guarded(np.full(nbytes, 255, np.uint8), at_end)

    for at_end in (False, True):
        written = unset(result.size * result.dtype.itemsize)
        if start is not None:  # the kernel works in place
            written[:] = np.asarray(start).ravel().view(np.uint8)
        buffers = [unset(program.shared_bytes), written, *(guarded(np.asarray(x), at_end) for x in operands)]
        addresses = np.array([buffer.ctypes.data for buffer in buffers], np.int64)
        for stage in record.stages[: len(program.stages)]:
            scratches = [unset(SCRATCH_HEADER_BYTES + stage.scratch_bytes) for _ in range(2)]
            for scratch in scratches:
                scratch[:SCRATCH_HEADER_BYTES] = 0
            cuts = np.unique([0, *random.integers(0, stage.tasks, 5), stage.tasks]).tolist()
            for at in random.permutation(len(cuts) - 1):
                scratch = scratches[random.integers(2)].ctypes.data
                _STAGE(stage.function)(addresses.ctypes.data, scratch, cuts[at], cuts[at + 1])
        results.append(written.view(result.dtype).reshape(result.shape))
    return results
