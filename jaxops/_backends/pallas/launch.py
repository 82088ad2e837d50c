"""Launch a Pallas kernel on Mosaic GPU, or in its interpreter. Pallas is imported only at a launch."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._compat.versions import mosaic_interpreter_state
from jaxops._core.backend import Verdict
from jaxops._core.devices import Gpu
from jaxops._ir.types import ArrayType

COPIED_FLOATS = tuple(map(jnp.dtype, ("float16", "bfloat16", "float32")))
LONGEST_BOX = 256  # the most elements that one copy spans along an axis
UNMEASURED = Verdict(False, "it has no measured win; jaxops.autotune times it on this GPU")
# The interpreter keeps its memory in a global.
_INTERPRETER_LOCK = threading.Lock()


def hopper_refusal(gpu: Gpu) -> str | None:
    if gpu.compute_capability != 90:
        return f"the kernels need compute capability 9.0, and {gpu.kind} has {gpu.compute_capability / 10}"
    if jax.__version_info__ < (0, 11):
        return f"the kernels need jax 0.11 or later, and this is {jax.__version__}"
    return None


@dataclasses.dataclass(frozen=True)
class MosaicLaunch:
    """A kernel over the grid axis "program", whose warpgroups are the axis "warpgroup".

    `kernel` takes `plan`, a reference for each input and one for the output, then `scratch(plan)` by name.
    With no `output`, the last input is updated in place.
    """

    kernel: Callable[..., None]
    scratch: Callable[[Any], dict[str, Any]]
    plan: Any
    programs: int
    output: ArrayType | None
    warpgroups: int = 1


def _call(launch: MosaicLaunch, interpret: Any, *inputs: Any) -> jax.Array:
    from jax.experimental.pallas import mosaic_gpu as plgpu

    # The copy engine's coordinates have 32 bits. An interpreted kernel is traced under the caller's settings.
    with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        call = plgpu.kernel(
            functools.partial(launch.kernel, launch.plan),
            out_type=jax.ShapeDtypeStruct(*launch.output) if launch.output else (),
            scratch_types=launch.scratch(launch.plan),
            grid=(launch.programs,),
            grid_names=("program",),
            num_threads=launch.warpgroups,
            thread_name="warpgroup",
            kernel_name=launch.kernel.__name__,
            interpret=interpret,
        )
        if launch.output:
            return call(*inputs)
        buffer = jax.new_ref(inputs[-1])
        call(*inputs[:-1], buffer)
        return jax.freeze(buffer)


@functools.lru_cache(64)
def _interpreted(launch: MosaicLaunch) -> Callable[..., jax.Array]:
    from jax.experimental.pallas import mosaic_gpu as plgpu

    return jax.jit(functools.partial(_call, launch, plgpu.InterpretGPUParams(detect_races=True)))


def _run_on_host(launch: MosaicLaunch, *inputs: Any) -> np.ndarray:
    state = mosaic_interpreter_state()
    with _INTERPRETER_LOCK, jax.default_device(jax.local_devices(backend="cpu")[0]):
        state.reset_gpu_interpret_mode_state()
        result = np.asarray(_interpreted(launch)(*jax.tree.map(np.asarray, inputs)))
        if state.get_races().races_found:
            raise RuntimeError(f"{launch.kernel.__name__}: the interpreter found a race")
    return result


@dataclasses.dataclass(frozen=True)
class MosaicLauncher:
    interpret: bool

    def __call__(self, launch: MosaicLaunch, inputs: Sequence[Any]) -> jax.Array:
        if not self.interpret:
            return _call(launch, None, *inputs)
        # The interpreter's own callbacks are ordered effects, which a lowering rule cannot add.
        output = jax.ShapeDtypeStruct(*(launch.output or (inputs[-1].shape, inputs[-1].dtype)))
        return jax.pure_callback(functools.partial(_run_on_host, launch), output, *inputs)
