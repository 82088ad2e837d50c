"""`sparse_like` and `nse`: choose the pattern of a sparse result, and sample an equation on it.

The values of a sparse result are a dense one: that of the same equation with the pattern's one-hots as
further operands, and with its entries for an output.
"""

import dataclasses
import math
import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._api.einsum.expand import expand, sized
from jaxops._api.einsum.parse import Equation, SizedEquation
from jaxops._api.operands.coo import COO
from jaxops._api.operands.one_hot import one_hot
from jaxops._api.operands.operand import Operand
from jaxops._api.operands.sparse import as_sparse
from jaxops._core.options import Options
from jaxops._ir.join import Pattern
from jaxops._ir.labels import distinct, fresh_label, volume
from jaxops._ops.check import Bounds, check_p, is_partly_manual
from jaxops._ops.index.keys import MOST_ENTRIES
from jaxops._ops.pattern import find_places
from jaxops._plan.indexed_steps import Selector, joined
from jaxops._plan.loops import Hot
from jaxops._plan.steps import checked_path

# With more places than this for each entry, no plan gains from holding them all.
SPARSEST_HELD = 16


@dataclasses.dataclass(frozen=True)
class _NseBounds(Bounds):
    """For the count of a `Pattern`."""

    def check(self, *arrays: Any) -> None:
        counts = np.concatenate([np.ravel(array) for array in arrays])
        if abs(count := int(max(counts, key=abs, default=0))) >= self.stop:
            raise self.error(self.message.replace("{places}", f"{'at least ' * (count < 0)}{abs(count)}"))


def _checked_nse(nse: Any, equation: Equation) -> int | None:
    """None stands for "exact"."""
    if isinstance(nse, str) and nse == "exact":
        return None
    if isinstance(nse, jax.core.Tracer):
        raise TypeError(f"{equation}: nse sets a shape, so it cannot be traced; mark it static in jit")
    number = nse.item() if getattr(nse, "shape", None) == () else nse
    if isinstance(number, bool) or not isinstance(number, numbers.Integral):
        raise TypeError(f'{equation}: nse must be a number of entries or "exact", not {nse!r}')
    if not 0 <= int(number) <= MOST_ENTRIES:
        raise equation.error(f"nse must be from 0 to {MOST_ENTRIES:,}, not {number}")
    return int(number)


def _lists(operands: Sequence[Operand], shaped: SizedEquation) -> list[Selector]:
    """The equation's one-hots, and one for each label that they lack, if it is in the output or is empty."""
    hots, sizes = [hot for operand in operands for hot in operand.one_hots], shaped.sizes
    parts = expand(operands, shaped, [True] * len(hots), [None] * len(hots)).values
    # An order that nobody vouches for is dropped, since a join's own sort checks it for less.
    selectors = [
        part if hot.is_vouched_for else part._replace(hot=part.hot._replace(is_sorted=False))
        for part, hot in zip((part for part in parts if isinstance(part, Selector)), hots)
    ]
    listed = distinct(*(selector.term for selector in selectors))
    for label in distinct(shaped.output, (label for label in sizes if sizes[label] == 0)):
        if label not in listed:
            sizes[entry := fresh_label("position", sizes)] = sizes[label]
            positions = jnp.arange(sizes[label], dtype=jnp.int32)
            selectors.append(Selector(Hot((entry,), label, sizes[label]), positions, None))
    return selectors


def _exact_count(spec: Pattern, options: Options, arrays: Sequence[Any], equation: Equation) -> int:
    count = find_places(spec, options, arrays)[1]
    if isinstance(count, jax.core.Tracer):
        raise TypeError(
            f'{equation}: nse="exact" sets a shape from the coordinates, so it cannot be under jit or vmap. '
            "Call it once outside, and pass the result as sparse_like or its number of entries as nse"
        )
    if abs(found := int(count)) > MOST_ENTRIES:
        raise equation.error(f"the result has more than {MOST_ENTRIES:,} entries, which a COO cannot hold")
    if found >= 0:
        return found
    return _exact_count(
        dataclasses.replace(spec, nse=min(-2 * found, MOST_ENTRIES)), options, arrays, equation
    )


