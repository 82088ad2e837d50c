"""The one door to the modules that need llvmlite, so that jaxops imports and plans without it."""

import functools
import os
import platform
import sys
import traceback
from typing import Any

import jax

from jaxops._backends.llvm.cpus import Processor
from jaxops._core.backend import Verdict

TOO_SMALL = Verdict(False, "it is too small to repay a kernel")


def is_tested_platform() -> bool:
    return sys.platform == "linux" and platform.machine() == "x86_64"


@functools.cache
def toolchain_fault() -> str | None:
    """Registers the handler, which a serialised executable needs before it can be loaded."""
    if os.name != "posix":
        return "the CPU kernels need Linux or macOS"
    try:
        from jaxops._backends.llvm.launch import register

        register()
    except Exception as error:  # a broken package, a new FFI, or a system that forbids generated code
        origin = "".join(frame.filename for frame in traceback.extract_tb(error.__traceback__))
        cure = '. Mend it with: pip install --upgrade "llvmlite>=0.43"' * ("llvmlite" in f"{origin}{error}")
        return f"the CPU kernels cannot be set up. {type(error).__name__}: {error}{cure}"
    return None


def processor() -> Processor:
    if toolchain_fault():
        return Processor("unknown", frozenset())
    from jaxops._backends.llvm.compiler import host

    return host()


def launch_kernel(
    work: Any, result: jax.ShapeDtypeStruct, *operands: Any, in_place: bool = False
) -> jax.Array:
    from jaxops._backends.llvm.launch import launch

    return launch(work, result, *operands, in_place=in_place)
