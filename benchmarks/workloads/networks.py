"""Tensor networks of many operands. Every library is given the same path."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import opt_einsum

from benchmarks.case import Case, Setting
from benchmarks.einsum_case import Path, einsum_case

# A label is a tuple that ends in its size.
Network = tuple[Sequence[Sequence[tuple]], Sequence[tuple]]


def _matrix_product_state(sites: int, bond: int) -> Network:
    """The expectation of a matrix product operator."""

    def bonds(layer: str, site: int, size: int) -> list[tuple]:
        return [(layer, at, min(size, 2 ** min(at, sites - at))) for at in (site, site + 1) if 0 < at < sites]

    tensors = []
    for site in range(sites):
        up, down = ("up", site, 2), ("down", site, 2)
        for layer, size, legs in (("ket", bond, [up]), ("operator", 5, [up, down]), ("bra", bond, [down])):
            first, *others = bonds(layer, site, size)
            tensors.append([first, *legs, *others])
    return tensors, []


def _grid_edges(side: int) -> list[tuple[Hashable, Hashable]]:
    sites = list(itertools.product(range(side), repeat=2))
    return [((r, c), to) for r, c in sites for to in ((r + 1, c), (r, c + 1)) if max(to) < side]


def _peps(side: int, bond: int) -> Network:
    """The norm of a state on a square grid."""
    tensors = [
        [(site, 2), *((layer, edge, bond) for edge in _grid_edges(side) if site in edge)]
        for site in itertools.product(range(side), repeat=2)
        for layer in ("ket", "bra")
    ]
    return tensors, []


def _circuit(qubits: int, layers: int, random: np.random.Generator) -> Network:
    """The state after layers of gates on random pairs of qubits."""
    wires = [(qubit, 0, 2) for qubit in range(qubits)]
    tensors = [[wire] for wire in wires]
    for layer in range(1, layers + 1):
        for pair in random.permutation(qubits).reshape(-1, 2).tolist():
            before = [wires[qubit] for qubit in pair]
            for qubit in pair:
                wires[qubit] = (qubit, layer, 2)
            tensors.append([*(wires[qubit] for qubit in pair), *before])
    return tensors, wires


def _graphical_model(side: int, states: int, batch: int) -> Network:
    """The partition function of a grid of variables, for each of a batch of observations."""
    tensors, cases = [], ("batch", batch)
    for site in itertools.product(range(side), repeat=2):
        tensors += [[(end, states) for end in edge] for edge in _grid_edges(side) if edge[1] == site]
        tensors.append([cases, (site, states)])
    return tensors, [cases]


def _small_tensors(count: int, random: np.random.Generator) -> Network:
    """A ring with short chords, and bonds of 2 to 4."""
    tensors: list[list[tuple]] = [[] for _ in range(count)]
    for first, step in [*((at, 1) for at in range(count)), *((at, 3) for at in range(0, count, 2))]:
        bond = (first, step, int(random.integers(2, 5)))
        for at in (first, (first + step) % count):
            tensors[at].append(bond)
    return tensors, []


def _sweep(count: int) -> Path:
    """Takes up the operands in their order, as a simulator of a network does."""
    return [(0, 1), *((0, last) for last in range(count - 2, 0, -1))]


def _case(suite: str, name: str, network: Network, dtype: str, setting: Setting, path: Path | str) -> Case:
    symbols = collections.defaultdict(lambda: opt_einsum.get_symbol(len(symbols)))
    *terms, output = ("".join(symbols[label] for label in term) for term in (*network[0], network[1]))
    sizes = {symbol: label[-1] for label, symbol in symbols.items()}
    equation = f"{','.join(terms)}->{output}"
    case = einsum_case(suite, f"{name}_{dtype}", equation, sizes, dtype, setting.scale, path)
    longest = max(size for argument in case.inputs for size in argument.shape)
    description = f"{len(terms)} {dtype} tensors, with labels of up to {longest}"
    return dataclasses.replace(case, description=description, seed=setting.seed)


def cases(setting: Setting) -> Iterator[Case]:
    """The seed draws the sizes, and the circuit's pairs."""
    if setting.seed is None:
        return
    random = np.random.default_rng(setting.seed)
    drawn = {
        "matrix_product_state": _matrix_product_state(24, int(random.integers(96, 193))),
        "peps": _peps(4, 4),
        "circuit": _circuit(22, 3, random),
        "graphical_model": _graphical_model(5, int(random.integers(5, 7)), int(random.integers(48, 129))),
    }
    for (name, network), dtype in itertools.product(drawn.items(), ("float64", "complex64")):
        yield _case("networks", name, network, dtype, setting, _sweep(len(network[0])))
    small = _small_tensors(200, np.random.default_rng(setting.seed))
    yield _case("small_network", "200_small_tensors", small, "float32", setting, "greedy")
