"""Index arrays for the benchmarks: seeded patterns, and the edges of graphs."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.case import Input, Setting

PATTERNS = ("uniform", "sorted", "zipf", "sorted_zipf", "single", "unique")
# In the data folder, each as NAME.npz with `src`, `dst` and `num_nodes`.
GRAPH_FILES = ("cora", "pubmed")
# Nodes, edges and Zipf exponent of stand-ins for ogbn-arxiv (in size only) and for MUSAE GitHub, whose
# largest degree of about 9,500 this exponent reproduces.
SYNTHETIC_GRAPHS = {"arxiv": (169_343, 1_166_243, 0.0), "github": (37_700, 578_006, 0.73)}


def scaled(size: int, scale: float) -> int:
    return max(round(size * scale), 1)


def draw_ids(pattern: str, count: int, targets: int, seed: int = 0, exponent: float = 1.0) -> np.ndarray:
    """`count` ids below `targets`. Under Zipf the k-th most common has a share that goes as k^-exponent."""
    rng = np.random.default_rng(seed)
    if pattern in ("uniform", "sorted"):
        ids = rng.integers(targets, size=count)
    elif pattern in ("zipf", "sorted_zipf"):
        weights = np.arange(1.0, targets + 1) ** -exponent
        # Shuffled, so that the common targets are not neighbours in memory.
        ids = rng.permutation(targets)[rng.choice(targets, count, p=weights / weights.sum())]
    elif pattern == "single":
        ids = np.full(count, targets // 2)
    elif pattern == "unique":
        ids = rng.choice(targets, count, replace=False)
    else:
        raise ValueError(f"pattern must be one of {', '.join(PATTERNS)}, not {pattern!r}")
    return (np.sort(ids) if pattern.startswith("sorted") else ids).astype(np.int32)


class Ids(NamedTuple):
    """An argument that holds ids below `targets`, and what may be promised of them."""

    input: Input
    targets: int
    is_sorted: bool = False
    is_unique: bool = False


def pattern_ids(
    pattern: str, shape: tuple[int, ...], targets: int, seed: int = 0, exponent: float = 1.0
) -> Ids:
    """They are drawn only when a case runs."""
    draw = functools.partial(draw_ids, pattern, math.prod(shape), targets, seed, exponent)
    return Ids(Input(shape, "int32", draw), targets, pattern.startswith("sorted"), pattern == "unique")


class Graph(NamedTuple):
    """Edges in the order of `src`."""

    name: str
    src: Ids
    dst: Ids

    @property
    def nodes(self) -> int:
        return self.src.targets

    @property
    def edges(self) -> int:
        return self.src.input.shape[0]


def _thinned(ids: np.ndarray, nodes: int, scale: float, is_sorted: bool) -> Ids:
    """Every k-th edge, between groups of k nodes. This keeps the order and the mean degree."""
    step = round(1 / scale)
    kept = ids[::step] // step
    return Ids(Input(kept.shape, "int32", lambda: kept), -(-nodes // step), is_sorted)


def _synthetic(name: str, nodes: int, edges: int, exponent: float, scale: float) -> Graph:
    sizes = (scaled(edges, scale),), scaled(nodes, scale)
    return Graph(
        name, pattern_ids("sorted_zipf", *sizes, 0, exponent), pattern_ids("zipf", *sizes, 1, exponent)
    )


def graphs(setting: Setting) -> Iterator[Graph]:
    """Those that the data folder holds, then the synthetic ones."""
    for name in GRAPH_FILES:
        if setting.data and (path := setting.data / f"{name}.npz").exists():
            with np.load(path) as file:
                nodes = int(file["num_nodes"])
                ends = [_thinned(file[end], nodes, setting.scale, end == "src") for end in ("src", "dst")]
            yield Graph(name, *ends)
    yield from (_synthetic(name, *figures, setting.scale) for name, figures in SYNTHETIC_GRAPHS.items())


def skewed_graph(setting: Setting) -> Graph:
    return _synthetic("skewed", 65_536, 1_000_000, 0.73, setting.scale)
