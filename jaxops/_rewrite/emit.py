"""Compute a region with einsums."""

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._api.einsum.api import einsum
from jaxops._api.indices import narrowed
from jaxops._api.operands.one_hot import one_hot
from jaxops._core.arrays import Labelled, align, cast
from jaxops._core.options import active_options, current_options
from jaxops._ir.labels import Label, Term, distinct
from jaxops._plan.costs import LANES
from jaxops._rewrite.expressions import Border, Leaf, Lookup, evaluated, multiplicands
from jaxops._rewrite.graph import Value
from jaxops._rewrite.positions import Digits, Position, labels_of
from jaxops._rewrite.regions import Parts, Piece, Region, pieces_of


def border_indices(rows: int) -> np.ndarray:
    return np.array([[-1], [rows]], np.int32 if rows < 2**31 else np.int64)


def _bordered(table: jax.Array, border: Border) -> jax.Array:
    """JAX's own gather makes the two rows, so that they have the values and derivatives of its mode."""
    if not border.width:
        return table
    axis, others = border.axis, tuple(x for x in range(table.ndim) if x != border.axis)
    sizes = [1 if x == axis else size for x, size in enumerate(table.shape)]
    numbers, indices = lax.GatherDimensionNumbers(others, (axis,), (axis,)), border_indices(table.shape[axis])
    ends = lax.gather(table, indices, numbers, sizes, mode=border.mode, fill_value=border.fill)
    low, high = lax.split(ends, (1, 1), axis)
    return lax.concatenate([low, table, high], axis)


def _unfolded(array: jax.Array, axis: int, position: Position, sizes: Mapping[Label, int]) -> jax.Array:
    """An axis that holds just the position's span becomes an axis for each of its labels."""
    for at, (label, stride) in enumerate(position.strides):
        padding = [
            (0, sizes[label] * stride - size if x == axis else 0, 0) for x, size in enumerate(array.shape)
        ]
        if padding[axis][1]:
            array = lax.pad(array, np.zeros((), array.dtype), padding)
        array = array.reshape(*array.shape[:axis], sizes[label], stride, *array.shape[axis + 1 :])
        axis += 1
        array = lax.slice_in_dim(array, 0, Position(0, position.strides[at + 1 :]).span(sizes), axis=axis)
    return lax.squeeze(array, [axis])


