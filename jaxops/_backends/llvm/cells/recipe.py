"""The order in which a cell's factors are multiplied and its axes summed, and the axis of its vectors."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from jaxops._backends.llvm.cells.work import CellWork
from jaxops._core.arrays import ceil_div

# In instructions: to put a number into a lane or take it out, and to add a vector's lanes together.
LANE, ACROSS = 2, 6


class Node(NamedTuple):
    """A small table along some inner axes: a factor, the product of two parts, or one part's sum."""

    axes: frozenset[int]
    parts: tuple["Node", ...] = ()
    factor: int | None = None
    summed: int | None = None

    def descendants(self) -> Iterator["Node"]:
        yield self
        for part in self.parts:
            yield from part.descendants()


class Recipe(NamedTuple):
    root: Node
    lane: int | None
    instructions: float


def _tree(work: CellWork, free: frozenset[int], lane: int | None) -> Node:
    """Each axis is summed as soon as the tables that have it are multiplied, the cheapest first."""
    nodes = [Node(work.reach(at) & free, factor=at) for at in range(work.result)]

    def product(parts: list[Node]) -> Node:
        parts = sorted(parts, key=lambda node: work.volume(node.axes - {lane}))
        return functools.reduce(lambda x, y: Node(x.axes | y.axes, (x, y)), parts)

    def effort(axis: int) -> tuple[bool, int, int]:
        touched = frozenset().union(*(node.axes for node in nodes if axis in node.axes))
        return axis == lane, work.volume(touched), -axis

    summed = set(free - work.reach(work.result))
    while summed:
        summed.remove(axis := min(summed, key=effort))
        # If no factor has it, every term along it is the same.
        holders = [node for node in nodes if axis in node.axes] or nodes[:1]
        whole, nodes = product(holders), [node for node in nodes if node not in holders]
        nodes.append(Node(whole.axes - {axis}, (whole,), summed=axis))
    return product(nodes)


def _instructions(work: CellWork, root: Node, kept: frozenset[int], lane: int | None, vector: int) -> float:
    length = 1 if lane is None else work.inner[lane].size

    def vectors(axes: frozenset[int]) -> int:
        return work.volume(axes - {lane}) * (ceil_div(length, vector) if lane in axes else 1)

    def moves(tensor: int, axes: frozenset[int]) -> float:
        if lane is None or lane not in axes:
            return work.volume(axes)
        if not work.is_contiguous(tensor, lane):
            return LANE * work.volume(axes)
        return work.volume(axes - {lane}) * (length // vector + 1.5 * (length % vector).bit_count())

    def of(node: Node) -> float:
        if node.factor is not None:
            return moves(node.factor, node.axes)
        if node.summed is None:
            return vectors(node.axes)
        return (ACROSS + length // vector if node.summed == lane else 0.5) * vectors(node.axes)

    return sum(map(of, root.descendants())) + moves(work.result, kept) * (3 if work.copies else 1)


def recipe(work: CellWork, free: frozenset[int], vector: int) -> Recipe:
    """For the terms along the axes that are `free`, where a register holds `vector` numbers."""

    def along(lane: int | None) -> Recipe:
        root = _tree(work, free, lane)
        return Recipe(root, lane, _instructions(work, root, work.reach(work.result) & free, lane, vector))

    lanes = (axis for axis in sorted(free) if any(axis in work.reach(at) for at in range(work.result)))
    return min(map(along, [None, *lanes]), key=lambda found: found.instructions)
