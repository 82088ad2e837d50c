"""Programs that were not written for jaxops, each beside itself under `accelerate`.

A library is imported when its case runs. Only jax-md is needed to list its cases, whose shapes it decides.
"""

import functools
import importlib.util
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.case import Case, Implementation, Input, Setting
from benchmarks.index_patterns import Graph, graphs, pattern_ids, scaled

FEATURES, CLASSES = 128, 8


def _graph(x: Any, src: Any, dst: Any, edges: Any = None) -> Any:
    import jraph

    return jraph.GraphsTuple(x, edges, dst, src, None, jnp.array([len(x)]), jnp.array([len(src)]))


def _convolutions(weights: Sequence[Any], x: Any, src: Any, dst: Any) -> Any:
    import jraph

    for w in weights[:-1]:
        layer = jraph.GraphConvolution(lambda x, w=w: x @ w, add_self_edges=True)
        x = jax.nn.relu(layer(_graph(x, src, dst)).nodes)
    return x @ weights[-1]


def _attention(weights: Sequence[Any], x: Any, src: Any, dst: Any) -> Any:
    import jraph

    for w, a in zip(weights[:-1:2], weights[1::2]):

        def logits(sent: Any, received: Any, edges: Any, a: Any = a) -> Any:
            return jax.nn.leaky_relu(jnp.concatenate([sent, received], -1) @ a)

        x = jraph.GAT(lambda x, w=w: x @ w, logits)(_graph(x, src, dst)).nodes
    return x @ weights[-1]


def _graph_network(weights: Sequence[Any], x: Any, src: Any, dst: Any, edges: Any) -> Any:
    import jraph

    update_edges, update_nodes = (
        jraph.concatenated_args(lambda features, w=w: jax.nn.relu(features @ w)) for w in weights[:2]
    )
    return jraph.GraphNetwork(update_edges, update_nodes)(_graph(x, src, dst, edges)).nodes @ weights[2]


def _training(model: Callable[..., Any], count: int, wrap: Any, labels: Any, *arguments: Any) -> Any:
    def loss(weights: Sequence[Any], labels: Any, *data: Any) -> Any:
        return -jnp.take_along_axis(jax.nn.log_softmax(model(weights, *data)), labels[:, None], 1).mean()

    return jax.value_and_grad(wrap(loss))(arguments[:count], labels, *arguments[count:])


def _with_gradient(function: Callable[..., Any], wrap: Any, *arguments: Any) -> Any:
    return jax.value_and_grad(wrap(function))(*arguments)


@functools.cache
def _point_convolution(channels: int) -> Any:
    import e3nn_jax as e3nn
    from e3nn_jax.experimental.point_convolution import MessagePassingConvolutionFlax, radial_basis

    irreps = channels * e3nn.Irreps("0e + 1o + 2e")
    basis = functools.partial(radial_basis, cutoff=4.0, num_radial_basis=8)
    module = MessagePassingConvolutionFlax(irreps, basis, avg_num_neighbors=30, sh_lmax=2)

    def apply(parameters: Any, positions: Any, x: Any, *ends: Any) -> Any:
        arguments = e3nn.IrrepsArray("1o", positions), e3nn.IrrepsArray(irreps, x), *ends
        return (
            module.apply(parameters, *arguments).array
            if parameters
            else module.init(jax.random.key(0), *arguments)
        )

    with jax.ensure_compile_time_eval():
        example = jnp.eye(3), jnp.ones((3, irreps.dim)), jnp.array([0]), jnp.array([1])
        return functools.partial(apply, jax.jit(functools.partial(apply, None))(*example))