class Emitter:
    def __init__(
        self, region: Region, read: Callable[[Value], Any], dtype: Any, reduction: str = "add"
    ) -> None:
        self.region, self.dtype, self.reduction = region, dtype, reduction
        self._whole = functools.cache(
            lambda value, border: _bordered(jnp.asarray(read(value)), border) if border else read(value)
        )
        self._parts: dict[Any, Any] = {}
        self._edges: dict[Any, set[int]] = collections.defaultdict(set)
        for piece in pieces_of(region):
            for leaf in piece.leaves:
                for axis, position in enumerate(leaf.index):
                    edges = position.offset, position.offset + position.span(piece.sizes)
                    self._edges[leaf.value, leaf.border, axis].update(edges)

    def _cut(self, array: jax.Array, key: Any, axis: int, start: int, stop: int) -> jax.Array:
        """Slices that do not overlap come from one split, whose gradient is one concatenation."""
        edges = sorted({0, array.shape[axis], *self._edges[(*key[:2], axis)]})
        if stop - start == array.shape[axis] or (start, stop) not in itertools.pairwise(edges):
            return lax.slice_in_dim(array, start, stop, axis=axis)
        if key not in self._parts:
            self._parts[key] = dict(zip(edges, lax.split(array, np.diff(edges).tolist(), axis)))
        return self._parts[key][start]

    def _array(self, leaf: Leaf, sizes: Mapping[Label, int]) -> Labelled:
        array, key = jnp.asarray(self._whole(leaf.value, leaf.border)), (leaf.value, leaf.border)
        for axis, position in enumerate(leaf.index):
            span = position.offset, position.offset + position.span(sizes)
            array, key = self._cut(array, key, axis, *span), (*key, span)  # type: ignore[assignment]
        if all(x.span(sizes) == np.prod([sizes[label] for label, _ in x.strides]) for x in leaf.index):
            return Labelled(array.reshape([sizes[x] for x in labels_of(leaf.index)]), labels_of(leaf.index))
        for axis, position in reversed(list(enumerate(leaf.index))):
            array = _unfolded(array, axis, position, sizes)
        return Labelled(array, labels_of(leaf.index))

    def _factor(self, leaf: Leaf, piece: Piece) -> Labelled:
        array, term = self._array(leaf, piece.sizes)
        return Labelled(align(array, term, order := _laid_out(term, piece)), order)

    def _one_hot(self, lookup: Lookup, sizes: Mapping[Label, int]) -> Labelled:
        indices, term = self._array(lookup.indices, sizes)
        rows, width = lookup.rows, lookup.width
        inside = jnp.clip(narrowed(indices, rows + 2 * width, "accelerate"), -width, rows - 1 + width) + width
        return Labelled(one_hot(inside, rows + 2 * width), (*term, lookup.label))

    def _piece(self, piece: Piece) -> jax.Array:
        factors = multiplicands(piece.term)
        stored = [factor for factor in factors if isinstance(factor, Leaf)]
        is_product = len(stored) == len(factors)
        leaves = stored if is_product else piece.leaves

        def function(*scalars: Any) -> Any:
            return evaluated(piece.term, dict(zip(leaves, scalars)))

        arrays = [self._factor(leaf, piece) for leaf in leaves]
        hots = [self._one_hot(lookup, piece.sizes) for lookup in piece.lookups]
        if not (arrays or hots):
            shape = [piece.sizes[label] for label in piece.output]
            return jnp.full(shape, evaluated(piece.term, {}), self.dtype)
        kept = _laid_out(tuple(label for label in piece.output if label in piece.labels), piece)
        # Threads share out a result's elements, so a single sum is finished afterwards.
        loops = [label for label in piece.loops if piece.sizes[label] >= LANES]
        spare = loops[:1] if not (kept or piece.dots) and len(loops) > 1 and self.reduction == "add" else []
        # Products that were elementwise are exact, though a plan may make a matmul of them.
        precisions = (dot.params["precision"] or lax.Precision.DEFAULT for dot in piece.dots)
        total = einsum(
            *(x for array, term in (*hots, *arrays) for x in (array, list(map(piece.labels.index, term)))),
            list(map(piece.labels.index, (*spare, *kept))),
            combine="mul" if is_product else function,
            reduction=self.reduction,
            optimize=piece.path,
            precision=next(precisions, lax.Precision.HIGHEST),
            preferred_element_type=self.dtype,
        )
        total = align(total.sum(0) if spare else total, kept, piece.output)
        return jnp.broadcast_to(total, [piece.sizes[label] for label in piece.output])

    def _joined(self, region: Parts) -> jax.Array:
        arrays = [self._result(part) for _, part in region.parts]
        if region.label not in region.output:
            return functools.reduce(operator.add, arrays)
        axis, (first, *_) = region.output.index(region.label), arrays
        if isinstance(region.parts[0][0], Digits):
            return lax.collapse(first, axis, axis + 2)
        return lax.concatenate(arrays, axis)

    def _result(self, region: Region) -> jax.Array:
        return self._piece(region) if isinstance(region, Piece) else self._joined(region)

    def result(self, losers: str | None = None) -> jax.Array:
        """`losers` is as in `Options`."""
        with active_options(dataclasses.replace(current_options(), losers=losers)):
            return cast(self._result(self.region), self.dtype)


def _laid_out(term: Term, piece: Piece) -> Term:
    """The order in which a kernel that follows indices reads best: rows first, and one long label last."""
    if not piece.lookups:
        return term
    rows = distinct(*(labels_of(x.indices.index) for x in piece.lookups), (x.label for x in piece.lookups))
    window = [label for label in term if label not in rows]
    long = [label for label in window if piece.sizes[label] >= LANES][-1:]
    return distinct((x for x in term if x in rows), (x for x in window if x not in long), long)
