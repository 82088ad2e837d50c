"""Carry out a contraction one slice of some labels at a time."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.arrays import Labelled, cast
from jaxops._ir.labels import Label, Term
from jaxops._ir.reductions import ADD, EXP, Reduction
from jaxops._ir.types import accumulator_dtype
from jaxops._ops.index.exponentials import as_reference, weight_against
from jaxops._ops.tangents import with_tangent_of
from jaxops._plan.applied import Applied
from jaxops._plan.indexed_steps import Selector

# Takes the values and the sizes.
Contract = Callable[[list[Any], dict[Label, Any]], jax.Array]


def _slice(value: Labelled | Selector, label: Label, start: Any, length: int) -> Labelled | Selector:
    def cut(array: Any, term: Term) -> Any:
        for axis in (axis for axis, own in enumerate(term) if own == label):  # a one-hot may repeat it
            array = lax.dynamic_slice_in_dim(array, start, length, axis)
        return array

    if isinstance(value, Labelled):
        return Labelled(cut(*value), value.term)
    hot, indices, order = value
    hot = hot._replace(known=None, pointers=None) if label in hot.term else hot
    if label in hot.entries:
        hot, indices, order = Selector(hot, indices, order).of_indices(cut(indices, hot.entries))
    if label == hot.label:  # the other classes become padding
        hot, indices = hot._replace(classes=length), indices - jnp.asarray(start, indices.dtype)
    return Selector(hot, indices, order)


def _slicer(value: Labelled | Selector | Applied, label: Label) -> Callable[[Any, int], Any]:
    """From a start and a length to the value that a slice sees."""
    if isinstance(value, Applied):
        slicers = [_slicer(part, label) for part in value.parts]
        return lambda *span: value._replace(parts=tuple(slicer(*span) for slicer in slicers))
    if isinstance(value, Selector) or label in value.term:
        return functools.partial(_slice, value, label)
    if (dtype := accumulator_dtype(value.array.dtype)) == value.array.dtype:
        return lambda *_: value
    # Every slice adds to its gradient, which 16 bits could not hold. Nothing reads the wide copy itself.
    narrow, wide = lax.stop_gradient(value.array), cast(value.array, dtype)
    return lambda *_: Labelled(with_tangent_of(narrow, wide), value.term)


def _over(
    label: Label, length: int, output: Term, contract: Contract, reduction: Reduction = ADD
) -> Contract:
    def in_slices(values: list[Any], sizes: dict[Label, Any]) -> jax.Array:
        slicers = [_slicer(value, label) for value in values]

        def part(start: Any, length: int) -> jax.Array:
            # Made again for the gradient, which would otherwise keep the intermediates of every slice.
            @jax.checkpoint
            def sliced(start: Any) -> jax.Array:
                return contract([slicer(start, length) for slicer in slicers], sizes | {label: length})

            return sliced(start)

        def with_part(total: Any, start: Any, piece: Any) -> Any:
            if label not in output:
                return reduction.joined(total, piece)
            return lax.dynamic_update_slice_in_dim(total, piece, start, output.index(label))

        # The first slice takes up the remainder, and shows the type of the total.
        count = (sizes[label] - 1) // length
        first = part(0, head := sizes[label] - count * length)
        total = (
            jnp.pad(first, [(0, count * length * (x == label)) for x in output]) if label in output else first
        )
        starts = head + length * lax.iota(jax.dtypes.canonicalize_dtype(int), count)
        return lax.scan(
            lambda total, start: (with_part(total, start, part(start, length)), None), total, starts
        )[0]

    return in_slices


def _reducing(contract: Contract, lengths: Mapping[Label, int], reduction: Reduction) -> Contract:
    def over_all(contract: Contract, reduction: Reduction = ADD) -> Contract:
        for label, length in lengths.items():
            contract = _over(label, length, (), contract, reduction)
        return contract

    # A running extreme would be kept after every slice for the gradient. So it is found first, with no
    # derivative, and a sum then carries that.
    def in_two_passes(values: list[Any], sizes: dict[Label, Any]) -> jax.Array:
        extreme = over_all(lambda *part: lax.stop_gradient(contract(*part)), reduction.leader or reduction)
        best = extreme(values, sizes)
        if not jnp.issubdtype(best.dtype, jnp.inexact):
            return best
        if reduction is EXP:
            total = over_all(lambda *part: weight_against(contract(*part), as_reference(best)))
            return EXP.finish(best, total(values, sizes))

        def ties(*part: Any) -> jax.Array:
            is_best = ((piece := contract(*part)) == best) | (piece != piece)
            return jnp.stack(
                [
                    with_tangent_of(jnp.zeros_like(piece), jnp.where(is_best, piece, 0)),
                    is_best.astype(best.dtype),
                ]
            )

        moves, count = jnp.unstack(over_all(ties)(values, sizes))
        return best + moves / jnp.maximum(count, 1)

    return in_two_passes if lengths and reduction.compares else over_all(contract)


def sliced(contract: Contract, lengths: Mapping[Label, int], output: Term, reduction: Reduction) -> Contract:
    """Reduced labels loop innermost, so that what they add to is only a slice of the result."""
    contract = _reducing(contract, {x: length for x, length in lengths.items() if x not in output}, reduction)
    for label in (label for label in lengths if label in output):
        contract = _over(label, lengths[label], output, contract)
    return contract
