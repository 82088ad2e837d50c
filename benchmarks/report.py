"""Write docs/performance.md and its plot from the results files."""

import argparse
import json
import pathlib
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks import overview
from benchmarks.cpu import report as einsums
from benchmarks.results import RESULTS, ROOT, read_results
from benchmarks.roofline import BANDWIDTH
from benchmarks.tables import LOSS, MISSING, table, traffic

_INTRODUCTION = f"""# Performance

`python -m benchmarks.report` writes this page from [the results files](../benchmarks/results), which hold
every case. [Benchmarks](benchmarks.md) has the commands and the details of the method.

- A figure is how many times as fast jaxops is under `"auto"`: the geometric mean and, in brackets, the worst
  case. "Plain JAX" is the fastest of the spellings that were tried for each case.
- The libraries take turns on the same inputs, at full size, and each result is checked. The one-hot suite
  leaves out the slowest spellings in plain JAX, with `--skip dense by_hand ragged_dot`.
- `unsafe_matmul` is a logsumexp by one matmul of exponentials, which is wrong for widely spread scores.
- "Ceiling" is the share of the measured copy bandwidth or arithmetic rate that jaxops reaches, counting each
  input and result once. Whole programs count no arithmetic, and the rate for bfloat16 is XLA's own.
  "Compiling" is the time to trace and compile, over that of plain JAX.
- A loss is a case at under {LOSS} of another's speed, and all are listed. The hosts are shared, so one case's
  time can vary twofold between runs."""
_NO_GPU = "**No time on a GPU has been measured.** Its kernels have been interpreted and compiled, never run."


class Section(NamedTuple):
    parts: list[str]
    timed: Sequence[overview.Comparison] = ()
    device: str = "cpu"  # as the plot names it
    is_on_gpu: bool = False


def _source(results: dict[str, Any]) -> str:
    commits = dict.fromkeys(row.get("commit", results["commit"]) for row in results["rows"])
    versions = ", ".join(f"{package} {version}" for package, version in results["versions"].items())
    return f"Commit {', '.join(commits)}, with {versions}."


def _losses(found: Sequence[overview.Comparison]) -> str:
    return "\n".join(f"- Losses in {line}" for line in overview.losses(found)) or "No losses."


def _timed(
    title: str, method: str, found: Sequence[overview.Comparison], device: str, is_on_gpu: bool
) -> Section:
    return Section(
        [f"## {title}", method, overview.timed_table(found), _losses(found)], found, device, is_on_gpu
    )


def measured_section(results: dict[str, Any], name: str) -> Section:
    ceilings = ", ".join(
        f"copy {rate / 1e9:,.1f} GB/s"
        if name == BANDWIDTH
        else f"{name.partition('_')[0]} {rate / 1e9:,.0f} GFLOP/s"
        for name, rate in results["ceilings"].items()
    )
    failed = [f"`{row['case']}` ({way})" for row in results["rows"] for way in row["failed"]]
    method = f"`python -m benchmarks`. {_source(results)}\nCeilings: {ceilings}."
    method += f" Failed, and so not timed: {', '.join(failed)}." * bool(failed)
    title = f"Measured on {results.get('processor', results['device'])}, in {name}"
    device = results["device"]
    return _timed(title, method, overview.comparisons(results["rows"]), device, device != "cpu")


def einsum_section(path: pathlib.Path) -> Section:
    results = json.loads(path.read_text("utf-8"))
    machine, ceilings = results["machine"], results["ceilings"]
    method = (
        f"`python -m benchmarks.cpu --seed {results['seed']}`. {_source(results)}\n"
        f"Ceilings: copy {ceilings['bandwidth'] / 1e9:,.1f} GB/s, "
        f"float32 {ceilings['peak'] / 1e9:,.0f} GFLOP/s."
    )
    title = f"Dense einsum on {machine['cores']} cores of {machine['cpu']}, in {path.name}"
    return _timed(title, method, einsums.comparisons(results), machine["cpu"], False)


def compiled_section(results: dict[str, Any]) -> Section:
    device, rows = results["device"], results["rows"]

    def line(suite: str) -> list[object]:
        own = [row for row in rows if row["suite"] == suite]
        means = (traffic(own, name) for name in ("jaxops", "jax"))
        kernels = sum("triton" in (row["backend"] or "") for row in own)
        shown = (f"{statistics.geometric_mean(ratios):.2f}" if ratios else MISSING for ratios in means)
        return [suite, len(own), kernels, *shown]

    method = (
        f"`python -m benchmarks --compile-only {device}`. {_source(results)}\n"
        "These are not times, but the bytes that the programs move, over the least that they could."
    )
    header = ["Suite", "Cases", "On Triton", "jaxops", "Plain JAX"]
    lines = list(map(line, dict.fromkeys(row["suite"] for row in rows)))
    shares = [
        overview.Comparison(row["suite"], row["case"], {"jax": theirs / ours}, 0, None)
        for row in rows
        for ours, theirs in zip(traffic([row], "jaxops"), traffic([row], "jax"))
    ]
    return Section([f"## Compiled for the {device}, not run", method, table(header, lines), _losses(shares)])


def sections(folder: pathlib.Path) -> list[Section]:
    """Those of `python -m benchmarks.cpu` lie in a folder "cpu"."""
    dense = map(einsum_section, sorted(folder.glob("cpu/*.json")))
    files = {path.name: read_results(path) for path in sorted(folder.glob("*.json"))}
    others = [
        compiled_section(results) if results["mode"] == "compiled" else measured_section(results, name)
        for name, results in files.items()
    ]
    return sorted([*dense, *others], key=lambda section: (not section.is_on_gpu, not section.timed))


def page(found: Sequence[Section], plot: str) -> str:
    parts = [_INTRODUCTION]
    parts += [] if any(section.is_on_gpu for section in found) else [_NO_GPU]
    parts += [f"![The speed of each case over plain JAX's]({plot})"] * any(section.timed for section in found)
    return "\n\n".join([*parts, *(part for section in found for part in section.parts)]) + "\n"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=pathlib.Path, default=RESULTS, metavar="DIR")
    parser.add_argument("--out", type=pathlib.Path, default=ROOT / "docs" / "performance.md", metavar="FILE")
    arguments = parser.parse_args(argv)
    try:
        if not (found := sections(arguments.results)):
            parser.error(f"no results in {arguments.results}; run python -m benchmarks first")
        plot = arguments.out.with_suffix(".png")
        arguments.out.write_text(page(found, plot.name), encoding="utf-8")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    timed = [x._replace(suite=f"{x.suite} ({each.device})") for each in found for x in each.timed]
    if timed:
        overview.plot(timed, plot)
    print(f"Wrote {arguments.out}")


if __name__ == "__main__":
    main()
