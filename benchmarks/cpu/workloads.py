"""Contractions and networks to time on the CPU."""

import collections
import dataclasses
import functools
import itertools
import json
import math
import pathlib
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np
import opt_einsum
from opt_einsum.contract import PathInfo

from benchmarks.workloads.einsum import WORKLOADS

LARGEST_RANDOM_TENSOR = 2**26


@dataclasses.dataclass(frozen=True)
class Contraction:
    name: str
    equation: str
    sizes: Mapping[str, int]
    dtype: str = "float32"
    gradient: bool = False  # the value, and the gradient for every operand
    sweeps: bool = False  # takes up the operands in their order, as a simulator of a network does

    @property
    def terms(self) -> list[str]:
        return self.equation.split("->")[0].split(",")

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(self.sizes[label] for label in term) for term in self.terms]

    @property
    def result_shape(self) -> tuple[int, ...]:
        return tuple(self.sizes[label] for label in self.equation.split("->")[1])

    @functools.cached_property
    def plan(self) -> tuple[list[tuple[int, ...]], PathInfo]:
        """The path that every library is given, and its steps."""
        count = len(self.terms)
        sweep = [(0, 1), *((0, last) for last in range(count - 2, 0, -1))]
        search = sweep if self.sweeps else "optimal" if count <= 4 else "greedy"
        return opt_einsum.contract_path(self.equation, *self.shapes, shapes=True, optimize=search)

    @property
    def multiplications(self) -> int:
        steps = (set(step[2]) - set(",->") for step in self.plan[1].contraction_list)
        return sum(math.prod(self.sizes[x] for x in labels) for labels in steps) * (1 + 2 * self.gradient)


def from_file(path: pathlib.Path) -> Iterator[Contraction]:
    for record in map(json.loads, path.read_text().splitlines()):
        yield Contraction(record["name"], record["equation"], record["sizes"])


def built_in() -> Iterator[Contraction]:
    for name, (equation, sizes, dtypes, has_gradient) in WORKLOADS.items():
        for dtype, gradient in itertools.product(dtypes, (False, True)[: 1 + has_gradient]):
            yield Contraction(f"{name}_{dtype}{'_grad' * gradient}", equation, sizes, dtype, gradient)


def _random_pair(random: np.random.Generator, count: int) -> Contraction | None:
    labels = [opt_einsum.get_symbol(number) for number in range(count)]
    spare = math.log(10) * random.uniform(6, 9) - count * math.log(2)
    sizes = {
        x: round(2 * math.exp(max(spare, 0) * share))
        for x, share in zip(labels, random.dirichlet([1] * count))
    }
    # A label is a row, a column, summed or, less often, a batch.
    lacking = random.choice(4, count, p=[0.3, 0.3, 0.3, 0.1])
    terms = [[x for x, absent in zip(labels, lacking) if absent != tensor] for tensor in range(3)]
    lhs, rhs, output = ("".join(random.permutation(term)) for term in terms)
    largest = max(math.prod(sizes[x] for x in term) for term in terms)
    if not (lhs and rhs and 1e6 <= math.prod(sizes.values()) <= 1e9 and largest <= LARGEST_RANDOM_TENSOR):
        return None
    return Contraction(f"{lhs},{rhs}->{output}", f"{lhs},{rhs}->{output}", sizes)


def random_pairs(seed: int, count: int) -> Iterator[Contraction]:
    """3 to 25 labels in any order, with 1e6 to 1e9 multiplications shared among them at random."""
    random = np.random.default_rng(seed)
    for labels in random.integers(3, 26, count):
        yield next(pair for _ in itertools.count() if (pair := _random_pair(random, int(labels))))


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


def _spelled(name: str, network: Network, dtype: str, sweeps: bool) -> Contraction:
    symbols = collections.defaultdict(lambda: opt_einsum.get_symbol(len(symbols)))
    *terms, output = ("".join(symbols[label] for label in term) for term in (*network[0], network[1]))
    sizes = {symbol: label[-1] for label, symbol in symbols.items()}
    return Contraction(f"{name}_{dtype}", f"{','.join(terms)}->{output}", sizes, dtype, sweeps=sweeps)


def networks(seed: int) -> Iterator[Contraction]:
    """The seed draws the sizes, and the circuit's pairs."""
    random = np.random.default_rng(seed)
    drawn = {
        "matrix_product_state": _matrix_product_state(24, int(random.integers(96, 193))),
        "peps": _peps(4, 4),
        "circuit": _circuit(22, 3, random),
        "graphical_model": _graphical_model(5, int(random.integers(5, 7)), int(random.integers(48, 129))),
    }
    for name, dtype in itertools.product(drawn, ("float64", "complex64")):
        yield _spelled(name, drawn[name], dtype, sweeps=True)


def small_network(seed: int) -> Iterator[Contraction]:
    yield _spelled(
        "200_small_tensors", _small_tensors(200, np.random.default_rng(seed)), "float32", sweeps=False
    )
