"""The TCCG benchmark of Springer and Bientinesi (arXiv:1607.00145), where the data folder holds it."""

import dataclasses
from collections.abc import Iterator

from benchmarks.case import Case, Setting
from benchmarks.case_file import read_cases

FILE = "tccg.jsonl"
# The benchmark's numbers for its contractions, which are their lines in the file, by what limits them.
SUITES = {
    "tccg_bandwidth": [*range(1, 12), *range(31, 49)],
    "tccg_mixed": range(13, 20),
    "tccg_compute": [12, *range(20, 31)],
}


def cases(setting: Setting) -> Iterator[Case]:
    if setting.data and (path := setting.data / FILE).exists():
        numbered = list(enumerate(read_cases(path, setting.scale), 1))
        for suite, numbers in SUITES.items():
            yield from (dataclasses.replace(case, suite=suite) for at, case in numbered if at in numbers)
