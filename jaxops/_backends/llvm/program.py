"""A kernel as a generator hands it over: IR, and how to share it among threads."""

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir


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
