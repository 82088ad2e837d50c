"""The reductions behind the `segment_*` functions, as scatters into a blank array."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._api.indexing import selections
from jaxops._api.indexing.access import CheckedSelection, check_selection
from jaxops._api.indexing.fill import fill_array
from jaxops._api.indexing.one_hots import indices_of
from jaxops._api.indexing.updates import maximum_and_sum, reduce_into
from jaxops._api.indices import as_indices, static_integer
from jaxops._api.operands.one_hot import OneHot
from jaxops._core.arrays import Labelled, as_operand, cast, ceil_div
from jaxops._core.producers import jit_inline
from jaxops._core.sharding import placed_as
from jaxops._ir.labels import fresh_label
from jaxops._ir.nest import Old
from jaxops._ir.reductions import ADD, EXP, MEAN, MIN, MUL, Reduction
from jaxops._ir.types import accumulator_dtype
from jaxops._ops.index.primitive import Places
from jaxops._ops.index.softmax import softmax_of

# Each entry reads back the state of its segment.
SOFTMAX = dataclasses.replace(EXP, name="softmax")
VARIANCE = dataclasses.replace(MEAN, name="variance")


def _softmax(places: Places, shape: tuple[Any, ...], data: jax.Array) -> jax.Array:
    term = places.addressing.read
    state = maximum_and_sum(places, shape, Labelled(jax.lax.stop_gradient(data), term))
    return softmax_of(places, data, *jnp.unstack(state))


def _in_buckets(
    places: Places, shape: tuple[Any, ...], data: Labelled, reduction: Reduction, size: int
) -> Any:
    """Reduce each `size` neighbouring rows into segments of their own, and then those together."""
    addressing, rows, dtype = places.addressing, data.array.shape[0], data.array.dtype
    apart = dataclasses.replace(
        addressing,
        x=(fresh_label("bucket", addressing.x, addressing.read), *addressing.x),
        picks=(1, *addressing.picks),
        indices=(*addressing.indices, addressing.entries),
    )
    buckets = Places(apart, [*places.indices, jax.lax.iota(jnp.int32, rows) // size], places.options)
    each, wide = reduction.leader or reduction, accumulator_dtype(dtype)
    start = jnp.full((ceil_div(rows, size), *shape), each.identity(wide))
    parts = reduce_into(
        buckets, start, Labelled(cast(data.array, wide), data.term), each, None, old=Old.BLANK
    )
    total = parts.sum(0)
    if reduction is MEAN:
        total = MEAN.finish(total, places.counts(jax.typeof(total)))
    return cast(total, dtype)


def _combined(
    places: Places, shape: Any, data: Any, reduction: Reduction, bucket_size: int | None, placed: Any = None
) -> jax.Array:
    rows = Labelled(data, places.addressing.read)
    if bucket_size and reduction.rounds and jnp.issubdtype(data.dtype, jnp.inexact):
        return _in_buckets(places, shape, rows, reduction, bucket_size)
    old = Old.REPLACED if reduction is MEAN else Old.BLANK
    return reduce_into(places, jnp.full(shape, reduction.identity(data.dtype)), rows, reduction, placed, old)


def _variance(places: Places, shape: Any, data: Any, bucket_size: int | None, ddof: float) -> jax.Array:
    """Of each row's distance from a rounded mean, less the square of that mean's error."""
    if jnp.issubdtype(data.dtype, jnp.integer):  # floats might not hold them, but may hold their differences
        data = cast(data - places.read(_combined(places, shape, data, MIN, None)), f"uint{8 * data.itemsize}")
    data = cast(data, accumulator_dtype(_result_dtype(EXP, data.dtype)))
    mean = _combined(places, shape, jax.lax.stop_gradient(data), MEAN, bucket_size)
    centred = jnp.where(places.inside(mean), data - places.read(mean), 0)
    error, squares = (
        _combined(places, shape, x, ADD, bucket_size) for x in (centred, centred * centred.conj())
    )
    count = places.counts(jax.typeof(mean)).astype(data.real.dtype)
    spread = squares.real - (error * error.conj()).real / jnp.maximum(count, 1)
    return jnp.where(spread < 0, 0, spread) / jnp.where(count > ddof, count - ddof, 1)


def _result_dtype(reduction: Reduction, dtype: np.dtype) -> np.dtype:
    if reduction.gives_position:
        return np.dtype("int32")
    if reduction in (EXP, SOFTMAX, VARIANCE) and not jnp.issubdtype(dtype, jnp.inexact):
        return jax.dtypes.canonicalize_dtype(float)
    return jnp.finfo(dtype).dtype if reduction is VARIANCE else dtype


@jit_inline(static=5)
def _reduce(
    request: CheckedSelection,
    reduction: Reduction,
    segments: Any,
    bucket_size: int | None,
    ddof: float,
    data: Any,
    indices: Sequence[Any],
    fill: Any,
) -> jax.Array:
    data = jnp.asarray(data)
    dtype, shape = _result_dtype(reduction, data.dtype), (segments, *data.shape[1:])
    places, _ = request.places(jax.ShapeDtypeStruct(shape, data.dtype), indices)
    term = places.addressing.read
    if reduction in (EXP, SOFTMAX, VARIANCE):  # each row meets what its id reads
        places, (data, _) = places.agreeing(Labelled(data, term), alike=True)
    if reduction is EXP:
        highest, total = jnp.unstack(maximum_and_sum(places, shape, Labelled(cast(data, dtype), term)))
        result = cast(EXP.finish(highest, total), dtype)
    elif reduction is SOFTMAX:
        result = _softmax(places, shape, cast(data, dtype))
    elif reduction is VARIANCE:
        result = cast(_variance(places, shape, data, bucket_size, ddof), dtype)
    elif reduction.gives_position:
        values = cast(data, jnp.uint8) if data.dtype == jnp.bool_ else jax.lax.stop_gradient(data)
        result = places.write(jnp.full(shape, data.shape[0], dtype), values, term, reduction, old=Old.BLANK)
    else:
        result = _combined(places, shape, data, reduction, bucket_size, request.out_sharding)
    if fill is not None or ddof > 0:
        fill = jnp.zeros((), dtype) if fill is None else fill
        counts = cast(places.counts(jax.typeof(result)), jnp.float32)
        result = jnp.where(counts > max(ddof, 0), result, fill)
    return placed_as(result, request.out_sharding)


def _segment_count(caller: str, ids: Any, num_segments: Any) -> Any:
    if num_segments is None:
        if isinstance(ids, jax.core.Tracer):
            raise ValueError(
                f"{caller}: under jit or vmap, pass num_segments, since it decides the result's shape"
            )
        return max(int(np.asarray(ids).max()) + 1, 0) if ids.size else 0
    if jax.export.is_symbolic_dim(num_segments):
        return num_segments
    if (count := static_integer(num_segments, f"{caller}: num_segments")) < 0:
        raise ValueError(f"{caller}: num_segments cannot be negative, but is {count}")
    return count


def reduce_segments(
    caller: str,
    reduction: Reduction,
    data: Any,
    segment_ids: Any,
    num_segments: Any,
    bucket_size: Any,
    fill_value: Any = None,
    ddof: Any = 0,
    **settings: Any,
) -> jax.Array:
    ids, order = segment_ids, None
    if isinstance(ids, OneHot):
        if num_segments is not None and _segment_count(caller, ids, num_segments) != ids.num_classes:
            raise ValueError(
                f"{caller}: num_segments is {num_segments}, but the one_hot has {ids.num_classes} classes"
            )
        num_segments, (ids, order, settings) = ids.num_classes, indices_of(caller, ids, [data], settings)
    data, ids = as_operand(data, f"{caller}: data"), as_indices(ids, f"{caller}: segment_ids")
    if ids.ndim == 1 and np.shape(data)[:1] in ((), (1,)):  # as in jax.ops, where segment_sum(1, ids) counts
        data = jnp.broadcast_to(data, (*ids.shape, *np.shape(data)[1:]))
    if ids.ndim != 1 or ids.shape != np.shape(data)[:1]:
        raise ValueError(
            f"{caller}: segment_ids must hold one id for each row of data, "
            f"but their shapes are {ids.shape} and {np.shape(data)}"
        )
    if jnp.iscomplexobj(data) and reduction.compares:
        raise TypeError(f"{caller} needs real data, not {data.dtype}")
    if bucket_size is not None:
        if (bucket_size := static_integer(bucket_size, f"{caller}: bucket_size")) < 1:
            raise ValueError(f"{caller}: bucket_size must be 1 or more, not {bucket_size}")
        # A product rounds as much in any order, and that of a bucket could leave the range.
        bucket_size = None if reduction is MUL else min(bucket_size, 2**31 - 1)
    if isinstance(ddof, bool) or not isinstance(ddof, numbers.Real):
        raise TypeError(f"{caller}: ddof must be a number, static under jit, not {ddof!r}")
    if fill_value is not None:
        fill_value = fill_array(caller, fill_value, _result_dtype(reduction, jax.dtypes.result_type(data)))
    segments = _segment_count(caller, ids, num_segments)
    result = jax.ShapeDtypeStruct((segments, *data.shape[1:]), data.dtype)
    selection = selections.slices(caller, result.shape, ids, 0)
    selection = selection._replace(order=None if bucket_size else order)  # buckets cut across the order
    request, indices = check_selection(selection, result, **settings | {"wrap_negative_indices": False})
    return _reduce(request, reduction, segments, bucket_size, float(ddof), data, indices, fill_value)