def pattern_of_terms(equation: Equation, operands: Sequence[Operand], given: Any, options: Options) -> COO:
    """The places that have a term, in `given` entries. Its values stand for nothing."""
    nse, shaped = _checked_nse(given, equation), sized(equation, operands)
    output, sizes = shaped.output, shaped.sizes
    if not output:
        raise equation.error("a scalar has no coordinates, so it cannot be sparse; leave out nse")
    if not all(isinstance(size, int) for size in sizes.values()):
        raise equation.error("nse needs fixed shapes, and these are symbolic; use sparse_like")
    indices, arrays = joined(_lists(operands, shaped), options)
    spec = Pattern(indices, distinct(output), 0)
    nse = _exact_count(spec, options, arrays, equation) if nse is None else nse
    coordinates, count = find_places(dataclasses.replace(spec, nse=nse), options, arrays)
    cure = 'Raise nse, or count them outside jit with nse="exact"'
    message = f"{equation}: {{places}} places have a term, but nse={nse}. {cure}"
    room = _NseBounds(0, nse + 1, ValueError, message, is_quiet=True)
    if not isinstance(count, jax.core.Tracer):
        room.check(count)
    elif nse < min(volume(spec.axes, sizes), volume(distinct(*spec.inputs), sizes)):
        if is_partly_manual():
            raise equation.error(
                "nse is checked on the host, which a partly manual shard_map cannot call; "
                "use sparse_like, or make every mesh axis manual"
            )
        # Whatever uses the coordinates then keeps the check alive.
        coordinates, _ = lax.optimization_barrier((coordinates, check_p.bind(count, bounds=room)))
    along = dict(zip(spec.axes, coordinates))
    hots = (one_hot(along[x], sizes[x], indices_are_sorted=x == output[0]) for x in output)
    return COO(coordinates[0], tuple(hots))


def given_pattern(equation: Equation, operands: Sequence[Operand], like: Any) -> COO:
    if (pattern := as_sparse(like)) is None:
        raise TypeError(
            f"{equation}: sparse_like must be a jaxops.coo, a one_hot, a BCOO, a BCSR or a SciPy "
            f"sparse array, not {type(like).__name__}"
        )
    shaped = sized(equation, operands)
    if pattern.shape != (shape := tuple(shaped.sizes[label] for label in shaped.output)):
        raise equation.error(f"sparse_like has the shape {pattern.shape}, but the result's is {shape}")
    return pattern


def sampled(equation: Equation, shaped: SizedEquation, pattern: COO) -> tuple[Equation, list[Any]]:
    """The equation of the result's values, and the operands that follow the given ones."""
    (values,), hot_terms = pattern.expand(shaped.output, fresh_label("sample", shaped.sizes))
    terms, operands = [*shaped.inputs, *hot_terms], [*pattern.one_hots]
    if not operands:  # every entry is the whole array, and something must still carry their label
        entries = pattern.values.shape[: pattern.values.ndim - pattern.dense_rank]
        terms.append((*values.term[: len(entries)], fresh_label("whole", shaped.sizes)))
        operands.append(one_hot(jnp.zeros(entries, jnp.int32), 1))
    return dataclasses.replace(equation, inputs=tuple(terms), output=values.term), operands


def sampled_path(optimize: Hashable, given: int, added: int) -> Hashable:
    """A path counts the operands as they were given. Its last step takes the pattern's too."""
    if not (isinstance(optimize, tuple) and optimize):
        return optimize
    path = []
    for number, step in enumerate(checked_path(optimize, given), 1):
        pattern = range(given, given + added) if number == len(optimize) else ()
        path.append((*(at if at < given else at + added for at in step), *pattern))
        given -= sum(at < given for at in step)
    return tuple(path)


def only_sums_duplicates(operands: Sequence[Operand], pattern: COO) -> bool:
    """Each entry then meets one of the pattern's, so one join is best. The planner cannot know that."""
    sizes = [math.prod(hot.indices.shape) for operand in operands for hot in operand.one_hots]
    is_wide = math.prod(pattern.shape) > SPARSEST_HELD * max(sizes, default=math.inf)
    return len(operands) == 1 and is_wide
