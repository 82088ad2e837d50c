"""Sparse times sparse, and sparse results: triangles, a square, a coarsening and a sampled product."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO, bcoo_dot_general_sampled

import jaxops
from benchmarks.case import Case, Implementation, Input, Setting, with_gradient
from benchmarks.index_patterns import Graph, graphs, pattern_ids, scaled, skewed_graph

NODES_PER_AGGREGATE, WIDTH = 8, 64
# BCOO multiplies every entry by every other, and the gradient of its sampled product makes the dense one.
MOST_BCOO_ENTRIES, MOST_BCOO_NODES = 1 << 12, 1 << 15


class Entries(NamedTuple):
    """Of a matrix, in the order of its rows."""

    values: Any
    rows: Any
    columns: Any

    def ours(self, shape: tuple[int, int]) -> jaxops.COO:
        return jaxops.coo(self.values, self[1:], shape, indices_are_sorted=True)

    def bcoo(self, shape: tuple[int, int]) -> BCOO:
        return BCOO((self.values, jnp.stack(self[1:], 1)), shape=shape)

    def scipy(self, shape: tuple[int, int]) -> Any:
        import scipy.sparse

        pointers = np.searchsorted(self.rows, np.arange(shape[0] + 1)).astype("int32")
        return scipy.sparse.csr_array((self.values, self.columns, pointers), shape)


class _InOrder:
    """One array of SciPy's result. SciPy leaves each row unsorted, and is not timed for sorting it."""

    def __init__(self, matrix: Any, position: int) -> None:
        self._matrix, self._position = matrix, position

    def __jax_array__(self) -> jax.Array:
        entries = self._matrix.sorted_indices().tocoo()
        return jnp.asarray((entries.data, *entries.coords)[self._position])


def _of_scipy(matrix: Any) -> Entries:
    return Entries(*(_InOrder(matrix, position) for position in range(3)))


def _of_ours(matrix: jaxops.COO) -> Entries:
    return Entries(matrix.values, *matrix.coordinates)


def _of_bcoo(matrix: BCOO, nse: int) -> Entries:
    """Its product stores a zero for each pair of entries that do not meet."""
    (kept,) = jnp.nonzero(matrix.data, size=nse, fill_value=matrix.nse)
    return Entries(matrix.data.at[kept].get(mode="fill", fill_value=0), *matrix.indices[kept].T)


def _products(a: Entries, nodes: int, pairs: int) -> Entries:
    """A term of the square for each pair of entries that meet. Plain JAX must be told how many do."""
    pointers = jnp.searchsorted(a.rows, jnp.arange(nodes + 1))
    counts = jnp.diff(pointers)[a.columns]
    left = jnp.repeat(jnp.arange(len(counts)), counts, total_repeat_length=pairs)
    right = (pointers[a.columns] - jnp.cumsum(counts) + counts)[left] + jnp.arange(pairs)
    return Entries(a.values[left] * a.values[right], a.rows[left], a.columns[right])


def _numbered(rows: Any, columns: Any, *values: Any) -> tuple[Any, ...]:
    """In order, after the number of each entry's place."""
    rows, columns, *values = jax.lax.sort([rows, columns, *values], num_keys=2)
    places = jnp.cumsum((jnp.diff(rows, prepend=-1) != 0) | (jnp.diff(columns, prepend=-1) != 0)) - 1
    return places, rows, columns, *values


def _merged(terms: Entries, nse: int) -> Entries:
    places, *coordinates, values = _numbered(terms.rows, terms.columns, terms.values)
    kept = (jax.ops.segment_max(array, places, nse, True) for array in coordinates)
    return Entries(jax.ops.segment_sum(values, places, nse, True), *kept)


def _positive(count: int) -> Input:
    """So that a sum of many terms does not cancel."""
    return Input((count,), values=lambda: np.random.default_rng(0).uniform(0.5, 1.5, count))


