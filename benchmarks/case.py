"""What a workload file describes: inputs, the ways to compute a result from them, and the least work."""

import contextlib
import dataclasses
import functools
import math
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# A larger array repeats this prime number of values. Drawing them all takes a CPU longer than most cases.
MOST_DRAWN = 4_194_301


@dataclasses.dataclass(frozen=True)
class Setting:
    """What a workload file is told."""

    scale: float = 1.0  # the share of full size to run at
    data: pathlib.Path | None = None  # the folder of data sets
    # Draws the random contractions and the networks. They are sized for a CPU, so a GPU's run has no seed.
    seed: int | None = None
    count: int = 200  # of random contractions


def compiled_untuned(function: Callable[..., Any], *types: Any) -> Callable[..., Any]:
    """For work that is not timed. XLA's autotuner is slow, and would use the GPU."""
    return jax.jit(function).lower(*types).compile({"xla_gpu_autotune_level": 0})


@functools.cache
def _repeater(shape: tuple[int, ...], dtype: Any) -> Callable[[np.ndarray], jax.Array]:
    drawn = jax.ShapeDtypeStruct((MOST_DRAWN,), dtype)
    return compiled_untuned(functools.partial(jnp.resize, new_shape=shape), drawn)


@dataclasses.dataclass(frozen=True)
class Input:
    """An argument, made only when its case runs: normal with this `deviation`, or what `values` returns."""

    shape: tuple[int, ...]
    dtype: Any = "float32"
    values: Callable[[], Any] | None = None
    deviation: float = 1

    def _drawn(self, seed: int) -> np.ndarray:
        count = min(math.prod(self.shape), MOST_DRAWN)
        draw = functools.partial(np.random.default_rng(seed).standard_normal, count, np.float32)
        values = (draw() + 1j * draw()) / 2**0.5 if jnp.dtype(self.dtype).kind == "c" else draw()
        return values * self.deviation

    def maker(self, seed: int) -> Callable[[], jax.Array]:
        """Does the host's share of the work now. The function that it returns does the device's."""
        values = np.asarray(self.values() if self.values else self._drawn(seed), self.dtype)
        if self.values is None and math.prod(self.shape) > MOST_DRAWN:
            return functools.partial(_repeater(self.shape, self.dtype), values)
        return functools.partial(jax.device_put, values.reshape(self.shape))

    def make(self, seed: int) -> jax.Array:
        return self.maker(seed)()


def _unchanged(*arguments: Any) -> Sequence[Any]:
    return arguments


@dataclasses.dataclass(frozen=True)
class Implementation:
    """One way to compute a case, on arrays of `library`: "jax", "torch", "cupy", "numpy" or "pytblis"."""

    run: Callable[..., Any]
    library: str = "jax"
    # Untimed work on the arguments, such as building a sparse matrix. It returns those of `run`.
    prepare: Callable[..., Sequence[Any]] = _unchanged
    compiler_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # False where it promises less than jaxops, as atomics do beside a deterministic sum.
    is_equivalent: bool = True


@dataclasses.dataclass(frozen=True)
class Case:
    """The first baseline is plain JAX and serves as the oracle. Name it "jax" if it is the only such."""

    suite: str
    name: str
    inputs: tuple[Input, ...]
    jaxops: Implementation
    baselines: Mapping[str, Implementation]
    flops: float = 0
    # For work that need not touch all of its arrays. By default each input and result moves once.
    touched_bytes: int | None = None
    description: str = ""
    seed: int | None = None  # that of the setting, if it drew this case

    def __str__(self) -> str:
        return f"{self.suite}/{self.name}"

    @property
    def types(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(argument.shape, argument.dtype) for argument in self.inputs]

    @property
    def oracle(self) -> Implementation:
        return next(iter(self.baselines.values()))

    @property
    def plain_jax(self) -> list[str]:
        """The baselines that a JAX user could write in place of jaxops."""
        return [name for name, way in self.baselines.items() if way.library == "jax" and way.is_equivalent]

    @functools.cached_property
    def result(self) -> Any:
        with self.enabling_dtypes():
            return jax.eval_shape(self.oracle.run, *self.prepared_types(self.oracle))

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype whose matmul rate bounds the arithmetic."""
        return jax.tree.leaves(self.result)[0].dtype

    @property
    def least_bytes(self) -> int:
        return self.touched_bytes or total_bytes((self.types, self.result))

    def enabling_dtypes(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which to run the case. Outside it, JAX would narrow float64 inputs."""
        is_wide = any(argument.dtype == "float64" for argument in self.inputs)
        return jax.enable_x64(True) if is_wide else contextlib.nullcontext()

    def without(self, names: Sequence[str]) -> "Case":
        """With fewer baselines. The oracle stays."""
        kept = {name: way for name, way in self.baselines.items() if way is self.oracle or name not in names}
        return dataclasses.replace(self, baselines=kept)

    def prepared_types(self, implementation: Implementation) -> Sequence[Any]:
        return jax.eval_shape(implementation.prepare, *self.types)

    def arguments(self) -> list[jax.Array]:
        return [argument.make(seed) for seed, argument in enumerate(self.inputs)]


def total_bytes(arrays: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def _jax_gradient(run: Callable[..., Any], positions: Sequence[int], *arguments: Any) -> Any:
    *primals, cotangent = arguments

    def of_chosen(*chosen: Any) -> Any:
        replaced = dict(zip(positions, chosen))
        return run(*(replaced.get(at, primal) for at, primal in enumerate(primals)))

    value, pull_back = jax.vjp(of_chosen, *(primals[at] for at in positions))
    return value, *pull_back(cotangent)


def _torch_gradient(run: Callable[..., Any], positions: Sequence[int], *arguments: Any) -> Any:
    import torch

    *primals, cotangent = arguments
    chosen = [primals[at].requires_grad_() for at in positions]
    value = run(*primals)
    return value, *torch.autograd.grad(value, chosen, cotangent)


_GRADIENTS = {"jax": _jax_gradient, "torch": _torch_gradient}


def with_gradient(case: Case, positions: Sequence[int], touched_bytes: int | None = None) -> Case:
    """The case's value, and its gradient for the arguments at `positions` under a random cotangent."""

    def differentiated(way: Implementation) -> Implementation:
        return dataclasses.replace(
            way,
            run=functools.partial(_GRADIENTS[way.library], way.run, positions),
            prepare=lambda *arguments: (*way.prepare(*arguments[:-1]), arguments[-1]),
        )

    return dataclasses.replace(
        case,
        name=f"{case.name}_grad",
        inputs=(*case.inputs, Input(case.result.shape, case.result.dtype)),
        jaxops=differentiated(case.jaxops),
        baselines={
            name: differentiated(way) for name, way in case.baselines.items() if way.library in _GRADIENTS
        },
        # Each product is done once more for each of its two factors that needs a gradient.
        flops=case.flops * (1 + min(len(positions), 2)),
        touched_bytes=touched_bytes,
    )
