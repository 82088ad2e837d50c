"""Turn a module of LLVM IR into machine code in this process."""

import ctypes
import functools
import itertools
import threading
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from jaxops._backends.llvm.cpus import Processor

_lock = threading.Lock()
_module_numbers = itertools.count()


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


def compile_module(
    module: ir.Module, names: Sequence[str], processor: Processor, effort: int = 2
) -> list[int]:
    """The addresses of the functions `names`. `effort` is that of the code generator, from 0 to 3."""
    with _lock:
        machine, prefix = _machine(processor, effort), f"jaxops{next(_module_numbers)}_"
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        # A context keeps every constant and type that it has seen, so each module gets its own.
        with llvm.create_context() as context, llvm.parse_assembly(str(module), context) as parsed:
            parsed.verify()
            for symbol in (*parsed.functions, *parsed.global_variables):
                if not symbol.is_declaration:  # the linker has one namespace
                    symbol.name = prefix + symbol.name
            code = machine.emit_object(parsed)
        _linker().add_object_file(llvm.ObjectFileRef.from_data(code))
        _linker().finalize_object()
        return [_linker().get_function_address(prefix + name) for name in names]
