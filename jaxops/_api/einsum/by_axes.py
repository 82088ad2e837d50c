"""Contractions that name axes by number: `tensordot`, `dot_general` and `transpose`."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import opt_einsum
from jax.typing import ArrayLike, DTypeLike

from jaxops._api.einsum.call import call
from jaxops._api.einsum.parse import Equation
from jaxops._api.operands.sparse import as_einsum_operand
from jaxops._core.arrays import as_operand, with_weak_type
from jaxops._core.eager import shortcut
from jaxops._core.precision import resolve_precision
from jaxops._ir.types import ArrayType

Axes = tuple[int, ...]


def _equation(caller: str, terms: Sequence[Sequence[int]], output: Sequence[int]) -> Equation:
    *inputs, result = ("".join(map(opt_einsum.get_symbol, term)) for term in (*terms, output))
    return Equation(f"{','.join(inputs)}->{result}", tuple(map(tuple, inputs)), tuple(result), caller)


def pair_equation(
    caller: str, ranks: Sequence[int], summed: Sequence[Sequence[int]], batch: Sequence[Axes] = ((), ())
) -> Equation:
    """The result has the batch axes, then the other axes of each operand."""
    shared = dict(zip([*summed[1], *batch[1]], [*summed[0], *batch[0]]))
    terms = list(range(ranks[0])), [shared.get(axis, ranks[0] + axis) for axis in range(ranks[1])]
    free = [label for term in terms for label in term if label not in shared.values()]
    return _equation(caller, terms, [*batch[0], *free])


def _summed_axes(axes: Any, shapes: Sequence[tuple[Any, ...]]) -> list[list[int]]:
    """Those of each operand, counted from 0."""
    try:
        if isinstance(axes, Sequence) or np.ndim(axes):
            left, right = ([operator.index(axis) for axis in np.ravel(side)] for side in axes)
            fits = True
        else:
            fits = 0 <= (count := operator.index(axes)) <= min(map(len, shapes))
            left, right = list(range(-count * fits, 0)), list(range(count * fits))
    except (TypeError, ValueError):
        raise TypeError(
            f"tensordot: axes must be a count, or a pair of axes or of sequences of them, not {axes!r}"
        ) from None
    fault = f"tensordot: axes={axes!r} does not fit the shapes {shapes[0]} and {shapes[1]}"
    if not fits:
        raise ValueError(fault)
    sides = []
    for name, side, shape in zip("ab", (left, right), shapes):
        sides.append([axis % len(shape) for axis in side if -len(shape) <= axis < len(shape)])
        if len(set(sides[-1])) < len(side):
            raise ValueError(f"{fault}: an axis of {name} is out of range, or is named twice")
    sizes = [[shape[axis] for axis in side] for side, shape in zip(sides, shapes)]
    if sizes[0] != sizes[1]:  # einsum would broadcast a 1
        raise ValueError(f"{fault}: the summed axes are {sizes[0]} in a but {sizes[1]} in b")
    return sides


def tensordot(
    a: Any,
    b: Any,
    axes: int | Sequence[int] | Sequence[Sequence[int]] = 2,
    *,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> jax.Array:
    """`jnp.tensordot`: sum over the last `axes` axes of `a` and the first of `b`, or over a pair of lists.

    The result has the other axes of `a`, then those of `b`. Either may be sparse, as in `einsum`.

    >>> jaxops.tensordot(jnp.ones((5, 3, 2)), jnp.ones((3, 4)), ([1], [0])).shape
    (5, 2, 4)
    """
    if jitted := shortcut(
        tensordot,
        (a, b),
        axes,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    ):
        return jitted(a, b)
    a, b = as_einsum_operand(a, "tensordot: a"), as_einsum_operand(b, "tensordot: b")
    summed = _summed_axes(axes, (a.shape, b.shape))
    equation = pair_equation("tensordot", (len(a.shape), len(b.shape)), summed)
    return call(equation, (a, b), precision, preferred_element_type, out_sharding=out_sharding)


def _as_axes(axes: Any) -> Axes:
    return tuple(map(operator.index, axes if np.iterable(axes) else [axes]))


@functools.lru_cache(4096)
def _dtype_in_lax(types: tuple[ArrayType, ...], numbers: Any, precision: Any, preferred: Any) -> Any:
    """Ask JAX, so that its rules and its errors hold in whichever version is installed."""
    product = functools.partial(
        jax.lax.dot_general, dimension_numbers=numbers, precision=precision, preferred_element_type=preferred
    )
    return jax.eval_shape(product, *(jax.ShapeDtypeStruct(*each) for each in types)).dtype


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: jax.lax.DotDimensionNumbers,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    reduction_order: Any = None,
) -> jax.Array:
    """`jax.lax.dot_general`, with its dtype rules and errors, for libraries that take it as an argument.

    `dimension_numbers` is `((lhs_summed, rhs_summed), (lhs_batch, rhs_batch))`. The result has the batch
    axes, then the other axes of `lhs`, then those of `rhs`. Kernels choose their own order of additions, so
    a call with a `reduction_order` goes to JAX.

    >>> jaxops.dot_general(jnp.ones((5, 3, 2)), jnp.ones((3, 5, 4)), (((1,), (0,)), ((0,), (1,)))).shape
    (5, 2, 4)
    """
    arguments = (dimension_numbers, precision, preferred_element_type)
    if reduction_order is not None:
        keywords = {"out_sharding": out_sharding, "reduction_order": reduction_order}
        return jax.lax.dot_general(lhs, rhs, *arguments, **keywords)
    if jitted := shortcut(dot_general, (lhs, rhs), *arguments, out_sharding=out_sharding):
        return jitted(lhs, rhs)
    operands = [as_operand(lhs, "dot_general: lhs"), as_operand(rhs, "dot_general: rhs")]
    try:
        summed, batch = ((_as_axes(left), _as_axes(right)) for left, right in dimension_numbers)
    except (TypeError, ValueError):
        raise TypeError(
            "dot_general: dimension_numbers must be ((lhs_summed, rhs_summed), (lhs_batch, rhs_batch)), "
            f"each a sequence of axes, not {dimension_numbers!r}"
        ) from None
    types = tuple(ArrayType(np.shape(x), jax.dtypes.result_type(x)) for x in operands)
    preferred = None if preferred_element_type is None else jax.dtypes.result_type(preferred_element_type)
    resolved: Any = resolve_precision(precision)  # a dot algorithm has a hash, which its stubs lack
    dtype = _dtype_in_lax(types, (summed, batch), resolved, preferred)
    is_weak = [jax.typeof(x).weak_type for x in operands]
    # lax takes a weak type at its full width.
    operands = [with_weak_type(jnp.asarray(x), False) if weak else x for x, weak in zip(operands, is_weak)]
    equation = pair_equation("dot_general", [len(each.shape) for each in types], summed, batch)
    return with_weak_type(call(equation, operands, precision, dtype, out_sharding=out_sharding), all(is_weak))


def transpose(a: Any, axes: Sequence[int] | None = None) -> jax.Array:
    """`jnp.transpose`: axis `i` of the result is axis `axes[i]` of `a`. By default the axes are reversed.

    >>> jaxops.transpose(jnp.ones((5, 3, 2)), (1, -1, 0)).shape
    (3, 2, 5)
    """
    if jitted := shortcut(transpose, (a,), axes):
        return jitted(a)
    a = as_einsum_operand(a, "transpose: a")
    own = range(rank := len(a.shape))
    try:
        given = own[::-1] if axes is None else _as_axes(axes)
    except TypeError:
        raise TypeError(f"transpose: axes must be a sequence of integers, not {axes!r}") from None
    if sorted(order := [axis + rank * (axis < 0) for axis in given]) != list(own):
        raise ValueError(f"transpose: axes={axes!r} must name each axis of the shape {a.shape} once")
    return call(_equation("transpose", [own], order), [a], None, None)