class _Matrix:
    """A graph's weighted adjacency. Its counts are found only when a case is traced."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.shape = graph, (graph.nodes, graph.nodes)
        self.inputs = _positive(graph.edges), graph.src.input, graph.dst.input

    @functools.cached_property
    def ones(self) -> Entries:
        ends = (end.input.values() for end in (self.graph.src, self.graph.dst))
        return Entries(np.ones(self.graph.edges, "float32"), *ends)

    @functools.cached_property
    def pairs(self) -> int:
        return int(np.bincount(self.ones.rows, minlength=self.graph.nodes)[self.ones.columns].sum())

    def case(
        self, work: str, ours: Any, by_hand: Any, bcoo: Any, scipy: Any, *more: Input, second: Any = None
    ) -> Case:
        """Each function takes matrices. `more` makes another, of the shape `second`."""

        def converted(convert: Callable[..., Any], *arrays: Any) -> list[Any]:
            shapes = [self.shape, second] if second else [self.shape]
            return [convert(Entries(*arrays[3 * at : 3 * at + 3]), x) for at, x in enumerate(shapes)]

        def inside_jit(run: Any, convert: Any) -> Implementation:
            return Implementation(lambda *arrays: run(*converted(convert, *arrays)))

        baselines = {
            "by_hand": inside_jit(by_hand, lambda entries, shape: entries),
            "scipy": Implementation(scipy, "numpy", functools.partial(converted, Entries.scipy)),
        }
        if self.graph.edges <= MOST_BCOO_ENTRIES:
            baselines["bcoo"] = inside_jit(bcoo, Entries.bcoo)
        description = f"{self.graph.nodes:,} nodes and {self.graph.edges:,} entries"
        name, inputs = f"{work}_{self.graph.name}", (*self.inputs, *more)
        return Case("joins", name, inputs, inside_jit(ours, Entries.ours), baselines, description=description)


def _triangles(matrix: _Matrix) -> Case:
    def by_hand(a: Entries) -> Any:
        paths = _products(a, matrix.graph.nodes, matrix.pairs)
        both = (jnp.concatenate(x) for x in ((paths.rows, a.columns), (paths.columns, a.rows)))
        apart = jnp.pad(paths.values, (0, len(a.values))), jnp.pad(a.values, (matrix.pairs, 0))
        places, _, _, *values = _numbered(*both, *apart)
        return jnp.vdot(*(jax.ops.segment_sum(x, places, len(places), True) for x in values))

    return matrix.case(
        "triangles",
        lambda a: jaxops.einsum("ij,jk,ki->", a, a, a),
        by_hand,
        lambda a: jnp.vdot((a @ a).todense()[a.indices[:, 1], a.indices[:, 0]], a.data),
        lambda a: (a @ a).multiply(a.T).sum(),
    )


def _square(matrix: _Matrix) -> Case:
    @functools.cache
    def nse() -> int:
        return ((a := matrix.ones.scipy(matrix.shape)) @ a).nnz

    return matrix.case(
        "square",
        lambda a: _of_ours(jaxops.matmul(a, a, nse=nse())),
        lambda a: _merged(_products(a, matrix.graph.nodes, matrix.pairs), nse()),
        lambda a: _of_bcoo(a @ a, nse()),
        lambda a: _of_scipy(a @ a),
    )


def _coarsening(matrix: _Matrix) -> Case:
    """P.T @ A @ P, where P puts each node in one aggregate."""
    nodes = matrix.graph.nodes
    aggregates = pattern_ids("uniform", (nodes,), scaled(nodes, 1 / NODES_PER_AGGREGATE), 2)

    @functools.cache
    def nse() -> int:
        ids = aggregates.input.values().astype("int64")
        return len(np.unique(ids[matrix.ones.rows] * aggregates.targets + ids[matrix.ones.columns]))

    def by_hand(a: Entries, p: Entries) -> Entries:
        values = p.values[a.rows] * a.values * p.values[a.columns]
        return _merged(Entries(values, p.columns[a.rows], p.columns[a.columns]), nse())

    return matrix.case(
        "coarsening",
        lambda a, p: _of_ours(jaxops.einsum("ia,ij,jb->ab", p, a, p, nse=nse())),
        by_hand,
        lambda a, p: _of_bcoo(p.T @ _of_bcoo(a @ p, a.nse).bcoo(p.shape), nse()),
        lambda a, p: _of_scipy(p.T.tocsr() @ (a @ p)),
        _positive(nodes),
        Input((nodes,), "int32", functools.partial(np.arange, nodes)),
        aggregates.input,
        second=(nodes, aggregates.targets),
    )


def _sampled(matrix: _Matrix) -> Case:
    def ours(x: Any, y: Any, *arrays: Any) -> Any:
        return jaxops.einsum("if,jf->ij", x, y, sparse_like=Entries(*arrays).ours(matrix.shape)).values

    def bcoo(x: Any, y: Any, _: Any, *coordinates: Any) -> Any:
        numbers = ((1,), (1,)), ((), ())
        return bcoo_dot_general_sampled(x, y, jnp.stack(coordinates, 1), dimension_numbers=numbers)

    graph = matrix.graph
    baselines = {"by_hand": Implementation(lambda x, y, _, rows, columns: (x[rows] * y[columns]).sum(1))}
    if graph.nodes <= MOST_BCOO_NODES:
        baselines["bcoo"] = Implementation(bcoo)
    inputs = *[Input((graph.nodes, WIDTH))] * 2, *matrix.inputs
    description = f"{graph.edges:,} elements of a product of {graph.nodes:,} x {WIDTH} matrices"
    flops = 2 * graph.edges * WIDTH
    case = Case(
        "joins", f"sampled_{graph.name}", inputs, Implementation(ours), baselines, flops, None, description
    )
    return with_gradient(case, (0, 1))


def cases(setting: Setting) -> Iterator[Case]:
    sizes = (scaled(3000, setting.scale**0.5),), scaled(1000, setting.scale**0.5)
    small = Graph("small", pattern_ids("sorted", *sizes, 0), pattern_ids("uniform", *sizes, 1))
    for graph in (small, *(x for x in graphs(setting) if x.name == "pubmed"), skewed_graph(setting)):
        matrix = _Matrix(graph)
        yield from (build(matrix) for build in (_triangles, _square, _coarsening, _sampled))
