"""Whole training steps: the loss and every weight's gradient, for graph networks and a mixture of experts."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.case import Case, Implementation, Input, Setting
from benchmarks.index_patterns import GRAPH_FILES, Graph, graphs, pattern_ids, scaled, skewed_graph
from benchmarks.workloads.functions import gated, plain_gated, plain_maximum
from benchmarks.workloads.layers import softmax_by_hand

# The features and classes of the data sets, whose values are drawn at random here.
SIZES = {"cora": (1433, 7), "pubmed": (500, 3), "skewed": (128, 8)}
HIDDEN, HEADS, RELATIONS, LAYERS = 64, 8, 16, 2
TOP, EXPERTS, WIDTH, INNER = 2, 8, 256, 1024
# Room for twice the mean load. No token is dropped, so both models compute the same function.
CAPACITY_FACTOR = 2


def _summed(messages: Any, dst: Any, nodes: int) -> Any:
    return jax.ops.segment_sum(messages, dst, nodes, indices_are_sorted=True)


def _ends(dst: Any, src: Any, nodes: int) -> Any:
    return jaxops.one_hot(dst, nodes, indices_are_sorted=True), jaxops.one_hot(src, nodes)


def _convolution(x: Any, w: Any, dst: Any, src: Any, weight: Any) -> Any:
    return jaxops.einsum("e,ed,es,si,io->do", weight, *_ends(dst, src, len(x)), x, w)


def _plain_convolution(x: Any, w: Any, dst: Any, src: Any, weight: Any) -> Any:
    return _summed(weight[:, None] * (x @ w)[src], dst, len(x))


def _attention(x: Any, w: Any, a: Any, dst: Any, src: Any) -> Any:
    h = jaxops.einsum("ni,ihf->nhf", x, w)
    left, right = jaxops.einsum("nhf,fkh->knh", h, a)
    scores = jax.nn.leaky_relu(jaxops.gather(left, src) + jaxops.gather(right, dst))
    weights = jaxops.segment_softmax(scores, dst, len(x), indices_are_sorted=True)
    return jaxops.einsum("eh,ed,es,shf->dhf", weights, *_ends(dst, src, len(x)), h)


def _plain_attention(x: Any, w: Any, a: Any, dst: Any, src: Any) -> Any:
    h = jnp.einsum("ni,ihf->nhf", x, w)
    left, right = jnp.einsum("nhf,fkh->knh", h, a)
    weights = softmax_by_hand(jax.nn.leaky_relu(left[src] + right[dst]), dst, len(x), True)
    return _summed(weights[..., None] * h[src], dst, len(x))


def _relations(x: Any, w: Any, dst: Any, src: Any, kind: Any) -> Any:
    return jaxops.einsum(
        "ed,es,er,si,iro->do", *_ends(dst, src, len(x)), jaxops.one_hot(kind, RELATIONS), x, w
    )


def _plain_relations(x: Any, w: Any, dst: Any, src: Any, kind: Any) -> Any:
    return _summed(jnp.einsum("si,iro->sro", x, w)[src, kind], dst, len(x))


def _experts(x: Any, gate: Any, chosen: Any, up: Any, down: Any) -> Any:
    route = jaxops.one_hot(chosen, EXPERTS)
    hidden = jax.nn.relu(jaxops.einsum("tke,ti,eih->tkh", route, x, up))
    return jaxops.einsum("tk,tke,tkh,eho->to", gate, route, hidden, down)


def _experts_in_a_buffer(x: Any, gate: Any, chosen: Any, up: Any, down: Any) -> Any:
    ahead = jnp.cumsum(jax.nn.one_hot(chosen.ravel(), EXPERTS, dtype=int), 0) - 1
    slot = jnp.take_along_axis(ahead, chosen.reshape(-1, 1), 1).reshape(chosen.shape)
    capacity = min(CAPACITY_FACTOR * chosen.size // EXPERTS + 8, len(x))
    buffer = jnp.zeros((EXPERTS, capacity, x.shape[1])).at[chosen, slot].set(x[:, None], unique_indices=True)
    return (gate[..., None] * (jax.nn.relu(buffer @ up) @ down)[chosen, slot]).sum(1)


def _gcn(layer: Any, weights: Sequence[Any], x: Any, dst: Any, src: Any) -> Any:
    scale = jax.lax.rsqrt(jnp.maximum(_summed(jnp.ones(len(dst)), dst, len(x)), 1))
    edges = dst, src, scale[dst] * scale[src]
    return layer(jax.nn.relu(layer(x, weights[0], *edges)), weights[1], *edges)


def _gat(layer: Any, weights: Sequence[Any], x: Any, *edges: Any) -> Any:
    hidden = jax.nn.elu(layer(x, *weights[:2], *edges)).reshape(len(x), -1)
    return layer(hidden, *weights[2:], *edges).mean(1)


def _rgcn(layer: Any, weights: Sequence[Any], x: Any, *edges: Any) -> Any:
    encoder, *matrices, decoder = weights
    x = x @ encoder
    for w in matrices:
        x = jax.nn.relu(x + layer(x, w, *edges) / 4)
    return x @ decoder


def _gated_gcn(layers: Any, weights: Sequence[Any], x: Any, dst: Any, src: Any) -> Any:
    (layer, dot), (encoder, *blocks, decoder) = layers, weights
    x = dot(x, encoder)
    for own, *matrices in zip(*[iter(blocks)] * 4):
        x = jax.nn.relu(dot(x, own) + layer(*(dot(x, w) for w in matrices), src, dst) / 4)
    return dot(x, decoder)


def _pooled(h: Any, src: Any, dst: Any) -> Any:
    ends = _ends(dst, src, len(h))
    return jaxops.einsum("ed,es,sf->df", *ends, h, combine=jax.nn.relu, reduction="max", fill_value=0)


def _plain_pooled(h: Any, src: Any, dst: Any) -> Any:
    return plain_maximum(jax.nn.relu(h)[src], dst, len(h))


def _sage(layers: Any, weights: Sequence[Any], x: Any, dst: Any, src: Any) -> Any:
    (layer, dot), (encoder, *blocks, decoder) = layers, weights
    x = dot(x, encoder)
    for own, pooled, other in zip(*[iter(blocks)] * 3):
        x = jax.nn.relu(dot(x, own) + dot(layer(dot(x, pooled), src, dst), other))
    return dot(x, decoder)


def _mixture(layer: Any, weights: Sequence[Any], x: Any) -> Any:
    router, up, down = weights
    gate, chosen = jax.lax.top_k(jax.nn.softmax(x @ router), TOP)
    return layer(x, gate, chosen, up, down)


def _step(model: Callable[..., Any], count: int, labels: Any, *arguments: Any) -> Any:
    def loss(weights: Sequence[Any]) -> Any:
        scores = jax.nn.log_softmax(model(weights, *arguments[count:]))
        return -jnp.take_along_axis(scores, labels[:, None], 1).mean()

    return jax.value_and_grad(loss)(arguments[:count])


def _weight(shape: tuple[int, ...], fan_in: int) -> Input:
    return Input(shape, values=lambda: np.random.default_rng(shape).standard_normal(shape) / fan_in**0.5)


def _case(
    name: str, model: Any, layers: tuple[Any, Any], weights: Sequence[Input], classes: int, *data: Input
) -> Case:
    ours, plain = (
        Implementation(functools.partial(_step, functools.partial(model, layer), len(weights)))
        for layer in layers
    )
    labels = pattern_ids("uniform", data[0].shape[:1], classes).input
    description = f"{data[0].shape[0]:,} rows of {data[0].shape[1]:,}; weights " + ", ".join(
        "x".join(map(str, weight.shape)) for weight in weights
    )
    return Case("training", name, (labels, *weights, *data), ours, {"jax": plain}, description=description)


def _graph_cases(graph: Graph) -> Iterator[Case]:
    features, classes = SIZES[graph.name]
    # Every edge is there in both directions, so the sorted end can be the receiving one.
    data = Input((graph.nodes, features)), graph.src.input, graph.dst.input

    def weights(*shapes: tuple[int, ...]) -> list[Input]:
        return [_weight(shape, shape[0]) for shape in shapes]

    two = weights((features, HIDDEN), (HIDDEN, classes))
    yield _case(f"gcn_{graph.name}", _gcn, (_convolution, _plain_convolution), two, classes, *data)
    each = HIDDEN // HEADS
    four = weights((features, HEADS, each), (each, 2, HEADS), (HIDDEN, HEADS, classes), (classes, 2, HEADS))
    yield _case(f"gat_{graph.name}", _gat, (_attention, _plain_attention), four, classes, *data)
    typed = weights((features, HIDDEN), *[(HIDDEN, RELATIONS, HIDDEN)] * 2, (HIDDEN, classes))
    kinds = pattern_ids("uniform", (graph.edges,), RELATIONS).input
    yield _case(f"rgcn_{graph.name}", _rgcn, (_relations, _plain_relations), typed, classes, *data, kinds)


def _nonlinear_cases(graph: Graph) -> Iterator[Case]:
    features, classes = SIZES[graph.name]
    data = Input((graph.nodes, features)), graph.src.input, graph.dst.input
    for name, model, layers, count in (
        ("gated_gcn", _gated_gcn, (gated, plain_gated), 4),
        ("sage_max", _sage, (_pooled, _plain_pooled), 3),
    ):
        shapes = (features, HIDDEN), *[(HIDDEN, HIDDEN)] * (count * LAYERS), (HIDDEN, classes)
        ours, plain = zip(layers, (jaxops.matmul, jnp.matmul))
        yield _case(
            f"{name}_{graph.name}", model, (ours, plain), [_weight(x, x[0]) for x in shapes], classes, *data
        )


def cases(setting: Setting) -> Iterator[Case]:
    for graph in graphs(setting):
        if graph.name in GRAPH_FILES:
            yield from _graph_cases(graph)
        if graph.name == "pubmed":
            yield from _nonlinear_cases(graph)
    yield from _nonlinear_cases(skewed_graph(setting))
    width, inner = (max(round(side * setting.scale**0.5), 16) for side in (WIDTH, INNER))
    shapes = (width, EXPERTS), (EXPERTS, width, inner), (EXPERTS, inner, width)
    weights, tokens = (
        [_weight(shape, shape[-2]) for shape in shapes],
        Input((scaled(4096, setting.scale), width)),
    )
    yield _case("experts", _mixture, (_experts, _experts_in_a_buffer), weights, width, tokens)
