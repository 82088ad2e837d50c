"""Write docs/performance.md and its plot from the results files."""

import argparse
import pathlib
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks import ROOT, overview
from benchmarks.kinds import KINDS, Kind
from benchmarks.results import RESULTS, Row, read_results
from benchmarks.roofline import BANDWIDTH
from benchmarks.tables import LOSS, MISSING, table, traffic

Results = dict[str, Any]

_OPENING = """# Performance

A figure says how many times as fast jaxops is as something else, with `backend="auto"`. Each is a
geometric mean over a suite of cases, and the suite's worst case follows in brackets."""
_NO_GPU = "**No time on a GPU has been measured.** Its kernels have been interpreted and compiled, never run."
_METHOD = f"""## Method

- All libraries get the same inputs, and take turns. A result is checked before it is timed.
- **Plain JAX** is the fastest way that we found to write each case without jaxops, under `jit`.
- **Ceiling** compares jaxops with the hardware. At 100% a case takes only the time to read its inputs and
  write its result once, or to do its arithmetic at the peak rate, whichever is longer. A whole program
  must do much more than that, so its share is low.
- **Compile time** is the time to trace and compile with jaxops, over that with plain JAX. Lower is better.
- A **loss** is a case where jaxops has under {LOSS} of another's speed. Each is listed with that share.
- The machines are shared, so one case's time can vary twofold between runs.

[Benchmarks](benchmarks.md) has the commands and the details. `python -m benchmarks.report` writes this page
from [the results files](../benchmarks/results), which hold every case."""


def _device(results: Results) -> str:
    return results.get("processor", results["device"])


def _source(results: Results) -> str:
    commits = ", ".join(dict.fromkeys(row["commit"] for row in results["rows"]))
    versions = ", ".join(f"{package} {version}" for package, version in results["versions"].items())
    return f"at commit {commits}, with {versions}."


def _measured_on(results: Results) -> str:
    ceilings = [
        f"{rate / 1e9:,.1f} GB/s for a copy"
        if name == BANDWIDTH
        else f"{rate / 1e9:,.0f} GFLOP/s in {name.partition('_')[0]}"
        for name, rate in results["ceilings"].items()
    ]
    lines = [
        f"Measured on {_device(results)}, {_source(results)}",
        f"Its ceilings are {', '.join(ceilings)}.",
    ]
    if seeds := sorted({row["seed"] for row in results["rows"] if "seed" in row}):
        lines.append(f"The seed of the random cases is {', '.join(map(str, seeds))}.")
    return "\n".join(lines)


def _kinds(files: Sequence[Results]) -> Iterator[tuple[Kind, list[list[Row]]]]:
    """Each kind of work that has any rows, with those of each file."""
    listed = {suite for kind in KINDS for suite in kind.suites}
    others = {row["suite"]: MISSING for each in files for row in each["rows"] if row["suite"] not in listed}
    for kind in (*KINDS, Kind("Other cases", "These suites are not built in.", others)):
        rows = [[x for suite in kind.suites for x in each["rows"] if x["suite"] == suite] for each in files]
        if any(rows):
            yield kind, rows


def _headline(files: Sequence[Results]) -> str:
    def mean(rows: Sequence[Row]) -> str:
        # A few shrunk cases belong to their suite, and must not weigh as much as a whole one.
        found = [each._replace(scale=1) for each in overview.comparisons(rows) if "jax" in each.speedups]
        suites = overview.by_suite(found).values()
        means = [statistics.geometric_mean(x.speedups["jax"] for x in suite) for suite in suites]
        return f"{statistics.geometric_mean(means):.1f}" if means else MISSING

    lines = [[kind.title, *map(mean, rows)] for kind, rows in _kinds(files)]
    return table(["Against plain JAX, with each suite counted once", *map(_device, files)], lines)


