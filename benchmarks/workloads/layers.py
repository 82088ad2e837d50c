"""Whole layers. A kernel is a wall to XLA's fusion, so it must win with producers and consumers around it."""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxops
from benchmarks.case import Case, Implementation, Input, Setting, with_gradient
from benchmarks.index_patterns import SYNTHETIC_GRAPHS, pattern_ids, scaled


def softmax_by_hand(data: Any, ids: Any, count: int, indices_are_sorted: bool) -> Any:
    settings = {"segment_ids": ids, "num_segments": count, "indices_are_sorted": indices_are_sorted}
    weights = jnp.exp(data - jax.ops.segment_max(jax.lax.stop_gradient(data), **settings)[ids])
    return weights / jax.ops.segment_sum(weights, **settings)[ids]


# Each layer is written once, over either set of functions.
_PLAIN = types.SimpleNamespace(
    einsum=jnp.einsum,
    gather=functools.partial(jnp.take, axis=0),
    segment_sum=jax.ops.segment_sum,
    segment_max=jax.ops.segment_max,
    segment_softmax=softmax_by_hand,
)


def _mode_product(ops: Any, x: Any, w: Any) -> Any:
    return jax.nn.gelu(ops.einsum("abcd,cm->abmd", 2 * x + 1, w))


def _permuting_product(ops: Any, x: Any, w: Any) -> Any:
    return jax.nn.gelu(ops.einsum("adb,cd->cba", 2 * x + 1, w))


def _triples_energy(ops: Any, t: Any, v: Any, levels: Any) -> Any:
    """A large result that is reduced at once, as in the (T) correction of coupled cluster theory."""
    amplitudes = ops.einsum("aged,cbfg->fedcba", t, v)
    return (amplitudes**2 / (1 + levels**2)).sum((1, 2, 3, 4))


def _fourier_mixing(ops: Any, x: Any, w: Any) -> Any:
    return jax.nn.gelu(ops.einsum("biw,iow->bow", x, w) + x)


def _attention(ops: Any, q: Any, k: Any, v: Any) -> Any:
    scores = ops.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    return ops.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def _message_passing(ops: Any, x: Any, w: Any, src: Any, dst: Any) -> Any:
    return jnp.tanh(ops.segment_sum(ops.gather(x, src) * w[:, None], dst, len(x), indices_are_sorted=True))


def _max_pooling(ops: Any, x: Any, src: Any, dst: Any) -> Any:
    messages = ops.gather(x, src) - ops.gather(x, dst)
    return jnp.maximum(ops.segment_max(messages, dst, len(x), indices_are_sorted=True), 0)


def _graph_attention(ops: Any, x: Any, a: Any, src: Any, dst: Any) -> Any:
    left, right = jnp.unstack((x * a[:, None]).sum(-1) / 4)
    scores = jax.nn.leaky_relu(ops.gather(left, src) + ops.gather(right, dst))
    weights = ops.segment_softmax(scores, dst, len(x), indices_are_sorted=True)
    return ops.segment_sum(weights[..., None] * ops.gather(x, src), dst, len(x), indices_are_sorted=True)


def _embedding(ops: Any, table: Any, tokens: Any) -> Any:
    rows = ops.gather(table, tokens)
    return rows * jax.lax.rsqrt((rows**2).mean(-1, keepdims=True))


def _layer(function: Callable[..., Any], *inputs: Input) -> Case:
    ours, plain = (Implementation(functools.partial(function, ops)) for ops in (jaxops, _PLAIN))
    shapes = ", ".join(f"{jnp.dtype(each.dtype)}{list(each.shape)}" for each in inputs)
    return Case("layers", function.__name__.lstrip("_"), inputs, ours, {"jax": plain}, description=shapes)


def _forward_cases(scale: float) -> Iterator[Case]:
    def long(size: int) -> int:
        return scaled(size, scale)

    yield _layer(_mode_product, Input((long(96), 96, 64, 64)), Input((64, 32)))
    yield _layer(_permuting_product, Input((long(384), 384, 384)), Input((24, 384)))
    t, v = Input((24, 24, 20, long(24))), Input((20, 20, 20, 24))
    yield _layer(_triples_energy, t, v, Input((20, 20, 24)))
    yield _layer(_fourier_mixing, *[Input((32, 32, long(16384)))] * 2)
    yield _layer(_attention, *[Input((long(8), 512, 16, 64))] * 3)
    nodes, edges = map(long, SYNTHETIC_GRAPHS["arxiv"][:2])
    src = pattern_ids("uniform", (edges,), nodes, seed=1).input
    dst = pattern_ids("sorted", (edges,), nodes).input
    yield _layer(_message_passing, Input((nodes, 128)), Input((edges,)), src, dst)
    yield _layer(_max_pooling, Input((nodes, 128)), src, dst)
    yield _layer(_graph_attention, Input((nodes, 8, 16)), Input((2, 8, 16)), src, dst)
    tokens = pattern_ids("zipf", (long(32_768),), long(50_257))
    yield _layer(_embedding, Input((tokens.targets, 1024)), tokens.input)


def cases(setting: Setting) -> Iterator[Case]:
    for case in _forward_cases(setting.scale):
        yield case
        yield with_gradient(case, [at for at, argument in enumerate(case.inputs) if argument.values is None])
