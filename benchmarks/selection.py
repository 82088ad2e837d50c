"""The command-line arguments that choose cases, shared by every command that runs them."""

import argparse
import collections
import pathlib

from benchmarks.case import Case, Setting
from benchmarks.case_file import read_cases
from benchmarks.libraries import on_gpu
from benchmarks.workloads import built_in_cases


def positive_count(text: str) -> int:
    if (count := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return count


def positive_number(text: str) -> float:
    if not (value := float(text)) > 0:
        raise argparse.ArgumentTypeError(f"must be over 0, not {text}")
    return value


def share(text: str) -> float:
    if not 0 < (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"must be over 0 and at most 1, not {text}")
    return value


def folder(text: str) -> pathlib.Path:
    if not (path := pathlib.Path(text)).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return path


def add_selection_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cases", type=pathlib.Path, action="extend", nargs="+", default=[], metavar="FILE.jsonl",
        help="einsum cases, one a line; the suite is named after the file",
    )  # fmt: skip
    parser.add_argument("--data", type=folder, metavar="DIR", help="the data sets that some suites read")
    parser.add_argument("--suite", action="extend", nargs="+", default=[], help="run only these suites")
    parser.add_argument("--filter", default="", metavar="TEXT", help="run only cases whose name holds this")
    parser.add_argument("--scale", type=share, default=1.0, help="shrink arrays to this share of their size")


def add_case_arguments(parser: argparse.ArgumentParser) -> None:
    """All that `selected_cases` reads."""
    add_selection_arguments(parser)
    parser.add_argument("--exclude", nargs="+", default=[], metavar="TEXT", help="the opposite of --filter")
    parser.add_argument("--seed", type=int, default=0, help="draws the random contractions and the networks")
    parser.add_argument("--count", type=positive_count, default=Setting.count, help="of random contractions")


def available_cases(files: list[pathlib.Path], setting: Setting) -> list[Case]:
    cases = [*built_in_cases(setting), *(case for path in files for case in read_cases(path, setting.scale))]
    for name, count in collections.Counter(map(str, cases)).items():
        if count > 1:
            raise ValueError(f"two cases are named {name}; rename a file or a case")
    return cases


def selected_cases(arguments: argparse.Namespace) -> list[Case]:
    """Without --suite, the suites of the --cases files, or else all the built-in ones."""
    seed = None if arguments.compile_only or on_gpu() else arguments.seed
    cases = available_cases(arguments.cases, Setting(arguments.scale, arguments.data, seed, arguments.count))
    known = list(dict.fromkeys(case.suite for case in cases))
    suites = arguments.suite or [path.stem for path in arguments.cases] or known
    for suite in (suite for suite in suites if suite not in known):
        raise ValueError(f'there is no suite "{suite}"; there are: {", ".join(known)}')
    chosen = [case for case in cases if case.suite in suites and arguments.filter in case.name]
    if not chosen:
        raise ValueError(f'no case of {", ".join(suites)} has "{arguments.filter}" in its name; try --list')
    if kept := [case for case in chosen if not any(text in case.name for text in arguments.exclude)]:
        return kept
    raise ValueError("--exclude leaves no case; try --list")
