"""The least time that a case can take, from ceilings measured on the device."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks import cpu_ceilings
from benchmarks.case import Case, Input
from benchmarks.libraries import on_gpu
from benchmarks.results import Row, significant
from jaxops._backends.llvm.toolchain import toolchain_fault
from jaxops._tools.measure import time_in_turn

BANDWIDTH = "copy_bytes_per_second"
# A complex multiplication is four real ones, and a 64-bit one takes the room of two in a vector.
# The CPU's kernels widen 16-bit floats, so those count as float32.
FLOAT32_OPERATIONS = {"float64": 2, "complex64": 4}


class Floor(NamedTuple):
    ms: float
    bound: str  # "bandwidth" or "compute"


def floor_of(case: Case, bandwidth: float, flops_a_second: float) -> Floor:
    moving, computing = case.least_bytes / bandwidth, case.flops / flops_a_second
    return Floor(1e3 * max(moving, computing), "compute" if computing > moving else "bandwidth")


def _best_seconds(call: Callable[[], Any]) -> float:
    return time_in_turn({"": call}, rounds=5)[""].least_ms / 1e3


def copy_bandwidth() -> float:
    """Bytes read plus bytes written a second, on an array far larger than the caches."""
    if not on_gpu():
        return cpu_ceilings.copy_bandwidth()
    array = Input((1 << 28,)).make(0)
    # Negated, or XLA would copy nothing. Donated, so that nothing is allocated.
    negate = jax.jit(jnp.negative, donate_argnums=0)

    def call() -> jax.Array:
        nonlocal array
        array = negate(array)
        return array

    return 2 * array.nbytes / _best_seconds(call)


def flop_rate(dtype: Any) -> float:
    """A CPU's peak of multiply-adds, or else the rate of a large matmul."""
    if not (on_gpu() or toolchain_fault()):
        return cpu_ceilings.float32_peak()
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

    def floor_fields(self, case: Case) -> Row:
        rate = float("inf")
        if case.flops:
            dtype = case.dtype.name if on_gpu() else "float32"
            rate = self._rate(f"{dtype}_flops_per_second", lambda: flop_rate(dtype))
            rate /= 1 if on_gpu() else FLOAT32_OPERATIONS.get(case.dtype.name, 1)
        floor = floor_of(case, self._rate(BANDWIDTH, copy_bandwidth), rate)
        return {"floor_ms": significant(floor.ms), "bound": floor.bound}
