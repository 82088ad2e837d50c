"""A source of rows feeds one of the sinks."""

from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.program import Program
from jaxops._backends.llvm.rows import copies, path, store, tiles
from jaxops._backends.llvm.rows.work import RowWork


def generate(work: RowWork, processor: Processor, length: int | None = None) -> Program:
    """The operands are the factors, the indices, then any keys or their table, then any old values.

    `length` replaces the number of rows that the sink takes at a time.
    """
    meeting = copies if work.schedule.copies else path
    sink = tiles if work.schedule.tile else store if work.targets is None else meeting
    return sink.generate(work, processor, length)
