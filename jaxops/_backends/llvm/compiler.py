"""Turn a module of LLVM IR into machine code in this process."""

import contextlib
import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from jaxops._backends.llvm.cpus import Processor

_lock = threading.Lock()
_module_numbers = itertools.count()
# llvmlite lets one thread into LLVM at a time. Python waits for this one before it exits.
_worker = ThreadPoolExecutor(1, "jaxops_llvm")


def immortal(thing: Any) -> Any:
    """Never freed: XLA may be using it on another thread, even while Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


@functools.cache
def _host_features() -> dict[str, bool]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return dict(llvm.get_host_cpu_features())


@functools.cache
def host() -> Processor:
    features = frozenset(name for name, present in _host_features().items() if present)
    return Processor(llvm.get_host_cpu_name(), features)


@functools.cache
def _machine(processor: Processor, effort: int) -> Any:
    features = ",".join("-+"[name in processor.features] + name for name in _host_features())
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(processor.model, features, effort, jit=True)


@functools.cache
def _linker() -> Any:
    """An engine that only loads object code. One for each kernel would keep 0.7 MiB for ever."""
    return immortal(llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine.__wrapped__(host(), 0)))


def _checked(module: ir.Module, processor: Processor, effort: int, prefix: str) -> Callable[[], bytes]:
    """What makes the object code of a module that has been found valid."""
    with _lock:
        machine = _machine(processor, effort)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        # A context keeps every constant and type that it has seen, so each module gets its own.
        context = llvm.create_context()
        parsed = llvm.parse_assembly(str(module), context)
        parsed.verify()
        for symbol in (*parsed.functions, *parsed.global_variables):
            if not symbol.is_declaration:  # the linker has one namespace
                symbol.name = prefix + symbol.name

    def object_code() -> bytes:
        with _lock, context, parsed:
            return machine.emit_object(parsed)

    return object_code


def start_compiling(
    module: ir.Module, names: Sequence[str], processor: Processor, effort: int = 2, on_a_thread: bool = True
) -> Callable[[], list[int]]:
    """Check the module now, and generate its code while the caller goes on. `effort` is from 0 to 3.

    The result waits for that, and gives the addresses of the functions `names`. Call it once.
    """
    prefix = f"jaxops{next(_module_numbers)}_"
    object_code = _checked(module, processor, effort, prefix)
    if on_a_thread:
        with contextlib.suppress(RuntimeError):  # Python is exiting, and starts nothing new
            object_code = _worker.submit(object_code).result

    def addresses() -> list[int]:
        code = object_code()
        with _lock:
            _linker().add_object_file(llvm.ObjectFileRef.from_data(code))
            _linker().finalize_object()
            return [_linker().get_function_address(prefix + name) for name in names]

    return addresses


def compile_module(
    module: ir.Module, names: Sequence[str], processor: Processor, effort: int = 2
) -> list[int]:
    return start_compiling(module, names, processor, effort, on_a_thread=False)()