def _e3nn_energy(positions: Any, x: Any, src: Any, dst: Any) -> Any:
    src = jnp.where(src == dst, (src + 1) % len(x), src)
    return (_point_convolution(x.shape[1] // 9)(positions, x, src, dst) ** 2).mean()


def _lattice(side: int) -> np.ndarray:
    points = np.array(list(itertools.product(range(side), repeat=3)), float)
    return 1.1 * (points + np.random.default_rng(0).uniform(0, 0.2, points.shape))


@functools.cache
def _neighbours(side: int, layout: str) -> tuple[Any, Any]:
    from jax_md import energy, partition, space

    with jax.ensure_compile_time_eval():
        displacement, kind = space.periodic(1.1 * side)[0], partition.NeighborListFormat[layout]
        lists, pair_energy = energy.lennard_jones_neighbor_list(displacement, 1.1 * side, format=kind)
        return lists.allocate(jnp.asarray(_lattice(side), "float32")), pair_energy


def _pair_forces(side: int, layout: str, wrap: Any, positions: Any, indices: Any) -> Any:
    from jax_md import dataclasses

    neighbours, pair_energy = _neighbours(side, layout)
    return jax.grad(wrap(pair_energy))(positions, neighbor=dataclasses.replace(neighbours, idx=indices))


def _circuit(angles: Any) -> Any:
    import tensorcircuit

    with tensorcircuit.runtime_backend("jax"):
        circuit = tensorcircuit.Circuit(qubits := angles.shape[2])
        for qubit in range(qubits):
            circuit.h(qubit)
        for pairs, singles in angles:
            for qubit in range(qubits - 1):
                circuit.rzz(qubit, qubit + 1, theta=pairs[qubit])
            for qubit in range(qubits):
                circuit.rx(qubit, theta=singles[qubit])
        return circuit.expectation_ps(z=[0, 1]).real


def _doubles(t: Any, oovv: Any, ovvo: Any, oooo: Any, vvvv: Any) -> Any:
    """The residual of coupled cluster theory with doubles, in spin orbitals."""

    def antisymmetric(x: Any, *axes: int) -> Any:
        return x - x.swapaxes(*axes)

    ladder = oooo + jnp.einsum("ijef,mnef->mnij", t, oovv) / 2
    ring = jnp.einsum("imae,mbej->ijab", t, ovvo - jnp.einsum("jnfb,mnef->mbej", t, oovv) / 2)
    virtual = jnp.einsum("ijae,be->ijab", t, jnp.einsum("mnbf,mnef->be", t, oovv))
    occupied = jnp.einsum("imab,mj->ijab", t, jnp.einsum("jnef,mnef->mj", t, oovv))
    total = oovv + (jnp.einsum("mnab,mnij->ijab", t, ladder) + jnp.einsum("ijef,abef->ijab", t, vvvv)) / 2
    total -= (antisymmetric(virtual, 2, 3) + antisymmetric(occupied, 0, 1)) / 2
    return total + antisymmetric(antisymmetric(ring, 0, 1), 2, 3)


@functools.cache
def _flax_model(name: str, shape: tuple[int, ...]) -> tuple[Any, Any]:
    import flax.linen as nn

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, x: Any) -> Any:
            x += nn.MultiHeadDotProductAttention(8, use_bias=False)(nn.LayerNorm()(x))
            return x + nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x))))

    convolutions = [x for width in (16, 32) for x in (nn.Conv(width, (3, 3), 2), nn.relu)]
    model = {
        "transformer": Transformer(),
        "convolutional": nn.Sequential([*convolutions, lambda x: x.reshape(len(x), -1), nn.Dense(10)]),
        "perceptron": nn.Sequential([nn.Dense(512), nn.relu, nn.Dense(128), nn.relu, nn.Dense(10)]),
    }[name]
    with jax.ensure_compile_time_eval():
        return model, jax.jit(model.init)(jax.random.key(0), jnp.ones((1, *shape[1:])))


def _flax_step(name: str, wrap: Any, x: Any) -> Any:
    model, parameters = _flax_model(name, x.shape)
    parameters = jax.lax.optimization_barrier(parameters)  # or XLA would take the weights for constants
    return jax.value_and_grad(wrap(lambda parameters, x: (model.apply(parameters, x) ** 2).mean()))(
        parameters, x
    )


def _edge_update(weights: Any, x: Any, src: Any, dst: Any) -> Any:
    return (
        jax.ops.segment_sum(jnp.tanh(jnp.concatenate([x[src], x[dst]], 1) @ weights), dst, len(x)) ** 2
    ).mean()


def _indexed_experts(weights: Any, x: Any, chosen: Any) -> Any:
    return (jnp.einsum("ti,tio->to", x, weights[chosen]) ** 2).mean()


def _one_hot_embedding(table: Any, tokens: Any) -> Any:
    return ((jax.nn.one_hot(tokens, len(table)) @ table) ** 2).mean()


