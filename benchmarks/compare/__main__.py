"""Time jaxops from this checkout and from another, in turns, on this checkout's cases."""

import argparse
import pathlib
import sys
from collections.abc import Sequence

from benchmarks import ROOT
from benchmarks.case import Case
from benchmarks.compare.compiled import compiled_changes
from benchmarks.compare.side import Side
from benchmarks.compare.timed import summary, time_both
from benchmarks.libraries import on_gpu, share_the_gpu
from benchmarks.results import RESULTS
from benchmarks.selection import add_case_arguments, positive_count, positive_number, selected_cases
from benchmarks.timing import device_schedule
from benchmarks.worker import Worker, WorkerFailed

CPU_SECONDS = 0.5


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add("other", type=pathlib.Path, help="a checkout; with --compile-only it may be a results file")
    add_case_arguments(parser)
    add("--rounds", type=positive_count, default=5, help="timed batches of each")
    add("--seconds", type=positive_number, help="after which a checkout gets no more batches")
    add("--compile-only", type=str.upper, metavar="GPU", help="compare two results files, and run nothing")
    add("--results", type=pathlib.Path, metavar="FILE.json", help="for --compile-only: this checkout's file")
    return parser


def _compare_files(arguments: argparse.Namespace) -> str:
    this = RESULTS / f"{arguments.compile_only.lower()}-compiled.json"
    other = arguments.other / this.relative_to(ROOT) if arguments.other.is_dir() else arguments.other
    return compiled_changes(arguments.results or this, other, arguments.compile_only)


def _compare_times(cases: Sequence[Case], arguments: argparse.Namespace) -> int:
    schedule = device_schedule(arguments.rounds, arguments.seconds or (None if on_gpu() else CPU_SECONDS))
    changes, failures = [], []
    with Worker(Side, arguments) as this, Worker(Side, arguments, arguments.other) as other:
        workers = {"this": this, "other": other}
        for case in cases:
            workers = dict(reversed(workers.items()))  # so that neither always goes first
            try:
                changes.append(change := time_both(case, workers, schedule))
                print(f"{case}  call {change.call}  compiling {change.compiling}", flush=True)
            except WorkerFailed as error:
                failures.append(str(case))
                print(f"{case}  failed {error}", flush=True)
    if changes:
        print(f"\n{summary(changes)}")
    if failures:
        print(f"\nFailed: {', '.join(failures)}")
    return int(bool(failures))


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        if arguments.compile_only:
            print(_compare_files(arguments))
            return 0
        # Otherwise an installed jaxops would stand in for it, unnoticed.
        if not (arguments.other / "jaxops" / "__init__.py").exists():
            raise ValueError(f"{arguments.other} is not a checkout of jaxops")
        cases = selected_cases(arguments)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return _compare_times(cases, arguments)


if __name__ == "__main__":
    share_the_gpu()
    sys.exit(main())
