"""A one-hot as indices: it brings their size, their padding and their order."""

from typing import Any, NamedTuple

import jax

from jaxops._api.indexing.bounds import check_mode
from jaxops._api.operands.one_hot import OneHot
from jaxops._core.options import check_flag
from jaxops._core.sharding import mesh_of
from jaxops._ops.index.keys import ascending

_ascending = jax.jit(ascending, static_argnums=1)


class Indices(NamedTuple):
    array: jax.Array
    order: jax.Array | None
    settings: dict[str, Any]


def indices_of(caller: str, hot: OneHot, data: Any, settings: dict[str, Any]) -> Indices:
    """`settings` are the caller's keywords, and `data` the arrays that the indices will meet."""
    wraps = check_flag("wrap_negative_indices", settings.get("wrap_negative_indices", False))
    if wraps or check_mode(settings.get("mode"), caller) != "fill":
        raise ValueError(
            f"{caller}: an index of a one_hot that is out of range is padding, so leave out mode and "
            "wrap_negative_indices, or pass its .indices"
        )
    hot = hot.checked(hot.is_vouched_for)
    is_sorted = check_flag("indices_are_sorted", settings.get("indices_are_sorted", False)) or hot.is_sorted
    settings = settings | {"wrap_negative_indices": False, "indices_are_sorted": is_sorted}
    if is_sorted:  # XLA takes the promise to cover the padding
        return Indices(_ascending(hot.indices, hot.num_classes), None, settings)
    # The order of the whole says nothing of a shard.
    mesh = mesh_of(jax.typeof(x) for x in (hot.indices, *data) if isinstance(x, jax.Array))
    has_order = hot.is_prepared and hot.indices.ndim and not mesh.explicit_axes
    return Indices(hot.indices, hot.order if has_order else None, settings)
