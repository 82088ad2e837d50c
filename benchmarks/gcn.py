"""Train a two-layer graph convolution in jaxops and in plain JAX, and compare loss, time and memory."""

import argparse
import functools
import pathlib
import sys
import zipfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops._tools.measure import time_in_turn

STEPS = 100
FEATURES, HIDDEN, CLASSES = 128, 64, 7
LEARNING_RATE = 1.0
# Sums in another order, and TF32 products, move a loss of about 1 by less than this.
TOLERANCE = 1e-3
ROUNDS = 15

Weights = tuple[jax.Array, jax.Array]
Layer = Callable[[Any, jax.Array, jax.Array], jax.Array]


class Edges(NamedTuple):
    """In the order of `dst`, with a loop at each node."""

    weight: jax.Array
    dst: Any
    src: Any


class Outcome(NamedTuple):
    losses: np.ndarray
    step: Callable[[], Any]
    temporary_bytes: int


def read_graph(path: pathlib.Path) -> tuple[Edges, int]:
    """The edges, weighted by 1 / sqrt(degree of one end * degree of the other), and the number of nodes."""
    with np.lib.npyio.NpzFile(path) as file:
        src, dst, nodes = file["src"], file["dst"], int(file["num_nodes"].item())
    if src.ndim != 1 or src.shape != dst.shape or not {src.dtype.kind, dst.dtype.kind} <= {"i", "u"}:
        raise ValueError("src and dst must be integer vectors of one length")
    if nodes < 1 or any(((ends < 0) | (ends >= nodes)).any() for ends in (src, dst)):
        raise ValueError(f"src and dst must lie in [0, num_nodes), and num_nodes is {nodes}")
    src, dst = (np.concatenate([ends, np.arange(nodes)]).astype(np.int32) for ends in (src, dst))
    order = np.argsort(dst, kind="stable")
    src, dst, degree = src[order], dst[order], np.bincount(dst)
    weight = (degree[src] * degree[dst]) ** -0.5
    return Edges(jnp.asarray(weight, jnp.float32), jnp.asarray(dst), jnp.asarray(src)), nodes


def jaxops_layer(edges: Edges, x: jax.Array, w: jax.Array) -> jax.Array:
    return jaxops.einsum("e,ed,es,si,io->do", *edges, x, w)


def plain_layer(edges: Edges, x: jax.Array, w: jax.Array) -> jax.Array:
    # Multiplied first, because each layer narrows the rows that the edges carry.
    messages = edges.weight[:, None] * (x @ w)[edges.src]
    return jax.ops.segment_sum(messages, edges.dst, len(x), indices_are_sorted=True)


def logits(layer: Layer, weights: Weights, edges: Edges, x: jax.Array) -> jax.Array:
    return layer(edges, jax.nn.relu(layer(edges, x, weights[0])), weights[1])


def step(layer: Layer, weights: Weights, edges: Edges, x: jax.Array, labels: jax.Array) -> tuple[Any, Any]:
    def loss(weights: Weights) -> jax.Array:
        scores = jax.nn.log_softmax(logits(layer, weights, edges, x))
        return -jnp.take_along_axis(scores, labels[:, None], axis=1).mean()

    value, gradients = jax.value_and_grad(loss)(weights)
    return jax.tree.map(lambda w, gradient: w - LEARNING_RATE * gradient, weights, gradients), value


def train(layer: Layer, weights: Weights, *data: Any) -> Outcome:
    compiled = jax.jit(functools.partial(step, layer)).lower(weights, *data).compile()
    losses = []
    for _ in range(STEPS):
        weights, loss = compiled(weights, *data)
        losses.append(loss)
    temporary_bytes = compiled.memory_analysis().temp_size_in_bytes
    return Outcome(np.array(losses), functools.partial(compiled, weights, *data), temporary_bytes)


def compare(edges: Edges, nodes: int) -> float:
    """Prints the figures, and returns the largest gap between the loss curves."""
    rng = np.random.default_rng(0)

    def normal(rows: int, columns: int, scale: float) -> jax.Array:
        return jnp.asarray(scale * rng.standard_normal((rows, columns)), jnp.float32)

    x = normal(nodes, FEATURES, 1)
    weights = normal(FEATURES, HIDDEN, FEATURES**-0.5), normal(HIDDEN, CLASSES, HIDDEN**-0.5)
    # Labels that the neighbours' features decide, so that the loss has far to fall.
    labels = plain_layer(edges, x, normal(FEATURES, CLASSES, 1)).argmax(axis=1)
    one_hots = edges._replace(
        dst=jaxops.one_hot(edges.dst, nodes, indices_are_sorted=True),
        src=jaxops.one_hot(edges.src, nodes).prepare(),
    )
    record = jaxops.explain(step, jaxops_layer, weights, one_hots, x, labels)
    backends = ", ".join(sorted({operation.backend for operation in record.operations}))
    print(f"{nodes:,} nodes, {len(edges.weight):,} edges with loops, on {record.device} through {backends}")

    outcomes = {
        "jaxops": train(jaxops_layer, weights, one_hots, x, labels),
        "plain JAX": train(plain_layer, weights, edges, x, labels),
    }
    steps = {name: outcome.step for name, outcome in outcomes.items()}
    print(f"{'':10}{'first loss':>12}{'last loss':>12}{'ms a step':>12}{'spread':>9}{'temporary MB':>15}")
    for name, timing in time_in_turn(steps, ROUNDS).items():
        losses, _, temporary_bytes = outcomes[name]
        print(
            f"{name:10}{losses[0]:12.6f}{losses[-1]:12.6f}{timing.median_ms:12.3f}{timing.spread:9.0%}"
            f"{temporary_bytes / 1e6:15.2f}"
        )
    return float(np.abs(outcomes["jaxops"].losses - outcomes["plain JAX"].losses).max())


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gcn", description=__doc__)
    parser.add_argument("file", type=pathlib.Path, help="an .npz file with src, dst and num_nodes")
    path = parser.parse_args(arguments).file
    try:
        graph = read_graph(path)
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        parser.error(f"cannot read a graph from {path}: {error}")
    gap = compare(*graph)
    agree = gap <= TOLERANCE  # false for NaN
    print(f"The loss curves {'agree' if agree else 'differ'}: the largest gap in {STEPS} steps is {gap:.1e}.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
