"""The primitive `jaxops_check`: the identity on integers, which fails at run time on one out of bounds."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax.interpreters import batching, mlir

from jaxops._core.versions import Primitive


@dataclasses.dataclass(frozen=True)
class Bounds:
    """The values in [start, stop) pass. In `message`, {} stands for one that does not."""

    start: int
    stop: int
    error: type[Exception]
    message: str

    def check(self, *arrays: Any) -> None:
        for array in map(np.asarray, arrays):
            if (outside := array[(array < self.start) | (array >= self.stop)]).size:
                raise self.error(self.message.format(outside[0]))


def _check_now(values: Any, *, bounds: Bounds) -> Any:
    bounds.check(values)
    return values


def _check_on_host(values: jax.Array, *, bounds: Bounds) -> jax.Array:
    # A pure callback would go wherever XLA finds that it needs no indices, as on an axis of size 1.
    if values.size:
        jax.debug.callback(functools.partial(Bounds.check, bounds), values.max(), values.min())
    return values


check_p = Primitive("jaxops_check")
check_p.def_impl(_check_now)
check_p.def_abstract_eval(lambda aval, bounds: aval)
batching.defvectorized(check_p)
# Not cacheable: a host callback belongs to the module that it was lowered in.
mlir.register_lowering(check_p, mlir.lower_fun(_check_on_host, multiple_results=False), cacheable=False)
