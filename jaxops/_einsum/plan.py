"""Order the operands of an einsum into pairwise steps, from shapes alone."""

import collections
import dataclasses
import functools
import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import opt_einsum

from jaxops._runtime.labels import Term, distinct

SYMBOLIC_SIZE = 64  # what a size that is unknown until run time counts as
Path = Sequence[Sequence[int]]


@dataclasses.dataclass(frozen=True)
class Step:
    """Contract two values. Operands are numbered from 0, and each step's result takes the next number."""

    lhs: int
    rhs: int
    output: Term


def freeze_optimize(optimize: Any) -> Hashable:
    """`optimize` in a form that can key jit's cache."""
    if isinstance(optimize, list | tuple):
        steps = optimize[1:] if optimize and optimize[0] == "einsum_path" else optimize
        if not all(isinstance(step, list | tuple) for step in steps):
            raise TypeError(f"optimize as a path must hold tuples of operand positions, not {optimize!r}")
        return tuple(map(tuple, steps))
    if callable(optimize):
        return optimize if isinstance(optimize, Hashable) else functools.partial(optimize)
    if optimize is None or isinstance(optimize, bool):
        return "auto" if optimize else None
    if not isinstance(optimize, str):
        raise TypeError(f"optimize must be a name, a bool, a path or an optimizer, not {optimize!r}")
    try:
        opt_einsum.paths.get_path_fn(optimize)
    except KeyError:
        raise ValueError(
            f'optimize={optimize!r} is unknown; try "auto", "greedy", "optimal" or "dp"'
        ) from None
    return optimize


def _find_path(terms: Sequence[Term], output: Term, sizes: dict[str, Any], optimize: Any) -> Path:
    if isinstance(optimize, tuple):
        return optimize
    if optimize is None or len(terms) <= 2:
        return [range(len(terms))]
    symbols = {label: opt_einsum.get_symbol(number) for number, label in enumerate(distinct(*terms))}
    *spelled, result = ("".join(map(symbols.__getitem__, term)) for term in (*terms, output))
    known = {x: max(size, 1) if isinstance(size, int) else SYMBOLIC_SIZE for x, size in sizes.items()}
    shapes = [tuple(known[label] for label in term) for term in terms]
    return opt_einsum.contract_path(
        f"{','.join(spelled)}->{result}", *shapes, shapes=True, optimize=optimize
    )[0]


def plan_steps(terms: Sequence[Term], output: Term, sizes: dict[str, Any], optimize: Any) -> list[Step]:
    """`terms` repeat no label, and hold none that is in no other term nor the output."""
    values, waiting = list(terms), list(range(len(terms)))
    uses = collections.Counter(label for term in (*terms, output) for label in term)
    steps: list[Step] = []
    for group in _find_path(terms, output, sizes, optimize):
        valid = all(isinstance(at, numbers.Integral) and 0 <= at < len(waiting) for at in group)
        if not valid or not 0 < len(set(group)) == len(group):
            raise ValueError(
                f"optimize: the path step {tuple(group)} does not fit the {len(waiting)} operands left"
            )
        left, *others = (waiting[at] for at in sorted(group))
        waiting = [value for at, value in enumerate(waiting) if at not in group]
        for right in others:
            lhs, rhs = values[left], values[right]
            uses.subtract((*lhs, *rhs))
            # Shared labels first is the order in which a batched matmul leaves its result.
            kept = tuple(label for label in distinct([x for x in lhs if x in rhs], lhs, rhs) if uses[label])
            uses.update(kept)
            steps.append(Step(left, right, kept if len(steps) + 2 < len(terms) else output))
            left = len(values)
            values.append(kept)
        waiting.append(left)
    if len(waiting) > 1:
        raise ValueError(f"optimize: the path leaves {len(waiting)} operands uncontracted")
    return steps
