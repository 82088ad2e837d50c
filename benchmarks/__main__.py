"""Check and time jaxops beside plain JAX and other libraries, or only compile it for a named GPU."""

import argparse
import os
import pathlib
import shutil
import sys
from collections.abc import Sequence

import jax
from tqdm import tqdm

from benchmarks import cross_compile
from benchmarks.libraries import share_the_gpu
from benchmarks.results import RESULTS, ResultsFile, has_fault, new_row
from benchmarks.roofline import Ceilings
from benchmarks.runner import Runner
from benchmarks.selection import add_case_arguments, positive_count, positive_number, selected_cases
from benchmarks.tables import summary
from benchmarks.worker import Worker, WorkerFailed
from jaxops._core.devices import GPUS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add_case_arguments(parser)
    parser.add_argument("--list", action="store_true", help="print the chosen cases, and run nothing")
    parser.add_argument(
        "--compile-only", type=str.upper, choices=GPUS, help="compile for this GPU; needs none"
    )
    parser.add_argument(
        "--skip", nargs="+", default=[], metavar="BASELINE", help="leave these out, except as the oracle"
    )
    parser.add_argument("--rounds", type=positive_count, help="timed batches of each")
    parser.add_argument("--seconds", type=positive_number, help="after which one gets no more batches")
    parser.add_argument("--resume", action="store_true", help="leave out what already ran at this commit")
    parser.add_argument("--out", type=pathlib.Path, default=RESULTS, help="a folder, or a .json file")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    gpu = arguments.compile_only
    if gpu and not cross_compile.is_available():
        parser.error('--compile-only needs Linux and XLA\'s GPU compiler: pip install -e ".[test]"')
    try:
        cases = selected_cases(arguments)
        if arguments.list:
            print("\n".join(f"{case}  {case.description}" for case in cases))
            return 0
        results = ResultsFile(arguments.out, gpu)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    finished = results.finished(arguments.scale) if arguments.resume else set()
    left = [case for case in cases if str(case) not in finished]
    ceilings, rows = Ceilings(results.ceilings()), []
    with Worker(Runner, arguments) as worker, tqdm(left, unit="case") as progress:
        for case in progress:
            progress.set_postfix_str(str(case))
            try:
                row = worker.ask("row", str(case)) | ({} if gpu else ceilings.floor_fields(case))
            except WorkerFailed as error:
                row = new_row(case) | {"failed": {"case": str(error)}}
            rows.append(results.add(row, arguments.scale, ceilings.rates))
    print(f"\n{summary(rows)}\n\n{'Compiled, not run' if gpu else 'Measured'}: {results.path}")
    return int(any(map(has_fault, rows)))


if __name__ == "__main__":
    share_the_gpu()
    # With no GPU the CUDA plugin serves only to cross-compile, and starting it prints a traceback.
    if cross_compile.is_available() and not (jax.config.jax_platforms or shutil.which("nvidia-smi")):
        jax.config.update("jax_platforms", "cpu")
        os.environ["JAX_PLATFORMS"] = "cpu"  # for the worker
    sys.exit(main())
