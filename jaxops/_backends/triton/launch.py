"""Launch a Triton kernel through any supported jax-triton. Imported only when one is lowered."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from jaxops._backends.triton.source import entry_point
from jaxops._core.devices import Gpu
from jaxops._ir.types import ArrayType

KERNEL_FLOATS = tuple(map(jnp.dtype, ("float16", "bfloat16", "float32", "float64")))

MAX_PROGRAMS = 2**31 - 1  # of a one-dimensional grid

# The interpreter patches triton.language for the whole process, so nothing may compile meanwhile.
TRITON_LOCK = threading.RLock()

# The oldest PTX that has each architecture's instructions. Triton's default is its own ptxas's
# newest, which the older ptxas of a CUDA 12 install refuses.
_PTX_VERSIONS = {75: 83, 80: 83, 86: 83, 87: 83, 89: 84, 90: 83, 100: 87, 103: 88, 120: 87, 121: 88}


@dataclasses.dataclass(frozen=True)
class Launch:
    """A kernel over a one-dimensional grid.

    Its parameters are the inputs, the outputs, then the constants. An input is a pointer, a tuple of inputs,
    or None. An output may be None too. With `in_place` the first output starts as the last input, which then
    has no parameter. Constants may be nested named tuples.
    """

    kernel: Any
    programs: int
    outputs: tuple[ArrayType | None, ...]
    constants: Mapping[str, Any]
    warps: int = 4
    stages: int = 1
    in_place: bool = False
    fuses: bool = True  # a multiplication and an addition may be rounded as one

    @property
    def name(self) -> str:
        """As a profile shows it: the kernel, and any functions that it is given."""
        return "_".join(x.__name__ for x in (self.kernel, *self.constants.values()) if callable(x))

    @property
    def results(self) -> list[jax.ShapeDtypeStruct | None]:
        return [output and jax.ShapeDtypeStruct(*output) for output in self.outputs]

    def arguments(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        return [*(inputs[:-1] if self.in_place else inputs), *outputs]


Launcher = Callable[[Launch, Sequence[Any]], Sequence[Any]]


def triton_dtype(dtype: Any) -> Any:
    import triton.language as tl

    return getattr(tl, dtype.name)


def launch_on_gpu(gpu: Gpu, launch: Launch, inputs: Sequence[Any]) -> Sequence[Any]:
    from jaxops._compat.triton_versions import triton_call

    buffers, tree = jax.tree.flatten((inputs, launch.results))
    pointers = [f"p{at}" for at in range(len(buffers))]
    arguments = launch.arguments(*jax.tree.unflatten(tree, pointers))
    results = triton_call(
        jax.tree.leaves(inputs),
        jax.tree.leaves(launch.results),
        launch.constants,
        in_place=launch.in_place,
        fuses=launch.fuses,
        kernel=entry_point(launch.name, launch.kernel, pointers, arguments, list(launch.constants)),
        name=launch.name,
        grid=(launch.programs,),
        num_warps=launch.warps,
        num_stages=launch.stages,
        compute_capability=gpu.compute_capability,
    )
    return jax.tree.unflatten(jax.tree.structure(launch.results), results)


@contextlib.contextmanager
def compiling_triton(gpu: Gpu) -> Iterator[None]:
    """Surround the lowering of `launch_on_gpu`."""
    # jax-triton 0.3 cannot pass a PTX version on, so it is set where Triton reads its options.
    from triton.backends.nvidia.compiler import CUDABackend

    with TRITON_LOCK:
        parse, make_llir = CUDABackend.parse_options, CUDABackend.make_llir

        def with_version(backend: Any, options: Mapping[str, Any]) -> Any:
            return parse(backend, {**options, "ptx_version": _PTX_VERSIONS.get(gpu.compute_capability)})

        def within_shared_memory(backend: Any, module: Any, metadata: dict[str, Any], *more: Any) -> Any:
            """jaxlib would find out only at the first launch, when it is too late for XLA to take over."""
            llir = make_llir(backend, module, metadata, *more)
            if (needed := metadata["shared"]) > gpu.shared_memory:
                raise ValueError(
                    f"it needs {needed:,} bytes of shared memory, and {gpu.kind} has {gpu.shared_memory:,}"
                )
            return llir

        with mock.patch.multiple(CUDABackend, parse_options=with_version, make_llir=within_shared_memory):
            yield
