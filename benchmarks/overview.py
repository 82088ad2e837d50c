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


def comparisons(rows: Sequence[Row]) -> list[Comparison]:
    """A library with several spellings, such as "torch" and "torch_sparse", counts by its fastest."""
    found = []
    for row in (row for row in rows if "jaxops" in row["ms"]):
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
        suite = row["suite"] + f" at {row['scale']:g} of its size" * (row["scale"] != 1)
        speedups = {peer: ms / times["jaxops"] for peer, ms in best.items()}
        ratio = compiles["jaxops"] / compiles["jax"] if compiles.get("jax") else None
        found.append(Comparison(suite, row["case"], speedups, row["floor_ms"] / times["jaxops"], ratio))
    return found


def _by_suite(found: Sequence[Comparison]) -> dict[str, list[Comparison]]:
    suites = collections.defaultdict(list)
    for each in found:
        suites[each.suite].append(each)
    return suites


def _peers(found: Sequence[Comparison]) -> list[str]:
    return list(dict.fromkeys(peer for each in found for peer in each.speedups))


def timed_table(found: Sequence[Comparison]) -> str:
    def mean_and_worst(members: Sequence[Comparison], peer: str) -> str:
        ratios = [each.speedups[peer] for each in members if peer in each.speedups]
        return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})" if ratios else MISSING

    def line(suite: str, members: Sequence[Comparison]) -> list[object]:
        others = [f"{peer} {mean_and_worst(members, peer)}" for peer in _peers(members) if peer != "jax"]
        share = statistics.geometric_mean(each.share_of_ceiling for each in members)
        compiles = [each.compile_ratio for each in members if each.compile_ratio]
        compiling = f"{statistics.geometric_mean(compiles):.1f}" if compiles else MISSING
        return [
            suite,
            len(members),
            mean_and_worst(members, "jax"),
            ", ".join(others) or MISSING,
            f"{share:.0%}",
            compiling,
        ]

    header = ["Suite", "Cases", "Plain JAX", "Others", "Ceiling", "Compiling"]
    return table(header, [line(*group) for group in _by_suite(found).items()])


def losses(found: Sequence[Comparison]) -> Iterator[str]:
    """A line for each suite that has any."""
    for suite, members in _by_suite(found).items():
        parts = []
        for peer in _peers(members):
            if lost := sorted((x.speedups[peer], x.case) for x in members if x.speedups.get(peer, 1) < LOSS):
                parts.append(f"to {peer}: " + ", ".join(f"`{case}` {ratio:.2f}" for ratio, case in lost))
        if parts:
            yield f"{suite}, {'; '.join(parts)}."


def plot(found: Sequence[Comparison], path: pathlib.Path) -> None:
    """A dot for each case's speed over plain JAX's."""
    from matplotlib.figure import Figure

    suites = _by_suite([each for each in found if "jax" in each.speedups])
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
