"""Einsums with one-hots: graphs, experts, embedding bags and finite elements, on even and skewed indices."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.sparse import BCOO

import jaxops
from benchmarks.case import Case, Implementation, Input, Setting, total_bytes, with_gradient
from benchmarks.index_patterns import SYNTHETIC_GRAPHS, Ids, graphs, pattern_ids, scaled

# The most that a baseline may hold of matrices gathered for each entry. Its gradient takes as much again.
GATHERED_BYTES = 20 << 30


def _torch(run: Any) -> Implementation:
    return Implementation(run, "torch", lambda *xs: [x if x.is_floating_point() else x.long() for x in xs])


def _case(name: str, equation: str, operands: list[Input | Ids], flops: int, **baselines: Any) -> Case:
    """Every implementation takes the operands in the equation's order, with indices for one-hots."""

    def lazy(array: Any, ids: Input | Ids) -> Any:
        if isinstance(ids, Ids) and isinstance(array, jax.Array):  # else data, or prepared
            return jaxops.one_hot(array, ids.targets, indices_are_sorted=ids.is_sorted)
        return array

    def ours(*arrays: Any, **keywords: Any) -> Any:
        return jaxops.einsum(equation, *map(lazy, arrays, operands), **keywords)

    inputs = tuple(x.input if isinstance(x, Ids) else x for x in operands)
    shapes = [(*x.input.shape, x.targets) if isinstance(x, Ids) else x.shape for x in operands]
    sizes = dict(zip(equation.split("->")[0].replace(",", ""), (size for shape in shapes for size in shape)))
    description = f"{equation} in {inputs[-1].dtype}, " + " ".join(f"{x}={n:,}" for x, n in sizes.items())
    return Case("one_hot", name, inputs, Implementation(ours), baselines, flops, description=description)


def _rows(x: Any, ids: Any) -> Any:
    """Widened before the gather, so that its gradient accumulates in float32 as that of jaxops does."""
    return x.astype(jnp.float32).at[ids].get(mode="promise_in_bounds")


def _summed(rows: Any, ids: Any, count: int, is_sorted: bool = False) -> Any:
    return jax.ops.segment_sum(rows, ids, count, indices_are_sorted=is_sorted, mode="promise_in_bounds")


def _scipy_matrix(as_csr: bool, w: Any, dst: Any, src: Any, x: Any) -> Any:
    import scipy.sparse

    matrix = scipy.sparse.coo_array((w, (dst, src)), (len(x), len(x)))
    return matrix.tocsr() if as_csr else matrix, x


def _torch_matrix(as_csr: bool, w: Any, dst: Any, src: Any, x: Any) -> Any:
    import torch

    matrix = torch.sparse_coo_tensor(torch.stack([dst, src]), w, (len(x), len(x)), check_invariants=False)
    return matrix.coalesce().to_sparse_csr() if as_csr else matrix, x


def sparse_dense_case(
    name: str, dst: Ids, src: Ids, width: int = 128, dtype: str = "float32", prepared: bool = False
) -> Case:
    """Where the edges are sorted or prepared, the other libraries get an untimed CSR matrix."""
    nodes, as_csr = dst.targets, prepared or dst.is_sorted

    def by_hand(w: Any, d: Any, s: Any, x: Any, is_sorted: bool = dst.is_sorted) -> Any:
        return _summed(w[:, None] * _rows(x, s), d, nodes, is_sorted).astype(x.dtype)

    def bcoo(w: Any, d: Any, s: Any, x: Any) -> Any:
        return BCOO((w, jnp.stack([d, s], 1)), shape=(nodes, nodes)) @ x

    def in_torch(w: Any, d: Any, s: Any, x: Any) -> Any:
        return x.new_zeros(x.shape).index_add_(0, d, w[:, None] * x.index_select(0, s))

    case = _case(
        f"sparse_dense_{name}",
        "e,ed,es,sf->df",
        [Input(dst.input.shape, dtype), dst, src, Input((nodes, width), dtype)],
        2 * dst.input.shape[0] * width,
        by_hand=Implementation(by_hand),
        bcoo=Implementation(bcoo),
        scipy=Implementation(operator.matmul, "numpy", functools.partial(_scipy_matrix, as_csr)),
        torch=_torch(in_torch),
        torch_sparse=Implementation(operator.matmul, "torch", functools.partial(_torch_matrix, as_csr)),
    )
    if not prepared:
        return case

    def prepare(w: Any, d: Any, s: Any, x: Any) -> Any:
        return w, jaxops.one_hot(d, nodes).prepare(), jaxops.one_hot(s, nodes).prepare(), x

    def presort(w: Any, d: Any, s: Any, x: Any) -> Any:
        order = jnp.argsort(d)
        return w, (order, d[order]), s[order], x

    presorted = Implementation(lambda w, d, s, x: by_hand(_rows(w, d[0]), d[1], s, x, True), prepare=presort)
    ours = dataclasses.replace(case.jaxops, prepare=prepare)
    return dataclasses.replace(case, jaxops=ours, baselines={**case.baselines, "presorted": presorted})


