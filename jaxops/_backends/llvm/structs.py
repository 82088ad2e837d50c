"""The C structs that the handler reads: those of XLA's `ffi/api/c_api.h`, then our own."""

import ctypes
from typing import Any

from jaxops._backends.llvm.code import I32, WORD, Int

# XLA raises the FFI's major version when it moves or removes a field. A minor version only adds or renames.
API_MAJOR = 0
METADATA_EXTENSION = 1
INTERNAL_ERROR = 13
_INT = ctypes.c_int32


def struct(*fields: str | tuple[str, Any]) -> Any:
    """A field given by its name alone is a pointer, a size or a 64-bit integer."""
    typed = [(field, ctypes.c_int64) if isinstance(field, str) else field for field in fields]
    return type("Struct", (ctypes.Structure,), {"_fields_": typed})


def _versioned(*fields: str | tuple[str, Any]) -> Any:
    return struct("struct_size", "extension_start", *fields)


Version = _versioned(("major", _INT), ("minor", _INT))
Extension = struct("struct_size", ("type", _INT), "next", "metadata")
Metadata = struct("struct_size", ("version", Version), ("traits", _INT))
Buffers = _versioned("size", "types", "items")
Attributes = _versioned("size", "types", "names", "items")
Frame = _versioned(
    "api", "context", ("stage", _INT), ("args", Buffers), ("rets", Buffers), ("attrs", Attributes)
)
Buffer = _versioned(("dtype", _INT), "data")
Scalar = struct(("dtype", _INT), "value")
Text = struct("start", "length")
Api = _versioned(
    ("version", Version),
    "internal_api",
    "error_create",
    "error_details",
    "error_destroy",
    "handler_register",
    "stream_get",
    "type_register",
    "context_get",
    "state_set",
    "state_get",
    "memory_allocate",
    "memory_free",
    "pool_schedule",
    "pool_threads",
)
CreateError = _versioned("message", ("code", _INT))
DestroyError = _versioned("error")
Schedule = _versioned("context", "task", "data")
CountThreads = _versioned("context", "count")

# `function(buffers, scratch, first, last)` does those of `tasks`. More than `threads` would not pay.
Stage = struct("function", "tasks", "threads", "scratch_bytes")
MOST_STAGES = 4
# A stage with no tasks is left out.
Record = struct("next", "key", "result_bytes", "shared_bytes", ("stages", Stage * MOST_STAGES))
Job = struct("stage", "buffers", "team", "taken", "done", "failed", "holders")


class At:
    """A struct at an address in generated code. Index it by the names of its fields."""

    def __init__(self, struct: Any, address: Int) -> None:
        self.struct, self.address = struct, address

    def field(self, name: str) -> Int:
        return self.address + getattr(self.struct, name).offset

    def inner(self, name: str) -> "At":
        return At(dict(self.struct._fields_)[name], self.field(name))

    def _kind(self, name: str) -> Any:
        return I32 if getattr(self.struct, name).size == 4 else WORD

    def __getitem__(self, name: str) -> Int:
        return self.address.code.load(self.field(name), self._kind(name))

    def __setitem__(self, name: str, value: Int | int) -> None:
        self.address.code.store(self.field(name), value, self._kind(name))

    def fill(self, **values: Int | int) -> Int:
        for name, value in values.items():
            self[name] = value
        return self.address
