"""A few real contractions, checked against NumPy and timed beside jnp.einsum."""

# ruff: noqa: C408 (sizes read best as dict(i=3))

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops._tools.measure import Timed, relative_error, time_in_turn

CONTRACTIONS = {
    "mode product": ("abcd,cm->abmd", dict(a=24, b=32, c=64, d=64, m=32)),
    "coupled cluster": ("aged,cbfg->fedcba", dict(a=24, b=10, c=10, d=12, e=10, f=10, g=24)),
    "Fourier layer": ("biw,iow->bow", dict(b=32, i=32, o=32, w=2048)),
    "attention scores": ("bqhd,bkhd->bhqk", dict(b=2, h=8, q=512, k=512, d=64)),
}


def _check(name: str, equation: str, sizes: dict[str, int], tolerance: float) -> bool:
    random, terms = np.random.default_rng(0), equation.split("->")[0].split(",")
    arrays = [random.standard_normal([sizes[label] for label in term], np.float32) for term in terms]
    operands = [jnp.array(array) for array in arrays]
    calls = {
        einsum: Timed(
            functools.partial(jax.jit(functools.partial(einsum, equation)), *operands), jax.block_until_ready
        )
        for einsum in (jaxops.einsum, jnp.einsum)
    }
    ours, theirs = (timing.median_ms for timing in time_in_turn(calls, rounds=3).values())
    exact = np.einsum(equation, *(array.astype(np.float64) for array in arrays), optimize=True)
    error = relative_error(calls[jaxops.einsum].call(), exact)
    mark = "ok" if error < tolerance else f"WRONG by {error:.0e}"
    print(f"  {name:18}{equation:19}{ours:7.1f} ms{theirs:9.1f} ms{theirs / ours:7.1f}x   {mark}", flush=True)
    return error < tolerance


def speed_check(tolerance: float) -> bool:
    print(f"\n{'speed, in float32':39}{'jaxops':>10}{'jnp.einsum':>12}")
    outcomes = [_check(name, *case, tolerance) for name, case in CONTRACTIONS.items()]
    return all(outcomes)