def _edge_scores_case(name: str, dst: Ids, src: Ids) -> Case:
    features = Input((src.targets, 8, 16))
    return _case(
        f"edge_scores_{name}",
        "es,ed,shf,dhf->eh",
        [src, dst, features, features],
        2 * src.input.shape[0] * 8 * 16,
        jax=Implementation(lambda s, d, q, k: (_rows(q, s) * _rows(k, d)).sum(-1)),
        torch=_torch(lambda s, d, q, k: (q.index_select(0, s) * k.index_select(0, d)).sum(-1)),
    )


def _ragged(x: Any, source: Any, group: Any, matrices: Any) -> tuple[Any, Any]:
    """Each entry's row of `x` times its matrix, in the order of `group`; and that order."""
    order, counts = jnp.argsort(group), jnp.bincount(group, length=len(matrices))
    return jax.lax.ragged_dot(_rows(x, source[order]).astype(x.dtype), matrices, counts), order


def _torch_grouped(x: Any, source: Any, group: Any, matrices: Any) -> tuple[Any, Any]:
    import torch

    order, counts = group.argsort(), group.bincount(minlength=len(matrices)).tolist()
    parts = x.index_select(0, source[order]).split(counts)
    return torch.cat([part @ matrix for part, matrix in zip(parts, matrices.unbind())]), order


def _edge_types_case(name: str, dst: Ids, src: Ids, types: Ids) -> Case:
    nodes = dst.targets

    def on_nodes(s: Any, r: Any, d: Any, x: Any, matrices: Any) -> Any:
        return _summed(_rows(jnp.einsum("si,rio->sro", x, matrices), (s, r)), d, nodes)

    def ragged(s: Any, r: Any, d: Any, x: Any, matrices: Any) -> Any:
        rows, order = _ragged(x, s, r, matrices)
        return _summed(rows, d[order], nodes)

    def by_hand(s: Any, r: Any, d: Any, x: Any, matrices: Any) -> Any:
        return _summed(jnp.einsum("ei,eio->eo", _rows(x, s), _rows(matrices, r)), d, nodes)

    def in_torch(s: Any, r: Any, d: Any, x: Any, matrices: Any) -> Any:
        rows, order = _torch_grouped(x, s, r, matrices)
        return x.new_zeros(x.shape).index_add_(0, d[order], rows)

    return _case(
        f"edge_types_{name}",
        "es,er,ed,si,rio->do",
        [src, types, dst, Input((nodes, 64)), Input((types.targets, 64, 64))],
        2 * src.input.shape[0] * 64 * 64,
        on_nodes=Implementation(on_nodes),
        ragged_dot=Implementation(ragged),
        by_hand=Implementation(by_hand),
        torch=_torch(in_torch),
    )


