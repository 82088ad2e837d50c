"""Write a nest out for its constant indices, and for the several results of its body.

What is left is a nest without those labels. Its body reads each factor at several fixed positions, and has a
result for each of several fixed positions of the output.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxops._core.operation import Problem
from jaxops._ir.body import OPERAND, Body, Op, Ops
from jaxops._ir.labels import Label, Term, volume
from jaxops._ir.nest import PART, Nest
from jaxops._ir.patterns import written_out
from jaxops._ir.types import ArrayType

MOST_OPERATIONS = 1 << 13  # take about a second to compile

Position = tuple[tuple[Label, int], ...]


class Read(NamedTuple):
    factor: int
    position: Position


class Unrolled(NamedTuple):
    """The body of `rest` numbers its operands by `reads`, and its results go to `places` of the output."""

    rest: Problem[Nest]
    block: Term  # the labels of the output that `rest` lacks
    reads: Sequence[Read]
    places: Sequence[Position]
    kept: Sequence[int]  # the positions of the operands that `rest` still takes

    def operands(self, given: Sequence[Any]) -> list[Any]:
        """Those of `rest`. The factors keep their whole shapes."""
        return [given[at] for at in self.kept]


def _positions(problem: Problem[Nest], labels: Term) -> list[dict[Label, int]]:
    """For each entry along `labels` that is no padding, its position along them and along what they give."""
    sizes, found = problem.sizes, []
    indices = [index for index in problem.spec.indices if index.known and index.term[0] in labels]
    for counts in itertools.product(*(range(sizes[label]) for label in labels)):
        at = dict(zip(labels, counts))
        at |= {index.label: (index.known or ())[at[index.term[0]]] for index in indices}
        found += [at] * all(0 <= at[index.label] < index.classes for index in indices)
    return found


def _factored(ops: Ops, products: Sequence[Sequence[int]], tiers: Sequence[int]) -> int:
    """The sum of some products, with common factors taken out, those of the highest tier first."""
    if len(tiers) == 1:
        return functools.reduce(functools.partial(ops.apply, "add"), (x for (x,) in products))
    outer = max(range(len(tiers)), key=lambda at: (tiers[at], -len({x[at] for x in products})))
    groups = collections.defaultdict(list)
    for product in products:
        groups[product[outer]].append([*product[:outer], *product[outer + 1 :]])
    total = None
    for factor, rests in groups.items():
        rest = _factored(ops, rests, [*tiers[:outer], *tiers[outer + 1 :]])
        total = (
            ops.apply("mul", factor, rest)
            if total is None
            else ops.apply("multiply_add", factor, rest, total)
        )
    assert total is not None
    return total


def _without(term: Term, labels: Term) -> Term:
    return tuple(label for label in term if label not in labels)


def _rest(problem: Problem[Nest], gone: Term, body: Body) -> tuple[Problem[Nest], list[int]]:
    nest, sizes = problem.spec, problem.sizes
    factors, indices, orders = nest.unpack(range(len(nest.inputs)))
    stays = [index.label not in gone for index in nest.indices]
    kept = [*factors, *itertools.compress(indices, stays), *filter(None, itertools.compress(orders, stays))]
    rest = dataclasses.replace(
        nest,
        factors=tuple(_without(term, gone) for term in nest.factors),
        indices=tuple(itertools.compress(nest.indices, stays)),
        output=_without(nest.output, gone),
        body=body,
    )
    shapes = (tuple(sizes[label] for label in term) for term in rest.inputs)
    return problem.part(rest, (ArrayType(x, problem.operands[at].dtype) for x, at in zip(shapes, kept))), kept


@functools.lru_cache(64)
def unrolled(problem: Problem[Nest]) -> Unrolled:
    nest, sizes = problem.spec, problem.sizes
    body, labels = nest.body.plain, written_out(nest, sizes)
    if volume(labels, sizes) * len(body.ops) > MOST_OPERATIONS or not _positions(problem, labels):
        labels = ()
    if not labels and PART not in nest.output:
        return Unrolled(problem, (), (), (), range(len(problem.operands)))
    positions = _positions(problem, labels)
    gone, ops, reads = (*positions[0], PART), Ops(), dict[Read, int]()
    block = tuple(label for label in nest.output if label in gone)

    def read(at: dict[Label, int], op: Op) -> int:
        key = Read(op.value, tuple((x, at[x]) for x in nest.factors[op.value] if x in at))
        if key not in reads:
            reads[key] = ops.add(op._replace(value=len(reads)))
        return reads[key]

    terms = collections.defaultdict(list)
    for at in positions:
        if nest.is_product:
            parts = [[read(at, op) for op in body.ops if op.name == OPERAND]]
        else:
            parts = [[result] for result in ops.include(body, functools.partial(read, at))]
        for part, product in enumerate(parts):
            terms[tuple((x, part if x == PART else at[x]) for x in block)].append(product)
    if nest.is_product and nest.factors:
        # What has the fewest elements is multiplied first, since that work serves the most terms.
        loops = (nest.reach(_without(term, gone)) for term in nest.factors)
        tiers = [len(set(reach) & set(nest.window)) + bool(reach) for reach in loops]
        results = [_factored(ops, products, tiers) for products in terms.values()]
    else:
        (one,), join = (
            ops.include(Body.product(0, body.dtype)),
            functools.partial(ops.apply, nest.reduction.name),
        )
        results = [functools.reduce(join, (x[0] if x else one for x in each)) for each in terms.values()]
    rest, kept = _rest(problem, gone, ops.finished(*results))
    return Unrolled(rest, block, list(reads), list(terms), kept)
