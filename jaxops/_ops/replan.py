"""The primitive `jaxops_replan`, which lets a `vmap` around `jit` or a loop have an einsum planned anew.

Such a vmap meets the einsum only once it is traced for one member. The primitive passes on that result,
and keeps the einsum's arguments. Its batching rule calls the einsum on those, and the old steps fall away.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import ad, batching, mlir

from jaxops._compat.versions import Primitive
from jaxops._core.sharding import mesh_of

replan_p = Primitive("jaxops_replan")


@dataclasses.dataclass(frozen=True)
class _Again:
    function: Callable[..., jax.Array] = dataclasses.field(repr=False)
    x64: bool = dataclasses.field(repr=False)
    vmaps: tuple[tuple[Any, Any], ...] = ()  # the in_axes and out_axes of each, innermost first

    def __call__(self, *arguments: Any) -> jax.Array:
        function = self.function
        for in_axes, out_axes in self.vmaps:
            function = jax.vmap(function, in_axes, out_axes)
        # The caller's settings were in force when it was first traced, and may have ended since.
        with (
            jax.enable_x64(self.x64),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            return function(*arguments)


def open_to_vmap(
    result: jax.Array, function: Callable[..., Any], arguments: Sequence[Any], foreseen: int
) -> Any:
    """`result` is that of the hashable `function`, and was planned for so many vmaps already."""
    if not mesh_of(map(jax.typeof, arguments)).empty:
        return result
    again = _Again(function, jax.dtypes.canonicalize_dtype(int).itemsize == 8)
    return replan_p.bind(result, *arguments, again=again, foreseen=foreseen)


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[Any], *, again: _Again, foreseen: int) -> Any:
    if all(axis is None for axis in axes):
        return replan_p.bind(*operands, again=again, foreseen=foreseen), None
    again = dataclasses.replace(again, vmaps=(*again.vmaps, (tuple(axes[1:]), axes[0])))
    return replan_p.bind(*operands, again=again, foreseen=foreseen - 1) if foreseen else again(
        *operands[1:]
    ), axes[0]


replan_p.def_impl(lambda result, *_, **__: result)
replan_p.def_abstract_eval(lambda result, *_, **__: result)
mlir.register_lowering(replan_p, lambda ctx, result, *_, **__: [result])
ad.primitive_jvps[replan_p] = lambda primals, tangents, **_: (primals[0], tangents[0])
ad.primitive_transposes[replan_p] = lambda cotangent, _, *rest, **__: [cotangent, *[None] * len(rest)]
batching.fancy_primitive_batchers[replan_p] = _batch
