"""Einsums that do not add: max-plus and logsumexp products, pooling on graphs, and a hidden Markov model."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.case import Case, Implementation, Input, Setting, with_gradient
from benchmarks.index_patterns import Graph, graphs, scaled

PRODUCTS = ((32, 128), (4, 250), (2, 512), (1, 1024))  # the batch and the side
MODELS = ((32, 64, 200), (16, 256, 50), (1, 512, 200))  # the sequences, the states and the steps
MOST_BROADCAST = 1 << 28  # terms; a gradient holds a few arrays of them
POOLED_WIDTH = 64
REDUCE = {"max": jnp.max, "logsumexp": jax.nn.logsumexp}


def _broadcast(reduction: str, a: Any, b: Any) -> Any:
    return REDUCE[reduction](a[..., None] + b[..., None, :, :], axis=-2)


def _by_rows(product: Callable[..., Any], a: Any, b: Any) -> Any:
    """The terms of a few rows stay in the cache, and the gradient makes them again."""
    rows = jax.checkpoint(lambda row: product(row[:, None], b)[:, 0])
    return jax.lax.map(rows, a.swapaxes(0, 1), batch_size=4).swapaxes(0, 1)


def _shifted_matmul(a: Any, b: Any) -> Any:
    p, q = jax.lax.stop_gradient((a.max(-1, keepdims=True), b.max(-2, keepdims=True)))
    return p + q + jnp.log(jnp.exp(a - p) @ jnp.exp(b - q))


def product_case(reduction: str, batch: int, side: int, spread: int = 1) -> Case:
    """With a wide `spread`, exponentials underflow and no matmul can serve."""
    plain, shape = functools.partial(_broadcast, reduction), (batch, side, side)
    baselines = {"by_rows": Implementation(functools.partial(_by_rows, plain))}
    if batch * side**3 <= MOST_BROADCAST:
        baselines["broadcast"] = Implementation(plain)
    if reduction == "logsumexp" and spread == 1:
        baselines["unsafe_matmul"] = Implementation(_shifted_matmul, is_equivalent=False)

    def drawn(seed: int) -> Input:
        return Input(shape, values=lambda: spread * np.random.default_rng(seed).standard_normal(shape))

    return Case(
        "reductions",
        f"{reduction}_product_{side}{'_spread' * (spread > 1)}",
        (drawn(0), drawn(1)),
        Implementation(functools.partial(jaxops.einsum, "bik,bkj->bij", combine="add", reduction=reduction)),
        baselines,
        2 * batch * side**3,
        description=f"bik,bkj->bij with b={batch}, sides of {side:,} and a standard deviation of {spread}",
    )


def pooling_case(reduction: str, graph: Graph) -> Case:
    nodes = graph.nodes

    def ours(x: Any, dst: Any, src: Any) -> Any:
        ends = jaxops.one_hot(dst, nodes, indices_are_sorted=True), jaxops.one_hot(src, nodes)
        return jaxops.einsum("ed,es,sf->df", *ends, x, reduction=reduction)

    def by_hand(x: Any, dst: Any, src: Any) -> Any:
        rows, promises = x.at[src].get(mode="promise_in_bounds"), {"indices_are_sorted": True}
        if reduction == "max":
            return jax.ops.segment_max(rows, dst, nodes, **promises)
        count = jax.ops.segment_sum(jnp.ones(len(dst)), dst, nodes, **promises)
        return jax.ops.segment_sum(rows, dst, nodes, **promises) / jnp.maximum(count, 1)[:, None]

    return Case(
        "reductions",
        f"{reduction}_pooling_{graph.name}",
        (Input((nodes, POOLED_WIDTH)), graph.src.input, graph.dst.input),
        Implementation(ours),
        {"jax": Implementation(by_hand)},
        description=f"ed,es,sf->df on {nodes:,} nodes and {graph.edges:,} edges, f={POOLED_WIDTH}",
    )


def markov_case(batch: int, states: int, steps: int) -> Case:
    """The forward algorithm, in logarithms."""

    def likelihood(product: Callable[..., Any], transitions: Any, emissions: Any) -> Any:
        def step(alpha: Any, emitted: Any) -> Any:
            return product(alpha, transitions) + emitted, None

        return jax.nn.logsumexp(jax.lax.scan(step, emissions[0], emissions[1:])[0], -1)

    def of(product: Callable[..., Any]) -> Implementation:
        return Implementation(functools.partial(likelihood, product))

    plain = functools.partial(_broadcast, "logsumexp")
    return Case(
        "reductions",
        f"markov_{batch}x{states}",
        (Input((states, states)), Input((steps, batch, states))),
        of(functools.partial(jaxops.einsum, "bi,ij->bj", combine="add", reduction="logsumexp")),
        {"broadcast": of(plain), "checkpointed": of(jax.checkpoint(plain, prevent_cse=False))},
        description=f"{batch} sequences of {steps} steps through {states} states",
    )


def cases(setting: Setting) -> Iterator[Case]:
    shapes = [(batch, scaled(side, setting.scale ** (1 / 3))) for batch, side in PRODUCTS]
    products = [product_case(reduction, *shape) for reduction in REDUCE for shape in shapes]
    products += [product_case("logsumexp", *shape, spread=100) for shape in shapes[::2]]
    models = [markov_case(batch, states, scaled(steps, setting.scale) + 1) for batch, states, steps in MODELS]
    for case in (*products, *models):
        yield from (case, with_gradient(case, (0, 1)))
    for graph in (graph for graph in graphs(setting) if graph.name in ("pubmed", "arxiv")):
        for case in (pooling_case(reduction, graph) for reduction in ("max", "mean")):
            yield from (case, with_gradient(case, (0,)))
