"""The least time that a case can take, from ceilings measured on the device."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.case import Case, Input
from benchmarks.libraries import on_gpu
from jaxops._tools.measure import Timed, time_in_turn

BANDWIDTH = "copy_bytes_per_second"


class Floor(NamedTuple):
    ms: float
    bound: str  # "bandwidth" or "compute"


def floor_of(case: Case, bandwidth: float, flop_rate: float) -> Floor:
    moving, computing = case.least_bytes / bandwidth, case.flops / flop_rate
    return Floor(1e3 * max(moving, computing), "compute" if computing > moving else "bandwidth")


def _best_seconds(call: Callable[[], Any]) -> float:
    return time_in_turn({"": Timed(call, jax.block_until_ready)}, rounds=5)[""].least_ms / 1e3


def copy_bandwidth() -> float:
    """Bytes read plus bytes written a second, on an array far larger than the caches."""
    array = Input((1 << (28 if on_gpu() else 26),)).make(0)
    # Negated, or XLA would copy nothing. Donated, or a CPU would spend the time mapping new pages.
    negate = jax.jit(jnp.negative, donate_argnums=0)

    def call() -> jax.Array:
        nonlocal array
        array = negate(array)
        return array

    return 2 * array.nbytes / _best_seconds(call)


def matmul_rate(dtype: Any) -> float:
    size = 8192 if on_gpu() else 2048
    factors = [Input((size, size), dtype).make(seed) for seed in range(2)]
    # Both operands run along the sum, which every tensor core reads without a transpose.
    multiply = jax.jit(functools.partial(jnp.einsum, "ik,jk->ij"))
    return 2 * size**3 / _best_seconds(lambda: multiply(*factors))


@dataclasses.dataclass
class Ceilings:
    """Each rate is measured when a case first needs it."""

    rates: dict[str, float] = dataclasses.field(default_factory=dict)

    def _rate(self, name: str, measure: Callable[[], float]) -> float:
        if name not in self.rates:
            self.rates[name] = measure()
        return self.rates[name]

    def floor(self, case: Case) -> Floor:
        flop_rate = float("inf")
        if case.flops:
            flop_rate = self._rate(f"{case.dtype}_flops_per_second", lambda: matmul_rate(case.dtype))
        return floor_of(case, self._rate(BANDWIDTH, copy_bandwidth), flop_rate)
