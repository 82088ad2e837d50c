"""Primitives that lower to XLA, give several results, and take some arrays and then their indices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import batching, mlir, xla

from jaxops._compat.versions import Primitive
from jaxops._core.sharding import vary_together
from jaxops._ir.addressing import Addressing
from jaxops._ir.labels import fresh_label


def bind(primitive: Primitive, *operands: Any, addressing: Addressing) -> list[jax.Array]:
    return primitive.bind(*vary_together(operands), addressing=addressing)


def split(operands: Sequence[Any], addressing: Addressing) -> tuple[Sequence[Any], Sequence[Any]]:
    """The arrays, each like x or like what is read, and the indices."""
    count = len(operands) - len(addressing.indices)
    return operands[:count], operands[count:]


def _batch(primitive: Primitive, axis_data: Any, operands: Any, axes: Any, *, addressing: Addressing) -> Any:
    (arrays, indices), is_mapped = split(operands, addressing), any(axis is not None for axis in axes)
    if is_mapped:
        size, placed = axis_data.size, axis_data.explicit_mesh_axis
        arrays = [batching.bdim_at_front(array, axis, size, placed) for array, axis in zip(arrays, axes)]
        addressing = addressing.mapped(
            fresh_label("vmap", addressing.x, addressing.read), 0, axes[len(arrays) :]
        )
    results = bind(primitive, *arrays, *indices, addressing=addressing)
    return results, [0 if is_mapped else None] * len(results)


def define(name: str, types: Callable[..., Any], lowering: Callable[..., Any]) -> Primitive:
    """It is complete but for its derivatives."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(types)
    mlir.register_lowering(primitive, lowering, cacheable=False)
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive)
    return primitive
