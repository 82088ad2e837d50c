"""A kernel as a generator hands it over: IR, and how to share it among threads."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from jaxops._backends.llvm.code import Code, Int
from jaxops._backends.llvm.cpus import in_lines
from jaxops._backends.llvm.handler import SCRATCH_HEADER_BYTES


class Stage(NamedTuple):
    """`function(buffers, scratch, first, last)` does those of `tasks`, which may run in any order."""

    function: str
    tasks: int
    threads: int  # more would not pay
    scratch_bytes: int  # for each thread, after the header


class Program(NamedTuple):
    module: ir.Module
    stages: Sequence[Stage]  # up to four; each starts when the one before has ended
    result_bytes: int
    shared_bytes: int  # of memory that a stage leaves for later ones


class StageCode(Code):
    """The function of a stage. Ask it for operands and memory before any loop or branch."""

    def __init__(self, module: ir.Module, name: str, hides_counters: bool = True) -> None:
        super().__init__(module, name, 4, hides_counters)
        self._buffers, self._header, self.first, self.last = self.arguments
        self.shared, self.result = self.load(self._buffers), self.load(self._buffers + 8)
        self._reserved = 0

    def operand(self, number: int) -> Int:
        return self.load(self._buffers + 8 * (number + 2))

    def remembered(self, number: int) -> Int:
        """The address of one of a few words that start as 0, and last as long as the thread's memory."""
        return self._header + 8 * (number + 1)

    def reserve(self, nbytes: int, byte: int | None = None) -> Int:
        """A thread's own memory, which lasts for all the tasks that it takes. It starts full of `byte`."""
        start = self._header + (SCRATCH_HEADER_BYTES + self._reserved)
        self._reserved += in_lines(nbytes)
        if byte is not None:
            with self.when(self.load(self._header).compared("==", 0)):
                self.call("memset", start, byte, nbytes)
        return start

    def tasks(self) -> contextlib.AbstractContextManager[Int]:
        """Loop over those that this call has."""
        self.store(self._header, 1)
        return self.loop(self.first, self.last)

    def stage(self, tasks: int, threads: int) -> Stage:
        self.finish()
        return Stage(self.function.name, tasks, max(threads, 1), self._reserved)