def _remarks(found: Sequence[overview.Comparison], rows: Sequence[Row]) -> str:
    remarks = list(overview.losses(found)) or ["There are no losses."]
    if failed := [f"`{row['case']}` ({way})" for row in rows for way in row["failed"]]:
        remarks.append(f"These failed, and have no figure: {', '.join(failed)}.")
    for suite in dict.fromkeys(row["suite"] for row in rows):
        if skipped := sorted(
            {way for row in rows if row["suite"] == suite for way in row.get("skipped", ())}
        ):
            names = ", ".join(f"`{way}`" for way in skipped)
            remarks.append(f"In `{suite}`, these baselines were skipped in some or all cases: {names}.")
    return "\n".join(f"- {remark}" for remark in remarks)


def _timed_sections(files: Sequence[Results]) -> Iterator[str]:
    for kind, rows_by_file in _kinds(files):
        yield from (f"## {kind.title}", kind.note)
        for results, rows in zip(files, rows_by_file):
            if rows:
                found = overview.comparisons(rows)
                yield from [f"On {_device(results)}:"] * (len(files) > 1)
                yield from (overview.timed_table(found, kind.suites), _remarks(found, rows))


def _compiled_section(results: Results) -> Iterator[str]:
    rows = [row for _, (own,) in _kinds([results]) for row in own]
    compiled = [row for row in rows if "compiled" in row]

    def line(suite: str) -> list[object]:
        own = [row for row in compiled if row["suite"] == suite]
        means = (traffic(own, name) for name in ("jaxops", "jax"))
        kernels = sum("triton" in (row["backend"] or "") for row in own)
        shown = (f"{statistics.geometric_mean(ratios):.2f}" if ratios else MISSING for ratios in means)
        return [f"`{suite}`", len(own), kernels, *shown]

    shares = [
        overview.Comparison(row["suite"], row["case"], {"jax": theirs / ours}, 0, None)
        for row in compiled
        for ours, theirs in zip(traffic([row], "jaxops"), traffic([row], "jax"))
    ]
    yield f"## Compiled for a GPU: the {results['device']}"
    yield (
        "These programs were compiled and not run, so the figures are not times. Each is the bytes that a "
        "program's kernels take and return, over the bytes of its inputs and results. Lower is better. In "
        "a loss, plain JAX moves that share of the bytes that jaxops does."
    )
    header = ["Suite", "Cases", "Of them on Triton", "jaxops", "Plain JAX"]
    yield table(header, list(map(line, dict.fromkeys(row["suite"] for row in compiled))))
    yield _remarks(shares, rows)
    yield f"Compiled {_source(results)}"


def read_folder(folder: pathlib.Path) -> list[Results]:
    return [read_results(path) for path in sorted(folder.glob("*.json"))]


def _measured(files: Sequence[Results]) -> list[Results]:
    return [results for results in files if results["mode"] == "measured"]


def page(files: Sequence[Results], plot: str) -> str:
    parts, measured = [_OPENING], _measured(files)
    parts += [_NO_GPU] * all(results["device"] == "cpu" for results in measured)
    if measured:
        parts += [_headline(measured), f"![The speed of each case over plain JAX's]({plot})"]
    parts += [_METHOD, *map(_measured_on, measured), *_timed_sections(measured)]
    parts += [part for each in files if each["mode"] == "compiled" for part in _compiled_section(each)]
    return "\n\n".join(parts) + "\n"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=pathlib.Path, default=RESULTS, metavar="DIR")
    parser.add_argument("--out", type=pathlib.Path, default=ROOT / "docs" / "performance.md", metavar="FILE")
    arguments = parser.parse_args(argv)
    try:
        if not (files := read_folder(arguments.results)):
            parser.error(f"no results in {arguments.results}; run python -m benchmarks first")
        plot = arguments.out.with_suffix(".png")
        arguments.out.write_text(page(files, plot.name), encoding="utf-8")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    measured = _measured(files)
    dots = [
        each._replace(suite=each.title + f" ({_device(results)})" * (len(measured) > 1), scale=1)
        for _, rows_by_file in _kinds(measured)
        for results, rows in zip(measured, rows_by_file)
        for each in overview.comparisons(rows)
    ]
    if dots:
        overview.plot(dots, plot)
    print(f"Wrote {arguments.out}")


if __name__ == "__main__":
    main()
