"""Einsums with a function inside: graph layers that are not linear, and sums over pairs of points."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxops
from benchmarks.case import Case, Implementation, Input, Setting, with_gradient
from benchmarks.index_patterns import Graph, graphs, scaled, skewed_graph

WIDTHS = dict.fromkeys(("pubmed", "skewed"), (16, 64, 256))


def _ends(src: Any, dst: Any, nodes: int) -> Any:
    return jaxops.one_hot(src, nodes), jaxops.one_hot(dst, nodes, indices_are_sorted=True)


def gated(a: Any, b: Any, h: Any, src: Any, dst: Any) -> Any:
    ends = _ends(src, dst, len(h))
    return jaxops.einsum(
        "es,ed,sf,df,sf->df", *ends, a, b, h, combine=lambda a, b, h: jax.nn.sigmoid(a + b) * h
    )


def plain_gated(a: Any, b: Any, h: Any, src: Any, dst: Any) -> Any:
    return jax.ops.segment_sum(jax.nn.sigmoid(a[src] + b[dst]) * h[src], dst, len(h), indices_are_sorted=True)


def _edge_conv(a: Any, b: Any, src: Any, dst: Any) -> Any:
    settings = {"combine": lambda a, b: jax.nn.leaky_relu(a + b), "reduction": "max", "fill_value": 0}
    return jaxops.einsum("es,ed,sf,df->df", *_ends(src, dst, len(a)), a, b, **settings)


def plain_maximum(messages: Any, dst: Any, nodes: int) -> Any:
    highest = jax.ops.segment_max(messages, dst, nodes, indices_are_sorted=True)
    return jnp.where(highest == -jnp.inf, 0, highest)


def _plain_edge_conv(a: Any, b: Any, src: Any, dst: Any) -> Any:
    return plain_maximum(jax.nn.leaky_relu(a[src] + b[dst]), dst, len(a))


def _gine(h: Any, edges: Any, src: Any, dst: Any) -> Any:
    ends = _ends(src, dst, len(h))
    return jaxops.einsum("es,ed,sf,ef->df", *ends, h, edges, combine=lambda h, e: jax.nn.relu(h + e))


def _plain_gine(h: Any, edges: Any, src: Any, dst: Any) -> Any:
    return jax.ops.segment_sum(jax.nn.relu(h[src] + edges), dst, len(h), indices_are_sorted=True)


def _distances(x: Any, y: Any) -> Any:
    return jaxops.einsum("if,jf->ij", x, y, combine=lambda x, y: abs(x - y))


def _plain_distances(x: Any, y: Any) -> Any:
    return abs(x[:, None] - y).sum(-1)


def _kernel_sum(x: Any, y: Any, weights: Any) -> Any:
    return jaxops.einsum("i,j,j->i", x, y, weights, combine=lambda x, y, w: jnp.exp(-((x - y) ** 2) / 2) * w)


def _plain_kernel_sum(x: Any, y: Any, weights: Any) -> Any:
    return jnp.exp(-((x[:, None] - y) ** 2) / 2) @ weights


def _by_blocks(plain: Callable[..., Any], x: Any, *others: Any) -> Any:
    """A few rows at a time, made again for the gradient, so that the terms stay in the cache."""
    return jax.lax.map(jax.checkpoint(lambda row: plain(row[None], *others)[0]), x, batch_size=16)


def _case(name: str, ours: Any, plains: dict[str, Any], *inputs: Input) -> Case:
    baselines = {key: Implementation(plain) for key, plain in plains.items()}
    shapes = ", ".join(f"{jnp.dtype(each.dtype)}{list(each.shape)}" for each in inputs)
    case = Case("functions", name, inputs, Implementation(ours), baselines, description=shapes)
    return with_gradient(case, [at for at, argument in enumerate(inputs) if argument.values is None])


def _layers(graph: Graph, width: int) -> Iterator[Case]:
    nodes, edges = Input((graph.nodes, width)), Input((graph.edges, width))
    ends = graph.dst.input, graph.src.input  # the sorted end receives
    for name, ours, plain, data in (
        ("gated", gated, plain_gated, [nodes] * 3),
        ("edge_conv", _edge_conv, _plain_edge_conv, [nodes] * 2),
        ("gine", _gine, _plain_gine, [nodes, edges]),
    ):
        yield _case(f"{name}_{graph.name}_{width}", ours, {"jax": plain}, *data, *ends)


def cases(setting: Setting) -> Iterator[Case]:
    def long(size: int) -> int:
        return scaled(size, setting.scale)

    for graph in (*graphs(setting), skewed_graph(setting)):
        for width in WIDTHS.get(graph.name, ()):
            yield from _layers(graph, width)
    for name, ours, plain, inputs in (
        ("l1_distances", _distances, _plain_distances, [Input((long(1024), 64)), Input((1024, 64))]),
        ("gaussian_sum", _kernel_sum, _plain_kernel_sum, [Input((long(8192),)), *[Input((8192,))] * 2]),
    ):
        yield _case(name, ours, {"jax": plain, "by_blocks": functools.partial(_by_blocks, plain)}, *inputs)
