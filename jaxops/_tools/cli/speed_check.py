"""A few real contractions and a graph layer, checked and timed beside plain JAX."""

# ruff: noqa: C408 (sizes read best as dict(i=3))

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops._tools.measure import relative_error, time_in_turn

CONTRACTIONS = {
    "mode product": ("abcd,cm->abmd", dict(a=24, b=32, c=64, d=64, m=32)),
    "coupled cluster": ("aged,cbfg->fedcba", dict(a=24, b=10, c=10, d=12, e=10, f=10, g=24)),
    "Fourier layer": ("biw,iow->bow", dict(b=32, i=32, o=32, w=2048)),
    "attention scores": ("bqhd,bkhd->bhqk", dict(b=2, h=8, q=512, k=512, d=64)),
}


def _report(
    name: str, equation: str, calls: Sequence[Callable[[], Any]], exact: Any, tolerance: float
) -> bool:
    """`calls` are those of jaxops and of plain JAX."""
    timings = time_in_turn(dict(enumerate(calls)), rounds=3)
    ours, theirs = (timing.median_ms for timing in timings.values())
    error = relative_error(calls[0](), exact)
    mark = "ok" if error < tolerance else f"WRONG by {error:.0e}"
    print(f"  {name:18}{equation:19}{ours:7.1f} ms{theirs:9.1f} ms{theirs / ours:7.1f}x   {mark}", flush=True)
    return error < tolerance


def _check(name: str, equation: str, sizes: dict[str, int], tolerance: float) -> bool:
    random, terms = np.random.default_rng(0), equation.split("->")[0].split(",")
    arrays = [random.standard_normal([sizes[label] for label in term], np.float32) for term in terms]
    operands = [jnp.array(array) for array in arrays]
    calls = [
        functools.partial(jax.jit(functools.partial(einsum, equation)), *operands)
        for einsum in (jaxops.einsum, jnp.einsum)
    ]
    exact = np.einsum(equation, *(array.astype(np.float64) for array in arrays), optimize=True)
    return _report(name, equation, calls, exact, tolerance)


def _check_messages(tolerance: float, nodes: int = 20_000, edges: int = 200_000, width: int = 128) -> bool:
    """Layers of a graph network: one as an einsum, and one in plain JAX under `accelerate`."""
    random = np.random.default_rng(0)
    src, dst = jnp.array(random.integers(nodes, size=(2, edges), dtype=np.int32))
    x, w = (jnp.array(random.standard_normal(shape, np.float32)) for shape in ((nodes, width), edges))

    def ours(x: jax.Array, w: jax.Array, src: jax.Array, dst: jax.Array) -> jax.Array:
        return jaxops.einsum("e,ed,es,sf->df", w, jaxops.one_hot(dst, nodes), jaxops.one_hot(src, nodes), x)

    def plain(x: jax.Array, w: jax.Array, src: jax.Array, dst: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(x[src] * w[:, None], dst, nodes)

    def gradient(layer: Callable[..., jax.Array]) -> Any:
        return jax.grad(lambda *arrays: (layer(*arrays) ** 2).sum())

    def gated(x: jax.Array, w: jax.Array, src: jax.Array, dst: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(jax.nn.sigmoid(x[src] - x[dst]) * w[:, None], dst, nodes)

    outcomes = []
    for name, how, layers in (
        ("message passing", "e,ed,es,sf->df", (ours, plain)),
        ("  its gradient", "e,ed,es,sf->df", map(gradient, (ours, plain))),
        ("gated gradient", "accelerate(plain)", map(gradient, (jaxops.accelerate(gated), gated))),
    ):
        calls = [functools.partial(jax.jit(layer), x, w, src, dst) for layer in layers]
        outcomes.append(_report(name, how, calls, calls[1](), tolerance))
    return all(outcomes)


def speed_check(tolerance: float) -> bool:
    print(f"\n{'speed, in float32':39}{'jaxops':>10}{'plain JAX':>12}")
    outcomes = [_check(name, *case, tolerance) for name, case in CONTRACTIONS.items()]
    return all([*outcomes, _check_messages(tolerance)])
