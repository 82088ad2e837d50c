"""The rule for a `dot_general`, with the gathers, transposes, reshapes and other contractions around it."""

import functools
from collections.abc import Sequence
from typing import Any

from jaxops._core.backend import FALLBACK
from jaxops._core.dispatch import choose
from jaxops._core.operation import Problem
from jaxops._core.precision import resolve_precision
from jaxops._core.primitive import OPERATIONS
from jaxops._ir.contraction import Contraction
from jaxops._ir.types import ArrayType
from jaxops._ops.dense.primitive import einsum_p
from jaxops._plan.costs import MATMUL_LANES, MATMUL_TERMS, STEP, TEMPORARY
from jaxops._plan.limits import Plan
from jaxops._plan.loops import Network
from jaxops._plan.search import SEARCHED, cheapest_path
from jaxops._plan.steps import plan_steps
from jaxops._rewrite.emit import Emitter
from jaxops._rewrite.expressions import Expression, Leaf, multiplicands
from jaxops._rewrite.graph import Node
from jaxops._rewrite.positions import labels_of
from jaxops._rewrite.pull import Context, Puller
from jaxops._rewrite.reductions import described, is_expansion, nodes_of
from jaxops._rewrite.regions import NotRewritten, Piece, Region, inputs_of, pieces_of, region_of
from jaxops._rewrite.rewrites import SIZEABLE, Rewrite, Situation
from jaxops._rewrite.sparse_operands import with_sparse_operand
from jaxops._rewrite.survey import extents, is_matmul

LEAST_GAIN = 1.5  # by the planner's rough prices, for which a chain is taken in another order
_DTYPES = ("bfloat16", "float16", "float32", "float64", "complex64", "complex128")


def _region(node: Node, situation: Situation, dense_dots: int) -> Region:
    output = tuple(map(str, range(len(node.result.shape))))

    def term_of(puller: Puller) -> Expression | None:
        index = tuple(map(puller.domain.loop, output, node.result.shape))
        return puller.through(node.result, index, Context(is_factor=True))

    return region_of(term_of, output, situation.survey, situation.stored, dense_dots)


def _stored_factors(region: Region) -> list[Leaf]:
    """Those of a plain product of arrays, each of whose labels is in two arrays or the result. Else none."""
    if not isinstance(piece := next(pieces_of(region)), Piece) or len(list(pieces_of(region))) > 1:
        return []
    factors = multiplicands(piece.term)
    leaves = [x for x in factors if isinstance(x, Leaf) and not x.border]
    uses = [*piece.output, *(label for leaf in leaves for label in labels_of(leaf.index))]
    return leaves if len(leaves) == len(factors) and all(uses.count(x) > 1 for x in piece.labels) else []


def _time_as_written(dots: Sequence[Node]) -> float:
    """In the units of the planner's prices."""

    def time(dot: Node) -> float:
        rows, depth, columns = extents(dot)
        arithmetic = dot.result.size * depth / MATMUL_TERMS * max(MATMUL_LANES / max(rows, columns), 1)
        return STEP + sum(x.size for x in (*dot.inputs, dot.result)) + arithmetic

    return sum(map(time, dots)) + TEMPORARY * sum(dot.result.size for dot in dots[1:])


def _chain(node: Node, situation: Situation) -> Region | None:
    """Several contractions, if another order is much cheaper."""
    region = _region(node, situation, SEARCHED - 1)
    piece, terms = next(pieces_of(region)), [labels_of(x.index) for x in _stored_factors(region)]
    if len(terms) < 3 or len(terms) != len(piece.dots) + 1:
        return None
    output, sizes = tuple(x for x in piece.output if x in piece.labels), dict(piece.sizes)
    piece.path = tuple(cheapest_path(network := Network(terms, {}, output, sizes)))
    plan = Plan(terms, {}, sizes, plan_steps(network, piece.path))
    return region if LEAST_GAIN * plan.time <= _time_as_written(piece.dots) else None


@functools.lru_cache(1024)
def _choice(problem: Problem, options: Any, target: Any) -> Any:
    return choose(OPERATIONS[einsum_p], problem, options, target)


def _check_pair(region: Region, node: Node, situation: Situation) -> None:
    """One contraction is rewritten only if a kernel would take it."""
    piece, leaves = next(pieces_of(region)), _stored_factors(region)
    if len(leaves) != 2:
        raise NotRewritten("an operand is a broadcast, which XLA need not store")
    terms, precision = [labels_of(leaf.index) for leaf in leaves], piece.dots[0].params["precision"]
    output = tuple(x for x in piece.output if x in piece.labels)
    spec = Contraction(
        terms[0], terms[1], output, node.result.dtype, resolve_precision(precision or "default")
    )
    types = (
        ArrayType(tuple(piece.sizes[x] for x in term), leaf.value.dtype) for term, leaf in zip(terms, leaves)
    )
    stored = ("", "dot_general", "conv_general_dilated")
    computed = frozenset(at for at, x in enumerate(leaves) if x.value.behind("reshape").maker not in stored)
    problem = Problem(spec, tuple(types), platform=situation.target.platform, computed=computed)
    choice = _choice(problem, situation.options, situation.target)
    if choice.backend == FALLBACK:
        raise NotRewritten(choice.reason)


def _saves_matmul_work(region: Region) -> bool:
    return any(piece.gathers and any(map(is_matmul, piece.dots)) for piece in pieces_of(region))


def contraction(node: Node, situation: Situation) -> Rewrite | None:
    """`node` is a `dot_general`, or a `transpose` of one that nothing else reads."""
    source = node.result
    while source.maker in ("transpose", "reshape") and source.node and len(source.node.inputs[0].users) == 1:
        source = source.node.inputs[0]
    if not (dot := source.node) or dot.name != "dot_general" or not dot.is_ordinary:
        return None
    if any(x.dtype.name not in _DTYPES for x in (*dot.inputs, dot.result)):
        raise NotRewritten("only contractions of floats and complex numbers are rewritten")
    if source.size * extents(dot)[1] < SIZEABLE and not situation.takes_all:
        raise NotRewritten("it is too small to repay a kernel")
    if dot is node and (rewrite := with_sparse_operand(node, situation)):
        return rewrite

    def as_rewrite(region: Region, summary: str) -> Rewrite:
        def emit(read: Any) -> Any:
            return Emitter(region, read, node.result.dtype).result()

        return Rewrite(summary, nodes_of(region, node), inputs_of(region), emit)

    if situation.survey.is_lazy(source) or any(map(situation.survey.is_lazy, dot.inputs)):
        region = _region(node, situation, 1)
        is_fused = any(x.gathers for x in pieces_of(region)) or (
            is_expansion(region) and not _stored_factors(region)
        )
        fuses_well = situation.target.platform == "cpu" or situation.takes_all
        if _saves_matmul_work(region) or (is_fused and fuses_well):
            return as_rewrite(region, described(region, "a contraction"))
        if is_fused:
            raise NotRewritten("on this device XLA already fuses it with the work that makes its operands")
    if chain := _chain(node, situation):
        return as_rewrite(
            chain, f"a chain of {len(next(pieces_of(chain)).dots)} contractions, in a cheaper order"
        )
    region = _region(node, situation, 1)
    if dot not in next(pieces_of(region)).dots:
        return None
    if not situation.takes_all:
        _check_pair(region, node, situation)
    return as_rewrite(region, "a contraction, with no transposed copy")
