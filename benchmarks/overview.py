"""Many timed cases in brief: a geometric mean for each suite and peer, every loss, and a plot."""

import collections
import pathlib
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.results import Row
from benchmarks.tables import LOSS, MISSING, table

# Any other name in a row is a spelling in plain JAX, or one of jaxops's own backends.
PEERS = ("tblis", "numpy", "scipy", "torch", "cupy", "e3nn", "unsafe_matmul")


class Comparison(NamedTuple):
    suite: str
    case: str
    speedups: Mapping[str, float]  # over "jax" and the peers
    share_of_ceiling: float
    compile_ratio: float | None
    scale: float = 1

    @property
    def title(self) -> str:
        return self.suite + _shrunk(self.scale)


def _shrunk(scale: float) -> str:
    return f" at {scale:g} of its size" * (scale != 1)


def comparisons(rows: Sequence[Row]) -> list[Comparison]:
    """A library with several spellings, such as "torch" and "torch_sparse", counts by its fastest."""
    found = []
    for row in (row for row in rows if "jaxops" in row.get("ms", ())):
        times, compiles = row["ms"], row.get("compile_s", {})
        best = {
            peer: min(own)
            for peer in ("jax", *PEERS)
            if (
                own := [
                    ms
                    for name, ms in times.items()
                    if name == peer or (peer != "jax" and name.startswith(peer))
                ]
            )
        }
        speedups = {peer: ms / times["jaxops"] for peer, ms in best.items()}
        ratio = compiles["jaxops"] / compiles["jax"] if compiles.get("jax") else None
        share = row["floor_ms"] / times["jaxops"]
        found.append(Comparison(row["suite"], row["case"], speedups, share, ratio, row["scale"]))
    return found


def by_suite(found: Sequence[Comparison]) -> dict[str, list[Comparison]]:
    suites = collections.defaultdict(list)
    for each in found:
        suites[each.title].append(each)
    return suites


def _named(each: Comparison) -> str:
    return f"`{each.suite}`{_shrunk(each.scale)}"


def _peers(found: Sequence[Comparison]) -> list[str]:
    return list(dict.fromkeys(peer for each in found for peer in each.speedups))


def timed_table(found: Sequence[Comparison], contents: Mapping[str, str]) -> str:
    def mean_and_worst(members: Sequence[Comparison], peer: str) -> str:
        ratios = [each.speedups[peer] for each in members if peer in each.speedups]
        return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})" if ratios else MISSING

    def line(members: Sequence[Comparison]) -> list[object]:
        others = [f"{peer} {mean_and_worst(members, peer)}" for peer in _peers(members) if peer != "jax"]
        share = statistics.geometric_mean(each.share_of_ceiling for each in members)
        compiles = [each.compile_ratio for each in members if each.compile_ratio]
        compiling = f"{statistics.geometric_mean(compiles):.1f}" if compiles else MISSING
        return [
            _named(members[0]),
            contents[members[0].suite] if members[0].scale == 1 else "a smaller run",
            len(members),
            mean_and_worst(members, "jax"),
            ", ".join(others) or MISSING,
            f"{share:.0%}",
            compiling,
        ]

    header = ["Suite", "Work", "Cases", "Plain JAX", "Other libraries", "Ceiling", "Compile time"]
    return table(header, list(map(line, by_suite(found).values())))


def losses(found: Sequence[Comparison]) -> Iterator[str]:
    """A sentence for each suite and each peer that it loses to."""
    for members in by_suite(found).values():
        for peer in _peers(members):
            if lost := sorted((x.speedups[peer], x.case) for x in members if x.speedups.get(peer, 1) < LOSS):
                cases = ", ".join(f"`{case}` {ratio:.2f}" for ratio, case in lost)
                yield f"In {_named(members[0])}, jaxops loses to {peer.replace('jax', 'plain JAX')}: {cases}."


def plot(found: Sequence[Comparison], path: pathlib.Path) -> None:
    """A dot for each case's speed over plain JAX's."""
    from matplotlib.figure import Figure

    suites = by_suite([each for each in found if "jax" in each.speedups])
    figure = Figure((8, 1 + 0.28 * len(suites)), layout="constrained")
    axes = figure.subplots()
    for place, members in enumerate(suites.values()):
        ratios = np.array([each.speedups["jax"] for each in members])
        spread = np.random.default_rng(0).uniform(-0.25, 0.25, len(ratios))
        axes.scatter(ratios, place + spread, 10, np.where(ratios < LOSS, "C3", "C0"), alpha=0.7, linewidths=0)
        axes.vlines(statistics.geometric_mean(ratios), place - 0.4, place + 0.4, "black")
    axes.axvline(1, color="gray", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(suites)), list(suites))
    axes.set(
        xlabel="times as fast as the best plain JAX; a bar is the geometric mean", ylim=(len(suites), -1)
    )
    figure.savefig(path, dpi=100)
