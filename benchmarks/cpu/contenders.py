"""One contraction in each library. All follow one path, and all deliver a row-major result."""

import functools
import importlib
import importlib.util
import string
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.cpu.workloads import Contraction

# The module that each peer needs.
PEERS = {"tblis": "pytblis", "numpy": "numpy", "torch": "torch"}


class Contender(NamedTuple):
    call: Callable[[], Any]  # returns when the result is ready
    compile_seconds: float | None = None


def installed_peers() -> list[str]:
    return [name for name, module in PEERS.items() if importlib.util.find_spec(module)]


def arguments_of(case: Contraction) -> list[jax.Array]:
    """The operands and, for a gradient, a cotangent. The scale keeps a long network's value in range."""
    random, arrays = np.random.default_rng(0), []
    for shape in [*case.shapes, *[case.result_shape] * case.gradient]:
        # Repeating a prime number of values is quicker than drawing them all.
        real, imaginary = random.standard_normal((2, min(np.prod(shape, dtype=int), 1_000_003)), np.float32)
        values = (real + 1j * imaginary) / 2**0.5 if "complex" in case.dtype else real
        scale = np.prod(shape) ** -0.25 if len(case.shapes) > 4 else 1
        arrays.append(jnp.array(np.resize((values * scale).astype(jnp.dtype(case.dtype)), shape)))
    return jax.block_until_ready(arrays)


def jax_function(case: Contraction, einsum: Callable[..., jax.Array]) -> Callable[..., Any]:
    def value(*operands: jax.Array) -> jax.Array:
        return einsum(case.equation, *operands, optimize=case.plan[0])

    def with_gradient(*arguments: jax.Array) -> Any:
        result, pull_back = jax.vjp(value, *arguments[:-1])
        return result, *pull_back(arguments[-1])

    return with_gradient if case.gradient else value


def compiled(
    function: Callable[..., Any], arguments: Sequence[jax.Array], backend: str = "auto"
) -> Contender:
    start = time.perf_counter()
    with jaxops.options(backend=backend):
        executable = jax.jit(function).lower(*arguments).compile()
    return Contender(lambda: jax.block_until_ready(executable(*arguments)), time.perf_counter() - start)


def _in_letters(equation: str) -> str:
    labels = dict.fromkeys(label for label in equation if label not in ",->")
    return equation.translate(dict(zip(map(ord, labels), string.ascii_letters)))


def _follow(steps: Sequence[tuple[Sequence[int], str]], einsum: Callable[..., Any], *operands: Any) -> Any:
    waiting = list(operands)
    for positions, equation in steps:
        waiting.append(einsum(equation, *[waiting.pop(at) for at in positions]))
    return waiting[0]


def peer(name: str, case: Contraction, arguments: Sequence[jax.Array]) -> Contender | None:
    """None where the library has no gradients, or no arithmetic for the dtype."""
    if case.dtype == "bfloat16" or (case.gradient and name != "torch"):
        return None
    library = importlib.import_module(PEERS[name])
    steps = [(step[0], _in_letters(step[2])) for step in case.plan[1].contraction_list]
    arrays = [np.array(argument) for argument in arguments]
    if name != "torch":
        einsum = functools.partial(np.einsum, optimize=True) if name == "numpy" else library.einsum
        return Contender(lambda: np.asarray(_follow(steps, einsum, *arrays), order="C"))
    tensors = [library.from_numpy(array) for array in arrays]
    if not case.gradient:
        return Contender(lambda: _follow(steps, library.einsum, *tensors).contiguous())
    operands = [tensor.requires_grad_() for tensor in tensors[:-1]]

    def with_gradient() -> Any:
        result = _follow(steps, library.einsum, *operands).contiguous()
        return result.detach(), *(
            x.contiguous() for x in library.autograd.grad(result, operands, tensors[-1])
        )

    return Contender(with_gradient)
