"""Carry out one step of an einsum that has one-hots."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._core.arrays import Labelled, align, cast
from jaxops._core.masks import Mask
from jaxops._core.options import Options
from jaxops._core.primitive import bind
from jaxops._core.sharding import in_agreement, infer_sharding, is_sharded
from jaxops._ir.join import is_join
from jaxops._ir.labels import Label, Term, distinct, fresh_label, volume
from jaxops._ir.nest import Index, Nest
from jaxops._ir.patterns import written_out
from jaxops._ir.types import Precision, accumulator_dtype
from jaxops._ops.index.keys import ascending
from jaxops._ops.index.primitive import Places
from jaxops._ops.nest import sparse_p
from jaxops._plan.applied import parts_of
from jaxops._plan.joins import join_indices, needs_join
from jaxops._plan.loops import Hot, Loops
from jaxops._plan.unary import keep_only


class Selector(NamedTuple):
    """A one-hot in an equation, with its arrays."""

    hot: Hot
    indices: Any
    order: Any

    @property
    def term(self) -> Term:
        return self.hot.term

    def of_indices(self, indices: Any) -> "Selector":
        """Without any order."""
        return Selector(self.hot._replace(is_prepared=False, pointers=None), indices, None)


def arrays_of(values: Sequence[Any]) -> list[Labelled]:
    parts = (part for value in values for part in parts_of(value))
    return [Labelled(x.indices, x.hot.entries) if isinstance(x, Selector) else x for x in parts]


def hots_of(values: Sequence[Labelled | Selector]) -> dict[int, Hot]:
    return {at: value.hot for at, value in enumerate(values) if isinstance(value, Selector)}


def joined(selectors: Sequence[Selector], options: Options) -> tuple[tuple[Index, ...], list[jax.Array]]:
    """The indices of a join of these one-hots, and their arrays."""
    diagonals = (keep_only(x, x.term, x.term, x.array.dtype, options) for x in arrays_of(selectors))
    return join_indices([selector.hot for selector in selectors]), [x.array for x in diagonals]


def _masked_join(spec: Nest, operands: Sequence[Any], masks: Sequence[Mask]) -> tuple[Nest, list[Any]]:
    """Each mask becomes an index of a single class."""
    arrays = list(operands)
    for array, term in map(Mask.made, masks):
        index = Index(fresh_label("mask", spec.given, *spec.inputs), term, 1)
        spec = dataclasses.replace(spec, indices=(index, *spec.indices))
        arrays.insert(len(spec.factors), cast(array, jnp.int32) - 1)
    return spec, arrays


def _agreeing(arrays: Sequence[Any], term: Term) -> list[Any]:
    """Laid out along `term`, they can then meet even if two lists of entries share an axis of the mesh."""
    spanned = (tuple(x if size != 1 else "" for x, size in zip(term, array.shape)) for array in arrays)
    return in_agreement(list(map(Labelled, arrays, spanned)))


@dataclasses.dataclass(frozen=True)
class Stepper:
    sizes: dict[Label, Any]
    precision: Precision
    options: Options

    def _index_arrays(self, selectors: Sequence[Selector], loops: Loops) -> list[jax.Array]:
        def position(label: Label, term: Term) -> jax.Array:
            if label in loops.givers:
                return chosen(selectors[loops.givers[label]], term)
            return align(lax.iota(jnp.int32, self.sizes[label]), (label,), term)

        def chosen(selector: Selector, term: Term) -> jax.Array:
            """The one-hot's index, laid out along `term`. What padding would look up is padding."""
            entries, array = selector.hot.entries, selector.indices
            if loops.behind(entries) == entries:
                return align(array, entries, term)
            at = _agreeing([position(label, term) for label in entries], term)
            if array.size == 0:
                return jnp.full(jnp.broadcast_shapes(*(each.shape for each in at)), -1, array.dtype)
            inferred = infer_sharding("einsum", [term] * len(at), term, list(map(jax.typeof, at)))
            placed = inferred if is_sharded([array, *at]) else None
            lookup = array.at[tuple(at)]
            return lookup.get(mode="fill", fill_value=-1, wrap_negative_indices=False, out_sharding=placed)

        arrays = []
        for number, selector in enumerate(selectors):
            hot = selector.hot
            if loops.givers.get(hot.label) == number:
                arrays.append(chosen(selector, loops.behind(hot.entries)))
            else:
                term = loops.behind(hot.term)
                own, wanted = _agreeing([chosen(selector, term), position(hot.label, term)], term)
                agrees = (own.astype(wanted.dtype) == wanted) & (own >= 0) & (own <= hot.classes - 1)
                arrays.append(agrees.astype(jnp.int32) - 1)
        return arrays

    def indices(self, selectors: Sequence[Selector]) -> tuple[tuple[Index, ...], list[jax.Array]]:
        """Those of a step with these one-hots, and its operands after the factors."""
        if needs_join(hots := [selector.hot for selector in selectors], self.sizes):
            return joined(selectors, self.options)
        loops = Loops(hots)
        indices = loops.indices([tuple(self.sizes)])
        orders = (selector.order for selector, index in zip(selectors, indices) if index.order is not None)
        return indices, [*self._index_arrays(selectors, loops), *orders]

    def bind(self, spec: Nest, operands: Sequence[Any], placed: Any, masks: Sequence[Mask] = ()) -> jax.Array:
        """The nest keeps only the constants that a kernel would be compiled for."""
        if is_join(spec.indices):
            spec, operands = _masked_join(spec, operands, masks)
            return bind(sparse_p, operands, spec, self.options, placed)
        kept = written_out(spec, self.sizes)
        indices = tuple(
            x if x.term[:1] and x.term[0] in kept else x._replace(known=None) for x in spec.indices
        )
        spec = dataclasses.replace(spec, indices=indices)
        return bind(sparse_p, operands, spec, self.options, placed, masks=masks)

    def _plain(self, spec: Nest, operands: Sequence[Any], placed: Any) -> jax.Array | None:
        """The step as a gather or a scatter, if it is no more than that."""
        if len(spec.factors) != 1 or is_join(spec.indices) or any(x.order is not None for x in spec.indices):
            return None
        (term,), (factor, *indices) = spec.factors, operands
        for addressed, read in ((term, spec.output), (spec.output, term)):
            if set(spec.given) <= set(addressed) and set(spec.reach(addressed)) == set(read):
                addressing = dataclasses.replace(spec.place(addressed), read=read)
                is_sorted = [index.sorted_along for index in spec.indices] == [addressing.entries]
                if is_sorted:  # XLA takes the promise to cover the padding
                    indices = [ascending(indices[0], spec.indices[0].classes)]
                places = Places(dataclasses.replace(addressing, is_sorted=is_sorted), indices, self.options)
                if addressed is term:
                    return cast(places.read(factor, out_sharding=placed), spec.dtype)
                avals = list(map(jax.typeof, operands))
                sharding = placed or infer_sharding("einsum", spec.inputs, spec.output, avals)
                like = jax.core.ShapedArray(spec.result(operands).shape, spec.dtype, sharding=sharding)
                return places.total(like, factor, term, spec.dtype)
        return None

    def contract(
        self,
        values: Sequence[Labelled | Selector],
        output: Term,
        dtype: np.dtype,
        placed: Any = None,
        masks: Sequence[Mask] = (),
    ) -> jax.Array:
        selectors = [value for value in values if isinstance(value, Selector)]
        factors = [value for value in values if isinstance(value, Labelled)]
        if dtype == jnp.bool_:  # as in NumPy, a sum is "or"
            as_counts = [Labelled(cast(cast(array, dtype), jnp.int32), term) for array, term in factors]
            return self.contract([*selectors, *as_counts], output, np.dtype("int32"), placed) != 0
        indices, index_arrays = self.indices(selectors)
        most = volume(distinct(*(index.term for index in indices)), self.sizes)
        if (
            not factors
            and jnp.issubdtype(dtype, jnp.inexact)
            and not (isinstance(most, int) and most >= 2**31)
        ):
            return cast(
                self.contract(selectors, output, np.dtype("int32"), placed), dtype
            )  # counts are exact
        is_exact = not jnp.issubdtype(dtype, jnp.inexact)
        operands = [
            *(
                cast(x, accumulator_dtype(dtype))
                if is_exact or not jnp.issubdtype(x.dtype, jnp.inexact)
                else x
                for x, _ in factors
            ),
            *index_arrays,
        ]
        terms, dtypes = [factor.term for factor in factors], [x.dtype for x in operands[: len(factors)]]
        spec = Nest.sum_of_products(terms, indices, output, dtype, self.precision, dtypes)
        plain = self._plain(spec, operands, placed) if selectors else None
        return self.bind(spec, operands, placed, masks) if plain is None else plain
