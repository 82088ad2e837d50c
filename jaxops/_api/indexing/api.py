"""gather and scatter: by slices, by elements and by coordinates."""

from typing import Any, Unpack

import jax
from jax.typing import ArrayLike

from jaxops._api.indexing import selections
from jaxops._api.indexing.access import ReadSettings, WriteSettings, read, write
from jaxops._api.operands.one_hot import OneHot
from jaxops._core.eager import shortcut


def gather(x: ArrayLike, indices: Any, axis: int = 0, **settings: Unpack[ReadSettings]) -> jax.Array:
    """The slices of `x` at `indices` along `axis`, as `numpy.take`.

    Every read takes these keywords:
        mode="fill": what an index out of range does. "fill" or "drop" reads `fill_value` and drops a write,
            "clip" clamps, and "raise" fails. "promise_in_bounds" is unchecked: if it is false, a read takes
            the nearest slice, and a write or a read's cotangent is dropped.
        fill_value=None: by default NaN, the lowest signed integer, the highest unsigned one, or True.
        wrap_negative_indices=True: whether -1 means the last. Otherwise it is out of range.
        indices_are_sorted=False, unique_indices=False: unchecked promises about the indices once wrapped.
        deterministic=None: whether the gradient has the same bits on every run. None follows `options`.
        out_sharding=None: the result's sharding on an explicit mesh.

    `indices` may be a `one_hot` over that axis. It brings its order, and its padding reads 0 by default.
    The gradient of 16-bit floats accumulates in float32.

    >>> print(jaxops.gather(jnp.array([10, 20, 30]), [2, -3, 7], fill_value=0))
    [30 10  0]
    """
    if jitted := shortcut(gather, (x, indices), axis, **settings):
        return jitted(x, indices)
    if isinstance(indices, OneHot) and settings.get("fill_value") is None:
        settings["fill_value"] = 0
    selection, settings = selections.along_axis("gather", x, indices, axis, settings)
    return read(selection, x, **settings)


def scatter(
    x: ArrayLike,
    indices: Any,
    updates: ArrayLike,
    axis: int = 0,
    reduction: str = "update",
    **settings: Unpack[WriteSettings],
) -> jax.Array:
    """`x` with `updates` combined into its slices at `indices` along `axis`, as `torch.index_add`.

    `updates` broadcast to the shape that `gather` returns. Where indices repeat, `reduction` decides:
    "update" (the last wins), "add" or "sum", "mul", "mean", "min", "max" or "logsumexp". Every write takes
    the keywords of `gather` except `fill_value`, and:
        include_self=True: whether the old value takes part where an update lands.

    `indices` may be a `one_hot` over that axis. It brings its order, and its padding writes nothing.
    Sums, products and means of floats may round differently from run to run on a GPU unless
    `deterministic`; everything else always gives the same bits.

    >>> print(jaxops.scatter(jnp.array([10.0, 0.0]), [0, 0], jnp.array([1.0, 4.0]), reduction="mean"))
    [5. 0.]
    """
    if jitted := shortcut(scatter, (x, indices, updates), axis, reduction, **settings):
        return jitted(x, indices, updates)
    selection, settings = selections.along_axis("scatter", x, indices, axis, settings, updates)
    return write(selection, x, updates, reduction, **settings)


def gather_elements(x: ArrayLike, indices: Any, axis: int = 0, **settings: Unpack[ReadSettings]) -> jax.Array:
    """`out[i, j] = x[indices[i, j], j]` for `axis=0`, as `torch.gather`.

    `indices` has the rank of `x`. Where it is smaller on another axis, it addresses the leading block.
    Keywords and determinism are those of `gather`.

    >>> print(jaxops.gather_elements(jnp.array([[1, 2], [3, 4]]), [[1], [0]], axis=1))
    [[2]
     [3]]
    """
    if jitted := shortcut(gather_elements, (x, indices), axis, **settings):
        return jitted(x, indices)
    return read(selections.elements("gather_elements", x, indices, axis), x, **settings)


def scatter_elements(
    x: ArrayLike,
    indices: Any,
    updates: ArrayLike,
    axis: int = 0,
    reduction: str = "update",
    **settings: Unpack[WriteSettings],
) -> jax.Array:
    """Write the elements that `gather_elements` reads. Reductions, keywords and determinism as `scatter`.

    >>> print(jaxops.scatter_elements(jnp.zeros((2, 3), int), [[2]], 7, axis=1))
    [[0 0 7]
     [0 0 0]]
    """
    if jitted := shortcut(scatter_elements, (x, indices, updates), axis, reduction, **settings):
        return jitted(x, indices, updates)
    return write(selections.elements("scatter_elements", x, indices, axis), x, updates, reduction, **settings)


def gather_nd(x: ArrayLike, indices: Any, batch_dims: int = 0, **settings: Unpack[ReadSettings]) -> jax.Array:
    """`out[i] = x[tuple(indices[i])]`, as ONNX GatherND. Keywords and determinism as `gather`.

    The first `batch_dims` axes are shared by `x` and `indices`.

    >>> print(jaxops.gather_nd(jnp.array([[1, 2], [3, 4]]), [[1, 0], [0, 1]]))
    [3 2]
    """
    if jitted := shortcut(gather_nd, (x, indices), batch_dims, **settings):
        return jitted(x, indices)
    return read(selections.coordinates("gather_nd", x, indices, batch_dims), x, **settings)


def scatter_nd(
    x: ArrayLike,
    indices: Any,
    updates: ArrayLike,
    reduction: str = "update",
    **settings: Unpack[WriteSettings],
) -> jax.Array:
    """Write the places that `gather_nd` reads. Reductions, keywords and determinism as `scatter`.

    >>> print(jaxops.scatter_nd(jnp.zeros((1, 2), int), [[0, 1], [0, 1]], 3, "add"))
    [[0 6]]
    """
    if jitted := shortcut(scatter_nd, (x, indices, updates), reduction, **settings):
        return jitted(x, indices, updates)
    return write(selections.coordinates("scatter_nd", x, indices, 0), x, updates, reduction, **settings)
