"""The primitive `jaxops_check`: the identity on integers, which fails at run time on one out of bounds."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax.interpreters import batching, mlir

from jaxops._compat.versions import Primitive


@dataclasses.dataclass(frozen=True)
class Bounds:
    """The values in [start, stop) pass. In `message`, {} stands for one that does not."""

    start: int
    stop: int
    error: type[Exception]
    message: str
    is_required: bool = True  # if not, jax.export, which cannot hold a host callback, leaves it out
    is_quiet: bool = False  # the host is called only on a failure; the bounds must then fit the values' dtype

    def check(self, *arrays: Any) -> None:
        for array in map(np.asarray, arrays):
            if (outside := array[(array < self.start) | (array >= self.stop)]).size:
                raise self.error(self.message.format(outside[0]))


def is_partly_manual() -> bool:
    """Such a shard_map cannot call back to the host."""
    mesh = jax.sharding.get_abstract_mesh()
    return bool(mesh.manual_axes) and not mesh.are_all_axes_manual


def _check_now(values: Any, *, bounds: Bounds) -> Any:
    bounds.check(values)
    return values


def _check_on_host(values: jax.Array, *, bounds: Bounds) -> jax.Array:
    # A pure callback would go wherever XLA finds that it needs no indices, as on an axis of size 1.
    if values.size:
        highest, lowest = values.max(), values.min()
        report = functools.partial(
            jax.debug.callback, functools.partial(type(bounds).check, bounds), highest, lowest
        )
        if bounds.is_quiet:
            jax.lax.cond((lowest < bounds.start) | (highest >= bounds.stop), report, lambda: None)
        else:
            report()
    return values


def _lower(ctx: Any, values: Any, *, bounds: Bounds) -> Any:
    if ctx.module_context.lowering_parameters.for_export and not bounds.is_required:
        return [values]
    return mlir.lower_fun(_check_on_host, multiple_results=False)(ctx, values, bounds=bounds)


check_p = Primitive("jaxops_check")
check_p.def_impl(_check_now)
check_p.def_abstract_eval(lambda aval, bounds: aval)
batching.defvectorized(check_p)
# Not cacheable: a host callback belongs to the module that it was lowered in.
mlir.register_lowering(check_p, _lower, cacheable=False)
