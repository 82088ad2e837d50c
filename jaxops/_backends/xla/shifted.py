"""Sum exponentials of sums by a matmul, wherever the data prove that to be accurate.

With p and q the maxima of a and b over the reduced labels,

    exp(a + b - reference) = exp(a - p) * exp(b - q) * exp(p + q - reference).

The first two are at most 1, so their product loses less than the smallest normal number to underflow. If the
third is under that number's inverse square root, a weight loses less than 1e-19, where the best term's is 1.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.arrays import align, are_fixed, cast
from jaxops._core.operation import Problem
from jaxops._ir.body import Body
from jaxops._ir.labels import Term, volume
from jaxops._ir.nest import Nest
from jaxops._ir.reductions import ADD, MAX
from jaxops._ops.index.exponentials import finite_below
from jaxops._ops.scores import exponentials, negligible_gap, score

# The three arrays of exponentials must be this much smaller than that of the terms.
LEAST_SAVING = 8
FEWEST_TERMS = 1 << 16
# A matmul does not round each score, as other kernels do. A gradient may divide the weights of one by the sum
# of the other, so they must agree: this holds scores to 65,536 in float32, and the two to half a percent.
MOST_DOUBT = 1 / 32
# A GPU waits for the host to take the branch. By its datasheet, so many exponentials take an H100 70 us.
FEWEST_GPU_TERMS = 1 << 28


def _owner(terms: Sequence[Term], term: Term) -> int | None:
    return next((at for at, own in enumerate(terms) if set(own) == set(term)), None)


def _is_weighted_sum(nest: Nest) -> bool:
    """Whether a term is exp(a + b - reference), of the first three factors, times all the others."""
    guard, dtype = nest.body.guarded(), nest.body.dtype
    if nest.reduction is not ADD or not guard or dtype.name not in ("float32", "float64"):
        return False
    condition, weight = (x.plain for x in exponentials(score(ADD, MAX, 2, dtype), 2).guarded() or ())
    others, value = (Body.product((at,), dtype) for at in range(3, len(nest.factors))), guard[1].plain
    found = collections.Counter(map(value.part, value.multiplicands()))
    return guard[0].plain == condition and found == collections.Counter([weight, *others])


def _is_matmul(problem: Problem[Nest]) -> bool:
    spec, sizes = problem.spec, problem.sizes
    if not _is_weighted_sum(spec):
        return False
    if spec.indices or not are_fixed(sizes.values()):
        return False
    terms, count = spec.factors[:3], volume(spec.window, sizes)
    fewest = FEWEST_TERMS if problem.platform == "cpu" else FEWEST_GPU_TERMS
    return (
        all(sum(label in term for term in terms) > 1 for label in spec.window)
        and all(_owner(terms, term) is not None for term in spec.tensors[3:])
        and count >= max(fewest, LEAST_SAVING * sum(volume(term, sizes) for term in terms))
    )


def _exponentials(terms: Sequence[Term], a: Any, b: Any, reference: Any) -> tuple[list[Any], jax.Array]:
    """The three, and whether they can be trusted."""
    arrays, peaks = [], []
    for array, term in zip((a, b), terms):
        axes = [axis for axis, label in enumerate(term) if label not in terms[2]]
        peak, kept = lax.reduce_max(array, axes), tuple(label for label in term if label in terms[2])
        arrays.append(jnp.exp(array - align(finite_below(peak), kept, term)))
        peaks.append(align(peak, kept, terms[2]))
    gap, info = peaks[0] + peaks[1] - reference, jnp.finfo(reference.dtype)
    # The gap itself is rounded. It is -inf where every score is.
    doubt = 4 * info.eps * (abs(peaks[0]) + abs(peaks[1]))
    is_small = (gap == -jnp.inf) | ((gap + doubt <= -negligible_gap(reference.dtype)) & (doubt <= MOST_DOUBT))
    return [*arrays, jnp.exp(gap)], is_small.all()


def through_matmul(
    problem: Problem[Nest], operands: Sequence[Any], term_by_term: Callable[[], jax.Array]
) -> jax.Array:
    """Any problem's result. `term_by_term` gives it where a matmul cannot."""
    if not _is_matmul(problem):
        return term_by_term()
    spec, terms = problem.spec, problem.spec.factors[:3]
    factors = [cast(operand, operands[2].dtype) for operand in operands]
    arrays, is_trusted = _exponentials(terms, *factors[:3])
    for factor, term in zip(factors[3:], spec.factors[3:]):
        at = _owner(terms, term)
        assert at is not None
        arrays[at] *= align(factor, term, terms[at])
    own = _owner(terms, spec.output)
    assert own is not None
    numbered = functools.partial(map, spec.window.index)
    pair = [x for at in range(3) if at != own for x in (arrays[at], list(numbered(terms[at])))]
    product = jnp.einsum(*pair, list(numbered(spec.output)), precision="highest")  # type: ignore[call-overload]
    total = product * align(arrays[own], terms[own], spec.output)
    return lax.cond(is_trusted & jnp.isfinite(total).all(), lambda: cast(total, spec.dtype), term_by_term)
