"""What changed between two results files of `--compile-only`."""

import pathlib
from typing import Any

from benchmarks.results import read_results
from benchmarks.tables import table

FIGURES = ("registers", "spilled_bytes", "temporary_bytes")


def _figures(path: pathlib.Path, gpu: str) -> dict[tuple[str, str], dict[str, Any]]:
    """By name and description, so that only cases of equal sizes meet. A failed case has no figures."""
    results = read_results(path)
    if (results["device"], results["mode"]) != (gpu, "compiled"):
        raise ValueError(f"{path} holds figures {results['mode']} for {results['device']}")
    return {
        (row["case"], row["description"]): {"case": f"{row['suite']}/{row['case']}"}
        | row.get("compiled", {}).get("jaxops", {})
        for row in results["rows"]
    }


def compiled_changes(this: pathlib.Path, other: pathlib.Path, gpu: str) -> str:
    after, before = _figures(this, gpu), _figures(other, gpu)
    pairs = [(before[key], after[key]) for key in after if key in before]

    def counts(figure: str) -> list[object]:
        # A program with no kernel but cuBLAS's has None for its registers.
        both = [(old[figure] or 0, new[figure] or 0) for old, new in pairs if figure in old and figure in new]
        return [figure, sum(new > old for old, new in both), sum(new < old for old, new in both)]

    def cell(old: Any, new: Any) -> str:
        return "" if old == new else f"{old} -> {new}"

    lines = [
        [new["case"], *cells]
        for old, new in pairs
        if any(cells := [cell(old.get(name, "failed"), new.get(name, "failed")) for name in FIGURES])
    ]
    parts = [
        f"From {other} to {this}, {len(lines)} of {len(pairs)} cases changed. "
        f"{len(after.keys() ^ before.keys())} more are in only one of the files.",
        table(["figure", "cases with more", "cases with less"], list(map(counts, FIGURES))),
    ]
    return "\n\n".join(parts + [table(["case", *FIGURES], lines)] * bool(lines))
