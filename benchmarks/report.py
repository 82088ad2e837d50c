"""Write docs/performance.md from the results files."""

import argparse
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.results import RESULTS, ROOT, read_results
from benchmarks.roofline import BANDWIDTH
from benchmarks.tables import summary

_INTRODUCTION = """# Performance

`python -m benchmarks.report` generates this page from `benchmarks/results/`.
[Benchmarks](benchmarks.md) gives the method and the meaning of each column.
A speed-up is over `jax`, the fastest spelling in plain JAX."""


def _ceiling(name: str, rate: float) -> str:
    if name == BANDWIDTH:
        return f"copy {rate / 1e9:,.1f} GB/s"
    return f"{name.partition('_')[0]} matmul {rate / 1e9:,.0f} GFLOP/s"


def _section(results: dict[str, Any]) -> Iterator[str]:
    device, rows = results["device"], results["rows"]
    if results["mode"] == "compiled":
        yield f"## Compiled for the {device}, not run"
        yield (
            f"These figures come from `python -m benchmarks --compile-only {device}`. They are read from the "
            "compiler's output and the interpreter's addresses. None is a time or was measured on a GPU."
        )
    else:
        ceilings = ", ".join(_ceiling(name, rate) for name, rate in results["ceilings"].items())
        yield f"## Measured on {'the CPU' if device == 'cpu' else device}"
        yield (
            f"These times come from `python -m benchmarks` on {results.get('processor', device)}. "
            f"Ceilings measured there: {ceilings}."
        )
    commits = ", ".join(dict.fromkeys(row["commit"] for row in rows))
    versions = ", ".join(f"{package} {version}" for package, version in results["versions"].items())
    yield f"Commit: {commits}. Versions: {versions}."
    yield summary(rows)


def page(all_results: Sequence[dict[str, Any]]) -> str:
    """Times on accelerators come first, then compiled figures, then the CPU."""
    ordered = sorted(
        all_results, key=lambda results: (results["device"] == "cpu", results["mode"] == "compiled")
    )
    parts = [_INTRODUCTION]
    if all(results["device"] == "cpu" or results["mode"] == "compiled" for results in ordered):
        parts.append("**No time on a GPU has been measured.** The GPU figures here are only compiled.")
    return "\n\n".join([*parts, *(part for results in ordered for part in _section(results))]) + "\n"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=pathlib.Path, default=RESULTS, metavar="DIR")
    parser.add_argument("--out", type=pathlib.Path, default=ROOT / "docs" / "performance.md", metavar="FILE")
    arguments = parser.parse_args(argv)
    if not (paths := sorted(arguments.results.glob("*.json"))):
        parser.error(f"no results in {arguments.results}; run python -m benchmarks first")
    try:
        arguments.out.write_text(page([read_results(path) for path in paths]), encoding="utf-8")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"Wrote {arguments.out}")


if __name__ == "__main__":
    main()