def _case(name: str, program: Callable[..., Any], *inputs: Input) -> Case:
    """`program` takes what wraps its function, and then the inputs."""
    ours, plain = (
        Implementation(functools.partial(program, wrap)) for wrap in (jaxops.accelerate, lambda f: f)
    )
    shapes = ", ".join("x".join(map(str, each.shape)) for each in inputs)
    return Case("accelerated", name, inputs, ours, {"jax": plain}, description=shapes)


def _graph_cases(graph: Graph) -> Iterator[Case]:
    square, last, edge = (FEATURES, FEATURES), (FEATURES, CLASSES), 16
    data = Input((graph.nodes, FEATURES)), graph.dst.input, graph.src.input
    labels = pattern_ids("uniform", (graph.nodes,), CLASSES).input
    for name, model, shapes, more in (
        ("convolution", _convolutions, [square, square, last], []),
        ("attention", _attention, [square, (2 * FEATURES, 1)] * 2 + [last], []),
        (
            "network",
            _graph_network,
            [(2 * FEATURES + edge, FEATURES), (3 * FEATURES, FEATURES), last],
            [Input((graph.edges, edge))],
        ),
    ):
        weights = [Input(shape, deviation=shape[0] ** -0.5) for shape in shapes]
        program = functools.partial(_training, model, len(weights))
        yield _case(f"jraph_{name}_{graph.name}", program, labels, *weights, *data, *more)


def _has(*modules: str) -> bool:
    return all(map(importlib.util.find_spec, modules))


def cases(setting: Setting) -> Iterator[Case]:
    def long(size: int) -> int:
        return scaled(size, setting.scale)

    for graph in graphs(setting) if _has("jraph") else ():
        yield from _graph_cases(graph) if graph.name in ("pubmed", "github") else ()
    if _has("e3nn_jax", "haiku", "flax"):
        atoms, edges = max(long(1000), 2), long(30_000)
        ends = (
            pattern_ids(pattern, (edges,), atoms, seed).input
            for seed, pattern in enumerate(("uniform", "sorted"))
        )
        program = functools.partial(_with_gradient, _e3nn_energy)
        yield _case("e3nn_forces", program, Input((atoms, 3)), Input((atoms, 9 * 64)), *ends)
    side = max(round(24 * setting.scale ** (1 / 3)), 9)
    for layout in ("Dense", "OrderedSparse") if _has("jax_md") else ():
        indices = _neighbours(side, layout)[0].idx
        inputs = (
            Input((side**3, 3), values=lambda: _lattice(side)),
            Input(indices.shape, "int32", indices.__array__),
        )
        yield _case(f"jax_md_{layout.lower()}", functools.partial(_pair_forces, side, layout), *inputs)
    if _has("tensorcircuit"):
        qubits = max(20 + round(np.log2(setting.scale)), 4)
        yield _case("circuit", functools.partial(_with_gradient, _circuit), Input((3, 2, qubits)))
    nodes, edges, tokens = long(10_000), long(100_000), long(4096)
    ends = [pattern_ids("uniform", (edges,), nodes, seed).input for seed in range(2)]
    words, experts = (pattern_ids("zipf", (tokens,), count).input for count in (4096, 16))
    for function, *inputs in (
        (_edge_update, Input((128, 64), deviation=0.1), Input((nodes, 64)), *ends),
        (_indexed_experts, Input((16, 64, 64)), Input((tokens, 64)), experts),
        (_one_hot_embedding, Input((4096, 128)), words),
    ):
        yield _case(function.__name__.lstrip("_"), functools.partial(_with_gradient, function), *inputs)
    o, v = (max(round(size * setting.scale**0.25), 2) for size in (16, 64))
    blocks = (o, o, v, v), (o, o, v, v), (o, v, v, o), (o,) * 4, (v,) * 4
    yield _case(
        "coupled_cluster", lambda wrap, *x: wrap(_doubles)(*x), *(Input(x, "float64") for x in blocks)
    )
    shapes = {"transformer": (8, 256, 256), "convolutional": (128, 32, 32, 3), "perceptron": (1024, 784)}
    for name, (batch, *rest) in shapes.items() if _has("flax") else ():
        yield _case(f"flax_{name}", functools.partial(_flax_step, name), Input((long(batch), *rest)))
