"""Call a generated kernel from a compiled program.

There is one FFI target. A call carries a description of its work, and no address or machine code. So a
program that was cached or serialised runs in another process and on another kind of CPU: when it is
loaded, the handler asks Python for any kernel that it has not met. Lowering has usually started on it.
"""

import ctypes
import functools
import hashlib
import pathlib
import re
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxops._backends.llvm import structs
from jaxops._backends.llvm.cells import kernel as cells
from jaxops._backends.llvm.cells.work import CellWork
from jaxops._backends.llvm.compiler import compile_module, host, immortal, start_compiling
from jaxops._backends.llvm.cpus import Processor
from jaxops._backends.llvm.dense import kernel as dense
from jaxops._backends.llvm.dense.work import TiledWork
from jaxops._backends.llvm.descriptions import described, restored
from jaxops._backends.llvm.grouped import kernel as grouped
from jaxops._backends.llvm.grouped.work import GroupedWork
from jaxops._backends.llvm.handler import handler_module
from jaxops._backends.llvm.joins import kernel as join
from jaxops._backends.llvm.joins import places, starts
from jaxops._backends.llvm.joins.work import JoinWork, PlacesWork
from jaxops._backends.llvm.pointers import kernel as pointers
from jaxops._backends.llvm.pointers import starts as pointer_starts
from jaxops._backends.llvm.program import Program
from jaxops._backends.llvm.rows import kernel as rows
from jaxops._backends.llvm.rows import sort
from jaxops._backends.llvm.rows.work import RowWork
from jaxops._backends.llvm.tables import RowsOfEntries, Sort, Starts, StartsOfPointers
from jaxops._compat.versions import installed_version

# The number changes when an old description would be misread.
TARGET = "jaxops_llvm_3"
GENERATORS: dict[type, Callable[[Any, Processor], Program]] = {
    CellWork: cells.generate,
    TiledWork: dense.generate,
    GroupedWork: grouped.generate,
    JoinWork: join.generate,
    PlacesWork: places.generate,
    RowsOfEntries: pointers.generate,
    RowWork: rows.generate,
    Sort: sort.generate,
    Starts: starts.generate,
    StartsOfPointers: pointer_starts.generate,
}

_lock = threading.Lock()
_started: dict[int, Callable[[], Any]] = {}
_published: set[int] = set()


def _key(description: str) -> int:
    return int.from_bytes(hashlib.sha256(description.encode()).digest()[:8], "little", signed=True)


def compiling(program: Program, processor: Processor) -> Callable[[], Any]:
    """What waits for the program's machine code, and gives it as a record for the handler."""
    record = structs.Record(result_bytes=program.result_bytes, shared_bytes=program.shared_bytes)
    stages = program.stages
    addresses = start_compiling(program.module, [stage.function for stage in stages], processor)

    def finished() -> Any:
        for at, (address, stage) in enumerate(zip(addresses(), stages)):
            record.stages[at] = structs.Stage(address, *stage[1:])
        return record

    return finished


def _start(description: str) -> None:
    with _lock:
        if (key := _key(description)) not in _published and key not in _started:
            work = restored(description, GENERATORS)
            _started[key] = compiling(GENERATORS[type(work)](work, host()), host())


def _publish(description: str) -> None:
    _start(description)
    with _lock:
        if (key := _key(description)) not in _published:
            record = immortal(_started.pop(key)())
            record.key = key
            register()(ctypes.addressof(record))
            _published.add(key)


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
def _resolve(start: int, length: int) -> int:
    description = ctypes.string_at(start, length).decode()
    try:
        _publish(description)
    except BaseException as error:  # XLA raises it in place of the program; ctypes would drop an interrupt
        message = f"jaxops cannot compile {description}: {error!r}".encode()
        return ctypes.addressof(immortal(ctypes.create_string_buffer(message)))
    return 0


def _api_version() -> tuple[int, int]:
    """The installed one, which XLA always accepts. It drops an older one after a year."""
    header = (pathlib.Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text()
    major, minor = map(int, re.findall(r"^#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header, re.MULTILINE))
    if major != structs.API_MAJOR:
        raise RuntimeError(
            f"jaxlib {installed_version('jaxlib')} has version {major}.{minor} of XLA's FFI, and this jaxops "
            f"needs {structs.API_MAJOR}.x. Upgrade jaxops, or install an earlier jax"
        )
    return major, minor


@functools.cache
def register() -> Callable[[int], int]:
    """Give XLA the handler. Returns the native function that publishes a record to it."""
    resolver = ctypes.cast(immortal(_resolve), ctypes.c_void_p).value
    assert resolver is not None
    stages = ("instantiate", "execute")
    publish, *addresses = compile_module(
        handler_module(_api_version(), resolver), ["publish", *stages], host(), 0
    )
    handlers = {stage: jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(at)) for stage, at in zip(stages, addresses)}
    jax.ffi.register_ffi_target(TARGET, handlers, platform="cpu")
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(publish)


def launch(work: Any, result: jax.ShapeDtypeStruct, *operands: jax.Array, in_place: bool) -> jax.Array:
    """With `in_place` the result starts as the last operand."""
    _start(description := described(work))
    aliases = {len(operands) - 1: 0} if in_place else {}
    return jax.ffi.ffi_call(TARGET, result, input_output_aliases=aliases)(
        *operands, description=description, key=np.int64(_key(description))
    )
