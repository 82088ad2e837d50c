"""Masks that only keep infinities and NaNs out of a product, and change no finite result.

On a CPU, a masked copy of a large operand can cost more than its matmul. So the product is first taken with
no mask, and again with it only if the result is not finite.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir, xla

from jaxops._core.sharding import mesh_of
from jaxops._core.versions import Primitive

mask_p = Primitive("jaxops_mask")
FEWEST_ELEMENTS = 1 << 17  # a smaller array stays in the cache


def _zeroed(x: Any, keeps: Any) -> jax.Array:
    return jnp.where(keeps, x, jnp.zeros((), x.dtype))


def masked(x: Any, keeps: Any) -> jax.Array:
    """x, or 0 where `keeps` is false. The caller's finite results must not depend on those elements."""
    is_large = isinstance(x.size, int) and x.size >= FEWEST_ELEMENTS
    is_plain = mesh_of(map(jax.typeof, (x, keeps))).empty and not jax.typeof(x).weak_type
    return mask_p.bind(x, keeps) if is_large and is_plain else _zeroed(x, keeps)


def is_skipped(platform: str, operand: Any, result: Any) -> bool:
    """Whether it is quicker to check the result of a product than to mask this operand of it."""
    return platform == "cpu" and isinstance(result.size, int) and operand.size > result.size


def _noted(module_context: Any) -> dict[Any, tuple[Sequence[Any], Any]]:
    return module_context.cached_primitive_lowerings.setdefault(__name__, {})


def _lower(ctx: Any, *operands: Any) -> Any:
    (result,) = mlir.lower_fun(_zeroed, multiple_results=False)(ctx, *operands)
    _noted(ctx.module_context)[result] = operands, ctx.avals_in[1]
    return [result]


def lower_skipping_masks(
    ctx: Any, platform: str, product: Callable[..., Any], operands: Sequence[Any]
) -> Any:
    """The lowering of `product`, or None if it has no mask to skip."""
    noted, (result,) = _noted(ctx.module_context), ctx.avals_out
    skipped = [
        at for at, x in enumerate(operands) if x in noted and is_skipped(platform, ctx.avals_in[at], result)
    ]
    if not skipped:
        return None

    def run(*arrays: Any) -> jax.Array:
        raw, masks = arrays[: len(operands)], dict(zip(skipped, arrays[len(operands) :]))

        def again(_: Any) -> jax.Array:
            return product(*(_zeroed(x, masks[at]) if at in masks else x for at, x in enumerate(raw)))

        first = product(*raw)
        return jax.lax.cond(jnp.isfinite(first.sum()), lambda first: first, again, first)

    unmasked = [noted[x][0][0] if at in skipped else x for at, x in enumerate(operands)]
    sources, avals = zip(*(noted[operands[at]] for at in skipped))
    ctx = ctx.replace(avals_in=[*ctx.avals_in, *avals])
    return mlir.lower_fun(run, multiple_results=False)(ctx, *unmasked, *(mask for _, mask in sources))


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[Any]) -> Any:
    if all(axis is None for axis in axes):
        return mask_p.bind(*operands), None
    return jax.vmap(_zeroed, tuple(axes))(*operands), 0


mask_p.def_impl(functools.partial(xla.apply_primitive, mask_p))
mask_p.def_abstract_eval(lambda x, keeps: x)
mlir.register_lowering(mask_p, _lower, cacheable=False)
ad.defjvp(mask_p, lambda tangent, x, keeps: _zeroed(tangent, keeps), None)
ad.primitive_transposes[mask_p] = lambda cotangent, x, keeps: [
    _zeroed(ad.instantiate_zeros(cotangent), keeps),
    None,
]
batching.fancy_primitive_batchers[mask_p] = _batch
