"""The reductions behind the `segment_*` functions, as scatters into a blank array."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._index import selections
from jaxops._index.access import Request, check_selection, reduce_into
from jaxops._index.derivatives import shifted_exp
from jaxops._index.keys import identity, is_inside
from jaxops._index.primitive import Places
from jaxops._index.spec import PAIR
from jaxops._runtime.arrays import Labelled, accumulator_dtype, as_operand, cast
from jaxops._runtime.indices import as_indices


def _maximum_and_sum(places: Places, shape: tuple[Any, ...], data: Labelled) -> Sequence[jax.Array]:
    """Each segment's maximum m, and its sum of exp(data - m), from one pass over the data."""
    start = jnp.stack(
        [jnp.full(shape, value, accumulator_dtype(data.array.dtype)) for value in (-jnp.inf, 0)]
    )
    paired = dataclasses.replace(places, addressing=places.addressing.mapped(PAIR, 0, [None]))
    highest, total = jnp.unstack(paired.write(start, *data, "exp", blank=True))
    return jax.lax.stop_gradient(highest), jnp.where(highest == -jnp.inf, 1, total)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _reduce(request: Request, reduction: str, segments: Any, data: Any, indices: Sequence[Any]) -> jax.Array:
    data = jnp.asarray(data)
    if reduction in ("logsumexp", "softmax") and not jnp.issubdtype(data.dtype, jnp.floating):
        data = cast(data, jax.dtypes.canonicalize_dtype(float))
    shape = (segments, *data.shape[1:])
    places, _ = request.places(jax.ShapeDtypeStruct(shape, data.dtype), indices)
    term = places.addressing.read
    if reduction == "logsumexp":
        highest, total = _maximum_and_sum(places, shape, Labelled(data, term))
        result = cast(highest + jnp.log(total), data.dtype)
    elif reduction == "softmax":
        highest, total = map(places.read, _maximum_and_sum(places, shape, Labelled(data, term)))
        counts = is_inside(places.addressing, shape, places.indices, term) & (highest != -jnp.inf)
        weights = shifted_exp(cast(data, highest.dtype), highest, counts)
        result = cast(weights / jnp.where(counts, total, 1), data.dtype)
    elif reduction.startswith("arg"):
        values = cast(data, jnp.uint8) if data.dtype == jnp.bool_ else jax.lax.stop_gradient(data)
        result = places.write(jnp.full(shape, data.shape[0], jnp.int32), values, term, reduction, blank=True)
    else:
        start = jnp.full(shape, identity("add" if reduction == "mean" else reduction, data.dtype))
        flags = {"include_self": False} if reduction == "mean" else {"blank": True}
        return reduce_into(places, start, Labelled(data, term), reduction, request.out_sharding, **flags)
    return jax.reshard(result, request.out_sharding) if request.out_sharding else result


def _segment_count(caller: str, ids: Any, num_segments: Any) -> Any:
    if num_segments is None:
        if isinstance(ids, jax.core.Tracer):
            raise ValueError(
                f"{caller}: under jit or vmap, pass num_segments, since it decides the result's shape"
            )
        return max(int(np.asarray(ids).max()) + 1, 0) if ids.size else 0
    if jax.export.is_symbolic_dim(num_segments):
        return num_segments
    if (count := selections.static_integer(num_segments, f"{caller}: num_segments")) < 0:
        raise ValueError(f"{caller}: num_segments cannot be negative, but is {count}")
    return count


def reduce_segments(
    caller: str, reduction: str, data: Any, ids: Any, num_segments: Any, **settings: Any
) -> jax.Array:
    data, ids = as_operand(data, f"{caller}: data"), as_indices(ids, f"{caller}: segment_ids")
    if ids.ndim != 1 or ids.shape != np.shape(data)[:1]:
        raise ValueError(
            f"{caller}: segment_ids must hold one id for each row of data, "
            f"but their shapes are {ids.shape} and {np.shape(data)}"
        )
    if jnp.iscomplexobj(data) and reduction not in ("add", "mul", "mean"):
        raise TypeError(f"{caller} needs real data, not {data.dtype}")
    segments = _segment_count(caller, ids, num_segments)
    result = jax.ShapeDtypeStruct((segments, *data.shape[1:]), data.dtype)
    selection = selections.slices(caller, result.shape, ids, 0)
    request, indices = check_selection(selection, result, wrap_negative_indices=False, **settings)
    return _reduce(request, reduction, segments, data, indices)
