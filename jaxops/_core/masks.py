"""The masks of a product. They matter only beside an infinity or a NaN, so most are never computed.

A primitive takes the arrays that a mask is made from as operands, and the recipe as a parameter.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.interpreters import partial_eval

from jaxops._core.arrays import Labelled
from jaxops._ir.labels import Label, Term, with_label


@dataclasses.dataclass(frozen=True)
class Recipe:
    term: Term
    sources: int = 1
    make: Callable[..., Any] | None = dataclasses.field(default=None, repr=False)  # None: it is its source


class Mask(NamedTuple):
    recipe: Recipe
    sources: Sequence[Any]

    @classmethod
    def given(cls, mask: Labelled) -> "Mask":
        return cls(Recipe(mask.term), [mask.array])

    def made(self) -> Labelled:
        return Labelled(
            self.recipe.make(*self.sources) if self.recipe.make else self.sources[0], self.recipe.term
        )


def _evaluated(jaxpr: Any, *sources: Any) -> Any:
    return jax.core.eval_jaxpr(jaxpr, (), *sources)[0]


def deferred(masks: Callable[..., Sequence[Labelled]], arrays: Sequence[Any]) -> list[Mask]:
    """`masks(*arrays)`, of which nothing is computed yet."""
    terms: list[Term] = []

    def traced(*arrays: Any) -> list[Any]:
        found = masks(*arrays)
        terms.extend(mask.term for mask in found)
        return [mask.array for mask in found]

    closed, made = jax.make_jaxpr(traced)(*arrays), []
    assert not closed.consts
    for at, term in enumerate(terms):
        jaxpr, is_read = partial_eval.dce_jaxpr(closed.jaxpr, [x == at for x in range(len(terms))])
        sources = list(itertools.compress(arrays, is_read))
        made.append(Mask(Recipe(term, len(sources), functools.partial(_evaluated, jaxpr)), sources))
    return made


def split_masks(operands: Sequence[Any], recipes: Sequence[Recipe]) -> tuple[Sequence[Any], list[Mask]]:
    rest = iter(operands[(count := len(operands) - sum(recipe.sources for recipe in recipes)) :])
    return operands[:count], [Mask(x, list(itertools.islice(rest, x.sources))) for x in recipes]


def _batched(mask: Mask, axes: Sequence[Any], label: Label | None) -> Mask:
    (recipe, sources), term = mask, mask.recipe.term
    if all(axis is None for axis in axes):
        return mask
    if not recipe.make:
        return Mask.given(
            Labelled(sources[0], with_label(term, axes[0], label))
            if label
            else Labelled(sources[0].any(axes[0]), term)
        )
    each = jax.vmap(recipe.make, tuple(axes))
    make = each if label else lambda *sources: each(*sources).any(0)
    return Mask(Recipe((label, *term) if label else term, recipe.sources, make), sources)


def batched_masks(masks: Sequence[Mask], axes: Sequence[Any], label: Label | None) -> list[Mask]:
    """`axes` ends with theirs. With no `label` only masks are mapped, so one product serves every member."""
    their_axes = split_masks(axes, [mask.recipe for mask in masks])[1]
    return [_batched(mask, own.sources, label) for mask, own in zip(masks, their_axes)]
