"""Turn a module of LLVM IR into machine code in this process."""

import contextlib
import functools
import gc
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from jaxops._backends.llvm.cpus import Processor

_lock = threading.Lock()


@functools.cache
def _host_features() -> dict[str, bool]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return dict(llvm.get_host_cpu_features())


@functools.cache
def host() -> Processor:
    features = frozenset(name for name, present in _host_features().items() if present)
    return Processor(llvm.get_host_cpu_name(), features)


def _machine(processor: Processor, effort: int) -> Any:
    features = ",".join("-+"[name in processor.features] + name for name in _host_features())
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(processor.model, features, effort, jit=True)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A module is thousands of objects that soon die together.

    If collections ran meanwhile, they would count as old, and bring on a walk of the whole heap, which takes
    longer than the compilation.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@collector_paused()
def compile_module(
    module: ir.Module, names: Sequence[str], processor: Processor, effort: int = 2
) -> list[int]:
    """The addresses of the functions `names`. `effort` is that of the code generator, from 0 to 3."""
    with _lock:
        machine = _machine(processor, effort)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        parsed = llvm.parse_assembly(str(module))
        parsed.verify()
        engine = llvm.create_mcjit_compiler(parsed, machine)
        engine.finalize_object()
        addresses = [engine.get_function_address(name) for name in names]
        engine.remove_module(parsed)
        parsed.close()
        # Never freed: XLA may be running this code on another thread, even while Python exits.
        engine.detach()
    return addresses
