"""Order the operands of an einsum into steps, from shapes alone."""

import collections
import dataclasses
import functools
import math
import numbers
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import opt_einsum

from jaxops._ir.labels import Term, distinct, volume
from jaxops._plan.loops import Network
from jaxops._plan.search import SEARCHED, SPLIT, cheapest_path

SYMBOLIC_SIZE = 64  # what a size that is unknown until run time counts as
Path = Sequence[Sequence[int]]


@dataclasses.dataclass(frozen=True)
class Step:
    """Contract some values. Without a one-hot, a sum of products takes two.

    Operands are numbered from 0, and each step's result takes the next number.
    """

    inputs: tuple[int, ...]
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


def known_sizes(sizes: Mapping[str, Any]) -> dict[str, int]:
    return {x: max(size, 1) if isinstance(size, int) else SYMBOLIC_SIZE for x, size in sizes.items()}


def checked_path(path: Path, operands: int) -> Path:
    for group in path:
        valid = all(isinstance(at, numbers.Integral) and 0 <= at < operands for at in group)
        if not valid or not 0 < len(set(group)) == len(group):
            raise ValueError(
                f"optimize: the path step {tuple(group)} does not fit the {operands} operands left"
            )
        operands -= len(group) - 1
    if operands > 1:
        raise ValueError(f"optimize: the path leaves {operands} operands uncontracted")
    return path


def _find_path(network: Network, optimize: Any, most: float) -> Path:
    terms, hots, output, known = network
    if isinstance(optimize, tuple) and (optimize or not hots):
        return optimize
    if hots or (optimize == "auto" and 2 < len(terms) <= SEARCHED):
        return cheapest_path(network, most)
    if optimize is None or len(terms) <= 2:
        return [range(len(terms))]
    symbols = {label: opt_einsum.get_symbol(number) for number, label in enumerate(distinct(*terms))}
    *spelled, result = ("".join(map(symbols.__getitem__, term)) for term in (*terms, output))
    shapes = [tuple(known[label] for label in term) for term in terms]

    def path_by(optimizer: Any) -> Any:
        return opt_einsum.contract_path(
            f"{','.join(spelled)}->{result}", *shapes, shapes=True, optimize=optimizer
        )[0]

    if optimize != "auto" or len(terms) > SPLIT:
        return path_by(optimize)
    # opt_einsum counts only arithmetic, so its paths are merely where the search starts.
    return cheapest_path(network, most, [path_by("auto"), path_by("greedy")])


def stored_outer_products(steps: Sequence[Step], terms: Sequence[Term], sizes: dict[str, Any]) -> set[Step]:
    """Those that lead to a matmul, which reads its operands from memory, directly or through one another.

    Each is at least twice as large as its operands, so storing them all costs less than the last one again.
    """
    known, values = known_sizes(sizes), [*terms, *(step.output for step in steps)]
    found, read = set(), set[int]()
    for number, step in reversed(list(enumerate(steps, len(terms)))):
        lhs, *others, result = ({x for x in values[at] if known[x] > 1} for at in (*step.inputs, number))
        if len(others) == 1 and lhs - (rhs := others[0]) and rhs - lhs:
            if (lhs & rhs) - result:
                read.update(step.inputs)
            elif number in read:
                read.update(step.inputs)
                found.add(step)
    return found


def without_outer_steps(steps: Sequence[Step], network: Network, functions: Collection[int]) -> list[Step]:
    """Leave to its user each step that reduces nothing and outgrows its operands: it holds all its terms.

    Where some terms are `functions`, which no array holds, this is for the steps that take those.
    """
    terms, known, values = network.terms, network.sizes, list(network.terms)
    parts: dict[int, tuple[int, ...]] = {at: (at,) for at in range(len(terms))}
    kept: list[Step] = []
    for number, step in enumerate(steps, len(terms)):
        inputs = tuple(part for at in step.inputs for part in parts[at])
        given, size = [values[at] for at in inputs], volume(step.output, known)
        held = max((volume(values[at], known) for at in inputs if at not in functions), default=0)
        grows = size == volume(distinct(*given), known) > held and (not functions or {*functions} & {*inputs})
        if grows and step is not steps[-1]:
            parts[number] = inputs
        else:
            parts[number] = (len(values),)
            values.append(step.output)
            kept.append(Step(inputs, step.output))
    return kept


def plan_steps(network: Network, optimize: Any, most: float = math.inf) -> list[Step]:
    """No term repeats a label. Those that are not one-hots hold none that nothing else needs.

    The search avoids arrays of more than `most` elements.
    """
    terms, hots, output, _ = network
    values, waiting = list(terms), list(range(len(terms)))
    uses = collections.Counter(label for term in (*terms, output) for label in term)
    steps: list[Step] = []

    def contract(*inputs: int) -> int:
        given = [values[at] for at in inputs]
        uses.subtract(label for term in given for label in term)
        # A batched matmul leaves shared labels first, and indices move rows that are contiguous.
        leading = [values[at] for at in inputs if at in hots] or [tuple(x for x in given[0] if x in given[1])]
        if not hots.keys() & inputs:  # a product with no sum is quickest in the order of its larger operand
            leading = [
                x for x in given if set(x) == set(distinct(*given)) and all(map(uses.get, x))
            ] or leading
        values.append(tuple(label for label in distinct(*leading, *given) if uses[label]))
        uses.update(values[-1])
        steps.append(Step(inputs, values[-1]))
        return len(values) - 1

    for group in checked_path(_find_path(network, optimize, most), len(terms)):
        inputs = [waiting[at] for at in sorted(group)]
        waiting = [value for at, value in enumerate(waiting) if at not in group]
        waiting.append(contract(*inputs) if hots.keys() & inputs else functools.reduce(contract, inputs))
    return [*steps[:-1], *(Step(last.inputs, output) for last in steps[-1:])]


def function_first(
    network: Network, optimize: Any, functions: Collection[int], most: float
) -> list[Step] | None:
    """Dense steps that start by summing a function over the labels that only it has, if that saves work.

    It does where other operands bring more labels, for each value of which the sum would be repeated.
    """
    (terms, _, output, known), count = network, len(network.terms)
    for at in functions:
        others = distinct(*terms[:at], *terms[at + 1 :])
        kept = tuple(label for label in terms[at] if label in (*others, *output))
        if kept != terms[at] and set(others) - set(terms[at]) and volume(kept, known) <= most:
            rest = plan_steps(network._replace(terms=[*terms[:at], kept, *terms[at + 1 :]]), optimize, most)
            moved = [tuple(count if x == at else x + (x >= count) for x in step.inputs) for step in rest]
            return [Step((at,), kept), *(Step(inputs, step.output) for inputs, step in zip(moved, rest))]
    return None
