"""Whether the installed Triton toolchain works, found by compiling a kernel with it."""

import concurrent.futures
import functools
import importlib.util

import jax
import numpy as np
from jax.interpreters import mlir

from jaxops._backends.triton.launch import Launch, compiling_triton, launch_on_gpu
from jaxops._compat.versions import Primitive, installed_version
from jaxops._core.devices import Gpu
from jaxops._ir.types import ArrayType


def _compile_a_copy(gpu: Gpu) -> None:
    from jaxops._backends.triton.library import jaxops_copy_one

    launch = Launch(jaxops_copy_one, 1, (ArrayType((1,), np.dtype("float32")),), {})
    # Through a primitive, as the real kernels go: called directly under jit, jax-triton 0.4.1 fails.
    copy = Primitive("jaxops_probe")
    copy.def_abstract_eval(lambda x: x)
    mlir.register_lowering(copy, mlir.lower_fun(lambda x: launch_on_gpu(gpu, launch, [x])[0], False))
    with compiling_triton(gpu):
        jax.jit(copy.bind).trace(jax.ShapeDtypeStruct((1,), "float32")).lower(lowering_platforms=("cuda",))


@functools.cache
def compiler_fault(gpu: Gpu) -> str | None:
    """Why Triton kernels cannot be compiled here, and the cure. None if they can."""
    try:
        # A new thread has none of the caller's meshes and traces in force.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(_compile_a_copy, gpu).result()
    except Exception as error:  # mismatched versions fail in every way, some only at the first launch
        found = ", ".join(f"{name} {installed_version(name)}" for name in ("jax", "jax-triton", "triton"))
        return (
            f"jax-triton does not work here ({found}; {type(error).__name__}: {error}). "
            'Mend it with: pip install --upgrade "jax[cuda13]" jax-triton triton. '
            'Where PyTorch holds triton at 3.6, use: pip install "jax-triton==0.3.1"'
        )
    return None


def interpreter_fault() -> str | None:
    found = importlib.util.find_spec("triton")
    return None if found else "triton is not installed. On Linux, mend it with: pip install jax-triton"
