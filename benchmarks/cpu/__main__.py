"""Time jaxops.einsum on the CPU beside jnp.einsum, and TBLIS, NumPy and PyTorch where installed."""

import argparse
import importlib.metadata
import json
import pathlib
from collections.abc import Sequence
from typing import Any

import jax

from benchmarks import overview
from benchmarks.cpu import ceilings, report, workloads
from benchmarks.cpu.contenders import PEERS, installed_peers
from benchmarks.cpu.measure import measure
from benchmarks.results import commit, significant, write_atomically
from benchmarks.selection import positive_count
from jaxops._backends.llvm.toolchain import processor

SUITES = {
    "einsum": lambda given: workloads.built_in(),
    "random": lambda given: workloads.random_pairs(given.seed, given.count),
    "networks": lambda given: workloads.networks(given.seed),
    "small_network": lambda given: workloads.small_network(given.seed),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    add = parser.add_argument
    add(
        "out",
        type=pathlib.Path,
        metavar="FILE.json",
        help="the results; cases that it holds are not run again",
    )
    add("--suite", nargs="*", choices=SUITES, help="by default all of them, or none with --cases")
    add("--cases", type=pathlib.Path, metavar="FILE.jsonl", help="a suite of float32 cases, one a line")
    add("--filter", default="", metavar="TEXT", help="run only cases whose name holds this")
    add("--peers", nargs="*", choices=PEERS, default=installed_peers())
    add("--backend", choices=("auto", "llvm"), default="auto")
    add("--seed", type=int, default=0, help="draws the random contractions and the networks")
    add("--count", type=positive_count, default=200, help="of random contractions")
    add("--rounds", type=positive_count, default=3)
    return parser


def _new_results(given: argparse.Namespace) -> dict[str, Any]:
    packages = ("jax", "llvmlite", *(PEERS[name] for name in given.peers))
    return {
        "machine": {"cpu": processor().model, "vectors": processor().vectors.name, "cores": ceilings.cores()},
        "versions": {package: importlib.metadata.version(package) for package in packages},
        "commit": commit(),
        "seed": given.seed,
        "ceilings": {"bandwidth": 0, "peak": 0},
        "rows": [],
    }


def main(arguments: Sequence[str] | None = None) -> None:
    given = _parser().parse_args(arguments)
    named = given.suite if given.suite is not None else [] if given.cases else SUITES
    suites = {name: SUITES[name](given) for name in named}
    if given.cases:
        suites[given.cases.stem] = workloads.from_file(given.cases)
    results = json.loads(given.out.read_text()) if given.out.exists() else _new_results(given)
    # Other work on the machine only ever lowers a ceiling, so a run that is taken up again keeps the best.
    for name, rate in (("bandwidth", ceilings.copy_bandwidth()), ("peak", ceilings.float32_peak())):
        results["ceilings"][name] = max(results["ceilings"][name], significant(rate))
    for suite, cases in suites.items():
        for case in cases:
            is_done = any((row["suite"], row["name"]) == (suite, case.name) for row in results["rows"])
            if given.filter in case.name and not is_done:
                with jax.enable_x64(case.dtype == "float64"), jax.default_device(jax.devices("cpu")[0]):
                    row = measure(case, given.peers, given.rounds, given.backend)
                results["rows"].append({"suite": suite} | row)
                print(*report.case_line(row, results["ceilings"]), sep="  ", flush=True)
                write_atomically(given.out, results)  # an interrupted run can be taken up
    print(overview.timed_table(report.comparisons(results)))


if __name__ == "__main__":
    main()
