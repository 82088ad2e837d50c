"""What the worker of `python -m benchmarks` does for each case."""

import argparse
import gc

from benchmarks.compiled import compiled_row
from benchmarks.measure import Measurement
from benchmarks.results import Row
from benchmarks.selection import selected_cases
from benchmarks.timing import device_schedule


class Runner:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._cases = {str(case): case for case in selected_cases(arguments)}

    def row(self, name: str) -> Row:
        gc.collect()  # a failure's traceback may hold the last case's arrays
        given, whole = self._arguments, self._cases[name]
        case = whole.without(given.skip)
        with case.enabling_dtypes():
            if given.compile_only:
                row = compiled_row(case, given.compile_only)
            else:
                row = Measurement(case).run(device_schedule(given.rounds, given.seconds))
        if skipped := [name for name in whole.baselines if name not in case.baselines]:
            row["skipped"] = skipped
        return row
