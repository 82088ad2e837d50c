"""Gather, multiply, sum and scatter all entries at once, as one would by hand."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._backends.xla.hot_places import add_apart
from jaxops._backends.xla.rows import accumulate, gather, windows_of
from jaxops._core.arrays import Labelled, align, are_fixed, cast, sum_to
from jaxops._core.operation import Problem
from jaxops._ir.labels import Label, Term, distinct, volume
from jaxops._ir.nest import Nest
from jaxops._ir.reductions import ADD, Reduction
from jaxops._ir.types import accumulator_dtype, arithmetic_dtype
from jaxops._ops.formulas import evaluate
from jaxops._ops.index.keys import clamped

CHUNK_ELEMENTS = 1 << 23  # what an accelerator takes at once, to be worth a launch
# A product with this many times more terms than its largest tensor has elements is worth a matmul.
MATMUL_REUSE = 4
# XLA's CPU backend stores a product before it sums it, but fuses a sum that is written out.
WRITTEN_OUT_TERMS = 8


def _masked_labels(spec: Nest) -> Term:
    """Those along which padding must be masked. A scatter itself drops the padding of its own indices."""
    return distinct(*(index.term for index in spec.indices if index.label not in spec.output))


def _masks_factors(spec: Nest) -> bool:
    masked = set(_masked_labels(spec))
    return all(masked <= set(spec.reach(term)) for term in spec.factors) and not masked <= set(
        spec.reach(spec.output)
    )


def _largest_in_matmul(spec: Nest, sizes: dict[Label, int]) -> int:
    product = distinct(spec.reach(spec.output), () if _masks_factors(spec) else _masked_labels(spec))
    return max(volume(term, sizes) for term in (product, *map(spec.reach, spec.factors)))


def _is_matrix_work(spec: Nest, sizes: dict[Label, Any]) -> bool:
    if not (spec.is_product and len(spec.factors) > 1 and are_fixed(sizes.values())):
        return False
    return volume((*spec.entries, *spec.window), sizes) >= MATMUL_REUSE * _largest_in_matmul(spec, sizes)


def _is_written_out(problem: Problem[Nest], sizes: dict[Label, Any]) -> bool:
    spec = problem.spec
    terms = volume({*spec.entries, *spec.window} - set(spec.reach(spec.output)), sizes)
    return (
        problem.platform == "cpu"
        and not problem.partitioned
        and isinstance(terms, int)
        and terms <= WRITTEN_OUT_TERMS
    )


def gathered_elements(spec: Nest, sizes: dict[Label, int]) -> int:
    indexed = (term for term in spec.factors if spec.given.keys() & term)
    return max((volume(spec.reach(term), sizes) for term in indexed), default=0)


def temporary_elements(problem: Problem[Nest], sizes: dict[Label, int]) -> int:
    """The size of the largest array that `at_once` can be expected to hold."""
    spec = problem.spec
    terms, written = volume((*spec.entries, *spec.window), sizes), volume(spec.reach(spec.output), sizes)
    if _is_matrix_work(spec, sizes):
        return _largest_in_matmul(spec, sizes)
    if problem.platform != "cuda":
        return max(gathered_elements(spec, sizes), written) if _is_written_out(problem, sizes) else terms
    if spec.reduction is ADD and not spec.is_product:  # a gradient's sums share values, which XLA would store
        return terms
    # On a GPU XLA fuses gathers and products into atomics or into a sum along rows, but not into both.
    held = written if spec.scatters and (terms > written or problem.deterministic) else 0
    return max(held, gathered_elements(spec, sizes) if spec.pools else 0)


def _gathered(spec: Nest, term: Term, factor: Any, indices: Sequence[Any]) -> Labelled:
    """Padding reads some row, which a mask then hides."""
    if not (own := spec.indices_of(term, indices)):
        return Labelled(factor, term)
    addressing, own = clamped(spec.place(term), factor.shape, own)
    return Labelled(gather(addressing, factor, own), addressing.read)


def _masked(value: Labelled, mask: Labelled, reduction: Reduction = ADD) -> Labelled:
    term = (
        distinct(value.term, mask.term)
        if set(mask.term) <= set(value.term)
        else distinct(mask.term, value.term)
    )
    array = align(*value, term)
    return Labelled(jnp.where(align(*mask, term), array, reduction.identity(array.dtype)), term)


def _by_matmul(spec: Nest, rows: list[Labelled], live: Labelled, kept: Term, dtype: np.dtype) -> Labelled:
    """0 * NaN is NaN, so padding is masked in every factor, or else in the product before it is summed."""
    if in_factors := _masks_factors(spec):
        rows = [_masked(row, live) for row in rows]
    if len({row.array.dtype for row in rows}) > 1:  # 8-bit floats do not promote
        rows = [Labelled(cast(x, dtype) if x.dtype.itemsize == 1 else x, term) for x, term in rows]
    labels = distinct(*(row.term for row in rows))
    term = tuple(label for label in distinct(kept, () if in_factors else live.term) if label in labels)
    arguments = [x for row in rows for x in (row.array, list(map(labels.index, row.term)))]
    output = list(map(labels.index, term))
    total = jnp.einsum(*arguments, output, precision=spec.precision, preferred_element_type=dtype)  # type: ignore[call-overload]
    total, term = (total, term) if in_factors else _masked(Labelled(total, term), live)
    held = tuple(label for label in term if label in kept)
    return Labelled(sum_to(total, term, held), held)


def _term_by_term(
    spec: Nest, rows: list[Labelled], live: Labelled, kept: Term, dtype: np.dtype, written_out: bool
) -> Labelled:
    term = distinct(*sorted((row.term for row in rows), key=len, reverse=True), live.term)
    kept = tuple(label for label in kept if label in term)
    factors, reduction = [align(*row, term) for row in rows], spec.reduction
    # A factor that the body does not read may still be what makes a label loop.
    shape = jnp.broadcast_shapes((1,) * len(term), *(factor.shape for factor in factors))
    values = jnp.broadcast_to(cast(evaluate(spec.body.plain, factors), dtype), shape)
    values, term = _masked(Labelled(values, term), live, reduction)
    for label in [label for label in term if label not in kept and written_out]:
        values = functools.reduce(reduction.joined, jnp.unstack(values, axis=term.index(label)))
        term = tuple(x for x in term if x != label)
    if axes := [axis for axis, label in enumerate(term) if label not in kept]:
        values = lax.reduce(values, reduction.identity(dtype), reduction.combine, axes)  # type: ignore[arg-type]
    return Labelled(align(values, tuple(x for x in term if x in kept), kept), kept)


def at_once(problem: Problem[Nest], operands: Sequence[Any], is_hot: bool, total: Any = None) -> jax.Array:
    """The unrounded result for `operands`, which may be parts of the problem's, plus any `total`.

    `is_hot` says that the whole problem has a place with very many entries.
    """
    spec = problem.spec
    sizes, (factors, indices, _) = spec.sizes(operands), spec.unpack(operands)
    dtype, kept = accumulator_dtype(spec.dtype), spec.reach(spec.output)
    entries = _masked_labels(spec)
    inside = (
        align((array >= 0) & (array <= index.classes - 1), index.term, entries)
        for index, array in zip(spec.indices, indices)
        if index.label not in spec.output
    )
    live = Labelled(functools.reduce(jnp.logical_and, inside, jnp.array(True)), entries)
    rows = [_gathered(spec, term, factor, indices) for term, factor in zip(spec.factors, factors)]
    wide = arithmetic_dtype(dtype, spec.body.dtype)
    if _is_matrix_work(spec, sizes):
        values = _by_matmul(spec, rows, live, kept, wide)
    else:
        values = _term_by_term(spec, rows, live, kept, wide, _is_written_out(problem, sizes))
    updates = cast(values.array, dtype)
    if not spec.scatters:
        updates = align(updates, values.term, spec.output)
        return updates if total is None else spec.reduction.joined(total, updates)
    if total is None:
        total = jnp.full(spec.result(operands).shape, spec.reduction.identity(dtype))
    addressing, own = spec.place(spec.output), spec.indices_of(spec.output, indices)
    places = windows_of(problem, addressing, total, own)
    if spec.reduction is not ADD:
        return places.write(total, updates, values.term, spec.reduction)
    if is_hot:
        return add_apart(total, updates, values.term, places)
    return accumulate(problem, total, updates, values.term, ADD, places)
