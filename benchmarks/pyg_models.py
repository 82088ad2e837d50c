"""The graph models of the `accelerated` suite in PyTorch Geometric, under `torch.compile`.

This needs no JAX, so that it runs in an environment that has only torch and torch_geometric:

    python benchmarks/pyg_models.py DIR/pubmed.npz
"""

import argparse
import timeit
from collections.abc import Iterator

import numpy as np
import torch
from torch_geometric import nn, utils

FEATURES, EDGE_FEATURES, CLASSES = 128, 16, 8


class Stack(torch.nn.Module):
    def __init__(self, *layers: torch.nn.Module) -> None:
        super().__init__()
        self.layers, self.last = torch.nn.ModuleList(layers), torch.nn.Linear(FEATURES, CLASSES, bias=False)

    def forward(self, x: torch.Tensor, *graph: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x, *graph).relu()
        return self.last(x)


class GraphNetwork(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.edges = torch.nn.Linear(2 * FEATURES + EDGE_FEATURES, FEATURES, bias=False)
        self.nodes = torch.nn.Linear(3 * FEATURES, FEATURES, bias=False)

    def forward(self, x: torch.Tensor, ends: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        edges = self.edges(torch.cat([edges, x[ends[0]], x[ends[1]]], 1)).relu()
        return self.nodes(torch.cat([x, *(utils.scatter(edges, end, dim_size=len(x)) for end in ends)], 1))


def models(ends: torch.Tensor, nodes: int) -> Iterator[tuple[str, Stack, tuple[torch.Tensor, ...]]]:
    """Self loops are added beforehand, which spares the compiler a shape that depends on the data."""
    looped, settings = (
        utils.add_self_loops(ends, num_nodes=nodes)[0],
        {"add_self_loops": False, "bias": False},
    )
    yield "convolution", Stack(*(nn.GCNConv(FEATURES, FEATURES, **settings) for _ in range(2))), (looped,)
    yield "attention", Stack(*(nn.GATConv(FEATURES, FEATURES, **settings) for _ in range(2))), (ends,)
    yield "network", Stack(GraphNetwork()), (ends, torch.randn(ends.shape[1], EDGE_FEATURES))


def step_milliseconds(model: torch.nn.Module, nodes: int, graph: tuple[torch.Tensor, ...]) -> float:
    compiled, x, labels = torch.compile(model), torch.randn(nodes, FEATURES), torch.randint(CLASSES, (nodes,))

    def step() -> None:
        model.zero_grad()
        torch.nn.functional.cross_entropy(compiled(x, *graph), labels).backward()

    return 1e3 * min(timeit.repeat(step, number=1, repeat=8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", help="a .npz file with src, dst and num_nodes")
    with np.load(parser.parse_args().graph) as file:
        ends, nodes = torch.tensor(np.stack([file["dst"], file["src"]])).long(), int(file["num_nodes"])
    for name, model, graph in models(ends, nodes):
        print(f"{name:12}{step_milliseconds(model, nodes, graph):7.1f} ms a training step", flush=True)


if __name__ == "__main__":
    main()