def experts_case(name: str, chosen: Ids, depth: int = 512, width: int = 512) -> Case:
    (tokens, top), experts = chosen.input.shape, chosen.targets

    def dense(gate: Any, ids: Any, x: Any, matrices: Any) -> Any:
        gates = (gate[..., None] * jax.nn.one_hot(ids, experts, dtype=gate.dtype)).sum(1)
        return (gates[..., None] * jnp.einsum("ti,eio->teo", x, matrices)).sum(1)

    def ragged(gate: Any, ids: Any, x: Any, matrices: Any) -> Any:
        rows, order = _ragged(x, jnp.arange(ids.size) // top, ids.ravel(), matrices)
        rank = jnp.zeros_like(order).at[order].set(jnp.arange(ids.size), unique_indices=True)
        rows = rows.at[rank].get(mode="promise_in_bounds", unique_indices=True)
        return (gate[..., None] * rows.reshape(tokens, top, width)).sum(1)

    def by_hand(gate: Any, ids: Any, x: Any, matrices: Any) -> Any:
        rows = jnp.einsum("ti,tkio->tko", x, _rows(matrices, ids))
        return (gate[..., None] * rows).sum(1).astype(x.dtype)

    def in_torch(gate: Any, ids: Any, x: Any, matrices: Any) -> Any:
        import torch

        source = torch.arange(ids.numel(), device=ids.device) // top
        rows, order = _torch_grouped(x, source, ids.ravel(), matrices)
        return (gate[..., None] * rows.index_select(0, order.argsort()).view(tokens, top, width)).sum(1)

    shapes = (tokens, top), (tokens, depth), (experts, depth, width)
    gate, x, matrices = (Input(shape, "bfloat16") for shape in shapes)
    terms = tokens * top * depth * width
    return _case(
        f"experts_{name}",
        "tk,tke,ti,eio->to",
        [gate, chosen, x, matrices],
        2 * terms,
        dense=Implementation(dense),
        ragged_dot=Implementation(ragged),
        **{"by_hand": Implementation(by_hand)} if 4 * terms <= GATHERED_BYTES else {},
        torch=_torch(in_torch),
    )


def embedding_bag_case(name: str, tokens: Ids, width: int, dtype: str = "float32") -> Case:
    def in_torch(ids: Any, table: Any) -> Any:
        import torch

        return torch.nn.functional.embedding_bag(ids, table, mode="sum")

    count = math.prod(tokens.input.shape)
    case = _case(
        f"embedding_bag_{name}",
        "blv,vd->bd",
        [tokens, Input((tokens.targets, width), dtype)],
        count * width,
        by_hand=Implementation(lambda ids, table: _rows(table, ids).sum(1).astype(table.dtype)),
        dense=Implementation(lambda ids, table: jax.nn.one_hot(ids, len(table), dtype=dtype).sum(1) @ table),
        torch=_torch(in_torch),
    )
    # The table has more rows than are read.
    indices, table, result = map(total_bytes, (*case.types, case.result))
    read = min(table, result * tokens.input.shape[1])
    return dataclasses.replace(case, touched_bytes=indices + read + result)


def _finite_elements_case(name: str, corners: Ids) -> Case:
    (elements, each), nodes = corners.input.shape, corners.targets

    def by_hand(rows: Any, stiffness: Any, columns: Any, u: Any) -> Any:
        return _summed((stiffness * _rows(u, columns)[:, None]).sum(-1).ravel(), rows.ravel(), nodes)

    def in_torch(rows: Any, stiffness: Any, columns: Any, u: Any) -> Any:
        local = stiffness @ u.index_select(0, columns.ravel()).view(elements, each, 1)
        return u.new_zeros(nodes).index_add_(0, rows.ravel(), local.ravel())

    return _case(
        f"finite_elements_{name}",
        "ein,eij,ejm,m->n",
        [corners, Input((elements, each, each)), corners, Input((nodes,))],
        2 * elements * each * each,
        jax=Implementation(by_hand),
        torch=_torch(in_torch),
    )


def _gradient(case: Case) -> Case:
    # PyTorch's sparse matrix holds the weights, so they are no argument to differentiate by.
    baselines = {name: way for name, way in case.baselines.items() if name != "torch_sparse"}
    floats = [at for at, argument in enumerate(case.inputs) if argument.values is None]
    return with_gradient(dataclasses.replace(case, baselines=baselines), floats)


def _forward_cases(scale: float) -> Iterator[Case]:
    tokens, elements = scaled(8192, scale), scaled(2**21, scale)
    for pattern, (graph, (nodes, edges, exponent)) in zip(("uniform", "zipf"), SYNTHETIC_GRAPHS.items()):
        sizes = (scaled(edges, scale),), scaled(nodes, scale)
        dst, src = (pattern_ids("zipf", *sizes, seed, exponent) for seed in (0, 1))
        yield sparse_dense_case(graph, dst, src)
        yield sparse_dense_case(f"prepared_{graph}", dst, src, prepared=True)
        yield _edge_scores_case(graph, dst, src)
        yield _edge_types_case(graph, dst, src, pattern_ids(pattern, sizes[0], 16, 2))
        yield experts_case(f"8_{pattern}", pattern_ids(pattern, (tokens, 2), 8))
        bags = pattern_ids(pattern, (scaled(1024, scale), 32), scaled(128_256, scale))
        yield embedding_bag_case(f"llama_{pattern}", bags, 4096)
        yield _finite_elements_case(pattern, pattern_ids(pattern, (elements, 8), elements))
    yield experts_case("32_uniform", pattern_ids("uniform", (tokens, 2), 32))


def cases(setting: Setting) -> Iterator[Case]:
    for case in _forward_cases(setting.scale):
        yield from (case, _gradient(case))
    for graph in graphs(setting):
        yield sparse_dense_case(f"sorted_{graph.name}", graph.src, graph.dst)
    tokens, mixtral, deepseek, inner = (scaled(size, setting.scale) for size in (8192, 4096, 7168, 512))
    wide = experts_case("mixtral", pattern_ids("uniform", (tokens, 2), 8), mixtral, mixtral)
    yield from (wide, _gradient(wide))
    yield experts_case("deepseek", pattern_ids("zipf", (tokens, 8), 256), deepseek, inner)
