"""Cases for comparisons, functions and constant tables, and for steps with many arrays.

Each function takes a count last, and returns a case whose largest array has at least that many elements.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.case import Case, Implementation, Input
from benchmarks.index_patterns import Ids, pattern_ids

WIDTH = 100
MATRICES_AT_ONCE = 1024  # since the oracle's gradient holds all their terms
COUPLINGS = np.array([[0, 0, 0, 0], [1, 1, 0, 0], [0, 1, 1, 1], [1, 0, 2, 1], [2, 1, 1, 0], [2, 0, 2, 1]])


def _case(
    equation: str, operands: list[Any], oracle: Callable[..., Any], table: Any = (), **keywords: Any
) -> Case:
    """In a single step. An operand is `Ids` or a shape. Each row of `table` makes a one-hot before them."""

    def lazy(array: Any, ids: Any) -> Any:
        is_hot = isinstance(ids, Ids)
        return jaxops.one_hot(array, ids.targets, indices_are_sorted=ids.is_sorted) if is_hot else array

    def ours(*arrays: Any) -> Any:
        path = [tuple(range(len(table) + len(arrays)))]
        plan = {} if callable(keywords.get("combine")) else {"optimize": path}  # a function takes no path
        constants = (jaxops.one_hot(ids, int(ids.max()) + 1) for ids in table)
        return jaxops.einsum(equation, *constants, *map(lazy, arrays, operands), **plan, **keywords)

    def plain(*arrays: Any) -> Any:
        return oracle(*arrays).astype(arrays[-1].dtype)

    inputs = tuple(x.input if isinstance(x, Ids) else Input(x, "bfloat16") for x in operands)
    description = " ".join([equation, *(getattr(x, "__name__", x) for x in keywords.values())])
    baselines = {"jax": Implementation(plain)}
    return Case("kernels", equation, inputs, Implementation(ours), baselines, description=description)


def dense_product(combine: str, reduction: str, width: int, elements: int) -> Case:
    join = {"add": operator.add, "mul": operator.mul}[combine]
    reduce = {"max": jnp.max, "min": jnp.min, "logsumexp": jax.nn.logsumexp}[reduction]

    @jax.checkpoint
    def of_pair(pair: Any) -> Any:
        return reduce(join(pair[0][:, :, None], pair[1]), 1)

    def oracle(a: Any, b: Any) -> Any:
        return jax.lax.map(of_pair, (a, b), batch_size=min(MATRICES_AT_ONCE, len(a)))

    count = elements // (40 * 72) + 1
    shapes = [(count, 40, 72), (count, 72, width)]
    return _case("bik,bkj->bij", shapes, oracle, combine=combine, reduction=reduction)


def pooling(reduction: str, pattern: str, elements: int) -> Case:
    nodes = elements // WIDTH + 1
    edges = nodes // 4 + 1
    targets, sources = (
        pattern_ids(pattern, (edges,), edges // 4 + 1),
        pattern_ids("uniform", (edges,), nodes, 1),
    )

    def oracle(d: Any, s: Any, x: Any) -> Any:
        highest = jax.ops.segment_max(x[s], d, targets.targets)
        if reduction == "max":
            return highest
        shift = jax.lax.stop_gradient(highest)
        return shift + jnp.log(jax.ops.segment_sum(jnp.exp(x[s] - shift[d]), d, targets.targets))

    return _case("ed,es,sf->df", [targets, sources, (nodes, WIDTH)], oracle, reduction=reduction)


def highest_of_bags(elements: int) -> Case:
    rows = elements // WIDTH + 1
    operands = [pattern_ids("uniform", (rows // 6 + 1, 3), rows), (rows, WIDTH)]
    return _case("blv,vd->bd", operands, lambda ids, table: table[ids].max(1), reduction="max")


def _edges(pattern: str, count: int) -> tuple[Ids, Ids]:
    """Targets and sources."""
    return pattern_ids(pattern, (count,), count // 8 + 1), pattern_ids("zipf", (count,), count // 8 + 1, 1)


def gated(pattern: str, elements: int) -> Case:
    """The table of nodes is two operands, whose cotangents share a walk."""
    edges = elements // WIDTH + 1
    targets, sources = _edges(pattern, edges)

    def gate(a: Any, e: Any, h: Any) -> Any:
        return jax.nn.sigmoid(a + e) * jnp.tanh(h)

    def oracle(d: Any, s: Any, x: Any, e: Any) -> Any:
        return jax.ops.segment_sum(gate(x[s], e, x[s]), d, targets.targets)

    operands = [targets, sources, (sources.targets, WIDTH), (edges, WIDTH), (sources.targets, WIDTH)]
    case = _case("ed,es,sf,ef,sf->df", operands, oracle, combine=gate)
    ours = Implementation(lambda d, s, x, e: case.jaxops.run(d, s, x, e, x))
    return dataclasses.replace(case, inputs=case.inputs[:-1], jaxops=ours)


def coupled(pattern: str, elements: int) -> Case:
    """A tensor product on each edge, by a table whose indices are constants."""
    edges = elements // (2 * WIDTH) + 1
    targets, sources = _edges(pattern, edges)

    def oracle(d: Any, s: Any, c: Any, x: Any, y: Any, w: Any) -> Any:
        sums = [0.0] * 3
        for z, (i, j, k, p) in enumerate(COUPLINGS):
            sums[k] += jax.ops.segment_sum(c[z] * x[s, i] * y[:, j, None] * w[:, p], d, targets.targets)
        return jnp.stack(sums, 1)

    shapes = [(len(COUPLINGS),), (sources.targets, 3, WIDTH), (edges, 2), (edges, 2, WIDTH)]
    return _case("zi,zj,zk,zp,ed,es,z,siu,ej,epu->dku", [targets, sources, *shapes], oracle, COUPLINGS.T)


def two_hops(elements: int) -> Case:
    """A join of two lists of edges, whose pairs the kernel takes in chunks."""
    nodes = elements // WIDTH + 1
    counts = (nodes // 8 + 1, nodes, nodes, nodes)
    ids = [pattern_ids("uniform", (nodes + 20,), max(count, 32), seed) for seed, count in enumerate(counts)]

    def oracle(i: Any, j: Any, middle: Any, k: Any, x: Any) -> Any:
        return jax.ops.segment_sum(jax.ops.segment_sum(x[k], middle, ids[1].targets)[j], i, ids[0].targets)

    return _case("ei,ej,gj,gk,kf->if", [*ids, (ids[3].targets, WIDTH)], oracle)


def _small_ids(entries: int, count: int) -> list[Ids]:
    return [pattern_ids("uniform", (entries,), 3 + seed, seed) for seed in range(count)]


def _product_of_rows(ids: Any, tables: Any) -> Any:
    return functools.reduce(operator.mul, map(operator.getitem, tables, ids))


def many_stored(elements: int) -> Case:
    ids = _small_ids(elements // WIDTH + 1, 5)
    operands = [*ids, *((each.targets, WIDTH) for each in ids)]
    return _case("ea,eb,ec,ed,eg,af,bf,cf,df,gf->ef", operands, lambda *xs: _product_of_rows(xs[:5], xs[5:]))


def many_scattered(elements: int) -> Case:
    entries = elements // WIDTH + 1
    targets, ids = pattern_ids("zipf", (entries,), entries // 8 + 1), _small_ids(entries, 4)

    def oracle(h: Any, *xs: Any) -> Any:
        return jax.ops.segment_sum(_product_of_rows(xs[:4], xs[4:8]) * xs[8], h, targets.targets)

    operands = [targets, *ids, *((each.targets, WIDTH) for each in ids), (entries, WIDTH)]
    return _case("eh,ea,eb,ec,ed,af,bf,cf,df,ef->hf", operands, oracle)


def many_grouped(elements: int) -> Case:
    entries = elements // 72 + 1
    ids = _small_ids(entries, 5)

    def oracle(group: Any, *xs: Any) -> Any:
        rows = sum((group == at)[:, None] * (xs[8] @ matrix) for at, matrix in enumerate(xs[9]))
        return _product_of_rows(xs[:4], xs[4:8])[:, None] * rows

    operands = [*ids, *((each.targets,) for each in ids[1:]), (entries, 72), (ids[0].targets, 72, 24)]
    return _case("ea,eb,ec,ed,eg,b,c,d,g,ei,aio->eo", operands, oracle)
