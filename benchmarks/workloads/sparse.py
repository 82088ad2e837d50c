"""Sparse arrays as operands: CSR times dense at many widths, MTTKRP, and equations that need a good plan."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCSR

import jaxops
from benchmarks.case import Case, Implementation, Input, Setting, with_gradient
from benchmarks.index_patterns import Graph, Ids, graphs, pattern_ids, scaled

WIDTHS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
# The shape, the entries, the rank of the factors, and the pattern of each coordinate.
TENSORS = {
    "sorted": ((12_000, 9_000, 29_000), 2_000_000, 32, ("sorted", "uniform", "uniform")),
    "shuffled": ((12_000, 9_000, 29_000), 2_000_000, 32, ("uniform", "uniform", "uniform")),
    "skewed": ((200_000, 50_000, 1_000), 1_000_000, 16, ("zipf", "zipf", "zipf")),
}


def _row_pointers(rows: Ids) -> np.ndarray:
    return np.searchsorted(rows.input.values(), np.arange(rows.targets + 1))


def csr_case(graph: Graph, width: int) -> Case:
    """Every library is handed the same three arrays, so jaxops finds the row of each entry in every call."""
    shape = (graph.nodes, graph.nodes)

    def as_bcsr(data: Any, columns: Any, pointers: Any, x: Any) -> Any:
        return BCSR((data, columns, pointers), shape=shape), x

    def as_scipy(data: Any, columns: Any, pointers: Any, x: Any) -> Any:
        import scipy.sparse

        return scipy.sparse.csr_array((data, columns, pointers), shape), x

    pointers = Input((graph.nodes + 1,), "int32", functools.partial(_row_pointers, graph.src))
    return Case(
        "sparse",
        f"csr_{graph.name}_{width}",
        (Input((graph.edges,)), graph.dst.input, pointers, Input((graph.nodes, width))),
        Implementation(jaxops.matmul, prepare=as_bcsr),
        {
            "bcsr": Implementation(operator.matmul, prepare=as_bcsr),
            "scipy": Implementation(operator.matmul, "numpy", as_scipy),
        },
        2 * graph.edges * width,
        description=f"CSR of {graph.nodes:,} rows and {graph.edges:,} entries, times {width} columns",
    )


def mttkrp_case(name: str, scale: float) -> Case:
    """The matricised tensor times a Khatri-Rao product: the step of a CP decomposition."""
    sizes, count, rank, patterns = TENSORS[name]
    shape, count = tuple(scaled(size, scale) for size in sizes), scaled(count, scale)
    axes = [
        pattern_ids(pattern, (count,), size, seed)
        for seed, (pattern, size) in enumerate(zip(patterns, shape))
    ]
    is_sorted = axes[0].is_sorted

    def ours(values: Any, i: Any, j: Any, k: Any, b: Any, c: Any) -> Any:
        tensor = jaxops.coo(values, (i, j, k), shape, indices_are_sorted=is_sorted)
        return jaxops.einsum("ijk,jr,kr->ir", tensor, b, c)

    def summed(total: Any, values: Any, i: Any, j: Any, k: Any, b: Any, c: Any) -> Any:
        rows = values[:, None] * b.at[j].get(mode="promise_in_bounds") * c.at[k].get(mode="promise_in_bounds")
        return total.at[i].add(rows, indices_are_sorted=is_sorted, mode="promise_in_bounds")

    def by_hand(*arrays: Any) -> Any:
        return summed(jnp.zeros((shape[0], rank)), *arrays)

    def in_chunks(values: Any, i: Any, j: Any, k: Any, b: Any, c: Any) -> Any:
        """The products of a chunk stay in the cache."""
        length = next(length for length in range(min(count, 4096), 0, -1) if count % length == 0)
        chunks = [array.reshape(-1, length) for array in (values, i, j, k)]
        zeros = jnp.zeros((shape[0], rank))
        return jax.lax.scan(lambda total, chunk: (summed(total, *chunk, b, c), None), zeros, chunks)[0]

    return Case(
        "sparse",
        f"mttkrp_{name}",
        (Input((count,)), *(axis.input for axis in axes), *(Input((size, rank)) for size in shape[1:])),
        Implementation(ours),
        {"by_hand": Implementation(by_hand), "in_chunks": Implementation(in_chunks)},
        3 * count * rank,
        description=f"ijk,jr,kr->ir with {count:,} entries of {' x '.join(map(str, shape))}, r={rank}",
    )


def lookup_case(scale: float) -> Case:
    axes = [pattern_ids("uniform", (scaled(100_000, scale),), 8, seed) for seed in range(6)]

    def ours(x: Any, *ids: Any) -> Any:
        return jaxops.einsum("ea,eb,ec,ed,ef,eg,abcdfg->e", *(jaxops.one_hot(each, 8) for each in ids), x)

    inputs, plain = (Input((8,) * 6), *(axis.input for axis in axes)), Implementation(lambda x, *ids: x[ids])
    description = f"{inputs[1].shape[0]:,} elements, each chosen by six one-hots"
    return Case("plans", "lookup", inputs, Implementation(ours), {"jax": plain}, description=description)


def join_case(scale: float) -> Case:
    classes = scaled(1_000_000, scale)
    inputs = tuple(pattern_ids("uniform", (scaled(100_000, scale),), classes, seed).input for seed in (0, 1))
    ours = Implementation(lambda *ids: jaxops.einsum("ac,bc->a", *(jaxops.one_hot(x, classes) for x in ids)))
    plain = Implementation(lambda a, b: jnp.zeros(classes).at[b].add(1)[a])
    description = f"the matches of {inputs[0].shape[0]:,} ids among as many others, of {classes:,} classes"
    return Case("plans", "join", inputs, ours, {"jax": plain}, description=description)


def cases(setting: Setting) -> Iterator[Case]:
    for graph in graphs(setting):
        yield from (csr_case(graph, width) for width in (WIDTHS if graph.name == "pubmed" else (1, 16, 128)))
    yield from (mttkrp_case(name, setting.scale) for name in TENSORS)
    yield with_gradient(mttkrp_case("sorted", setting.scale), (4, 5))
    yield from (lookup_case(setting.scale), join_case(setting.scale))
