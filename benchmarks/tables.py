"""Rows of results as Markdown, padded so that it also reads well in a terminal."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from benchmarks.backends import NAMED_BACKENDS
from benchmarks.results import Row

# jaxops loses a case where it runs at under this share of another's speed.
LOSS = 0.95
MISSING = "-"


def table(header: Sequence[str], lines: Sequence[Sequence[Any]]) -> str:
    cells = [[str(cell).replace("|", r"\|") for cell in line] for line in (header, *lines)]
    widths = [max(3, *map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def _number(value: float | None) -> str:
    return MISSING if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _mean(ratios: Sequence[float], among: Sequence[Row], style: str = ".2f") -> str:
    """A geometric mean, with the number of cases behind it where some have no figure."""
    if not ratios:
        return MISSING
    return f"{statistics.geometric_mean(ratios):{style}}" + f" (of {len(ratios)})" * (
        len(ratios) < len(among)
    )


def _by_bound(rows: Sequence[Row]) -> dict[str, Sequence[Row]]:
    bounds = sorted({row["bound"] for row in rows})
    groups = {f"{bound}-bound": [row for row in rows if row["bound"] == bound] for bound in bounds}
    return {"all": rows, **groups} if len(groups) > 1 else {**groups}


def _speedups(rows: Sequence[Row], name: str) -> list[float]:
    return [row["ms"][name] / row["ms"]["jaxops"] for row in rows if {name, "jaxops"} <= row["ms"].keys()]


def _roofline_shares(rows: Sequence[Row]) -> list[float]:
    return [row["floor_ms"] / row["ms"]["jaxops"] for row in rows if "jaxops" in row["ms"]]


def _losses(rows: Sequence[Row]) -> Iterator[list[str]]:
    for row in rows:
        # The best spelling in plain JAX is already there as "jax".
        for name in (name for name in row["ms"] if name == "jax" or name != row.get("best_jax")):
            for speedup in (speedup for speedup in _speedups([row], name) if speedup < LOSS):
                noise = row["spread"]["jaxops"] + row["spread"][name]
                yield [row["case"], name, f"{speedup:.2f}", f"{noise:.0%}", row["backend"]]


def _measured(rows: Sequence[Row]) -> Iterator[str]:
    others = list(dict.fromkeys(["jax", *(name for row in rows for name in row["ms"] if name != "jaxops")]))
    yield "Median milliseconds a call:"
    yield table(
        ["case", "backend", "floor", "jaxops", *others, "speed-up", "of roofline"],
        [
            [
                row["case"],
                row["backend"] or MISSING,
                _number(row["floor_ms"]),
                *(_number(row["ms"].get(name)) for name in ("jaxops", *others)),
                _mean(_speedups([row], "jax"), [row]),
                _mean(_roofline_shares([row]), [row], ".0%"),
            ]
            for row in rows
        ],
    )
    yield "Geometric means of the speed of jaxops over that of each other:"
    yield table(
        ["cases", "count", *others, "of roofline"],
        [
            [
                title,
                len(group),
                *(_mean(_speedups(group, name), group) for name in others),
                _mean(_roofline_shares(group), group, ".0%"),
            ]
            for title, group in _by_bound(rows).items()
        ],
    )
    if losses := list(_losses(rows)):
        yield f"Losses, where jaxops has under {LOSS} of the speed. Noise is the sum of the two spreads:"
        yield table(["case", "loses to", "speed", "noise", "backend"], losses)
    else:
        yield f"No losses: in no timed case has jaxops under {LOSS} of another's speed."


def _widths(widths: Sequence[int]) -> str:
    return ",".join(map(str, widths)) or MISSING


_FIGURES: dict[str, Callable[[dict[str, Any]], Any]] = {
    "kernels": lambda figures: figures["kernels"],
    "temporary MiB": lambda figures: _number(round(figures["temporary_bytes"] / 2**20, 2)),
    "bytes over minimum": lambda figures: f"{figures['bytes_over_minimum']:.2f}",
    "load bytes": lambda figures: _widths(figures["load_widths"]),
    "store bytes": lambda figures: _widths(figures["store_widths"]),
    "tensor cores": lambda figures: (
        "yes" if figures["tensor_cores"] else "cuBLAS" if figures["library_calls"] else "no"
    ),
    "registers": lambda figures: _number(figures["registers"]),
    "spilled bytes": lambda figures: figures["spilled_bytes"],
}
_COMPARED = ("jaxops", "jax")


def traffic(rows: Sequence[Row], name: str) -> list[float]:
    """Work that only returns its input moves nothing, and has no place in a geometric mean."""
    ratios = (row["compiled"][name]["bytes_over_minimum"] for row in rows if name in row["compiled"])
    return [ratio for ratio in ratios if ratio]


def _compiled(rows: Sequence[Row]) -> Iterator[str]:
    def pair(row: Row, show: Callable[[dict[str, Any]], Any]) -> str:
        figures = (row["compiled"].get(name) for name in _COMPARED)
        return " / ".join(str(show(each)) if each else MISSING for each in figures)

    yield "Each pair is jaxops / plain JAX. Sector use is that of the worst tensor of jaxops's own kernels:"
    yield table(
        ["case", "backend", *_FIGURES, "sector use"],
        [
            [
                row["case"],
                row["backend"] or MISSING,
                *(pair(row, show) for show in _FIGURES.values()),
                f"{min(row['sector_use'].values()):.0%}" if row["sector_use"] else MISSING,
            ]
            for row in rows
        ],
    )
    yield "Geometric means of the bytes moved over the minimum:"
    yield table(
        ["cases", "count", *_COMPARED],
        [
            [title, len(group), *(_mean(traffic(group, name), group) for name in _COMPARED)]
            for title, group in _by_bound(rows).items()
        ],
    )
    losses = [
        row["case"]
        for row in rows
        for ours, theirs in zip(traffic([row], "jaxops"), traffic([row], "jax"))
        if theirs < LOSS * ours
    ]
    yield f"Losses, where plain JAX moves under {LOSS} of the bytes: {', '.join(losses) or 'none'}."


def _suite(rows: Sequence[Row]) -> Iterator[str]:
    # A case whose process died has no figures at all.
    if finished := [row for row in rows if "bound" in row]:
        yield from _compiled(finished) if "compiled" in finished[0] else _measured(finished)
    if any(row["accepted"] or row["declined"] for row in rows):
        counts = (f"{name} {sum(name in row['accepted'] for row in rows)}" for name in NAMED_BACKENDS)
        yield f"Cases that each backend accepts, of {len(rows)}: {', '.join(counts)}."
    if failures := [[row["case"], name, why[:200]] for row in rows for name, why in row["failed"].items()]:
        yield table(["case", "failed", "why"], failures)


def summary(rows: Sequence[Row]) -> str:
    """A section for each suite: its cases, geometric means, losses, backends and failures."""
    suites: dict[str, list[Row]] = {}
    for row in rows:
        shrunk = f", shrunk to {row['scale']:g} of its size" * (row["scale"] != 1)
        interpreted = ", kernels interpreted" * row.get("interpreted", False)
        suites.setdefault(f"### {row['suite']}{shrunk}{interpreted}", []).append(row)
    return "\n\n".join(part for title, members in suites.items() for part in (title, *_suite(members)))
