"""The stages, most valuable first, and the jobs that run their cases."""

import argparse
import collections
import dataclasses
import functools
import itertools
import json
import math
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from benchmarks.case import Case, total_bytes
from benchmarks.gpu_check.journal import JOURNAL
from benchmarks.gpu_check.kernel_cases import KERNEL_CASES
from benchmarks.gpu_check.processes import Job

STAGE_NAMES = ("tests", "deterministic", "large", "sanitizer", "benchmarks", "cores")
PYTEST_JOB = "pytest"


class Sizes(NamedTuple):
    """The elements in each stage's largest array, and the runs that must agree bit for bit."""

    deterministic: int
    large: int
    sanitizer: int
    repeats: int


# Far enough past 2^31 that a wrong tail shows in the norm of the error.
ON_GPU = Sizes(deterministic=1 << 25, large=(1 << 31) + (1 << 27), sanitizer=1 << 19, repeats=20)
REHEARSED = Sizes(deterministic=1 << 13, large=1 << 16, sanitizer=1 << 13, repeats=3)
REHEARSED_TESTS = 12
REHEARSED_BENCHMARKS = 4  # of each suite
REHEARSED_SCALE = 1e-4
REHEARSED_BYTES = 1 << 20  # of inputs; weights that do not shrink would take the interpreter many minutes


class Stage(NamedTuple):
    name: str
    cases: Sequence[str]
    # The job for a batch of cases.
    job: Callable[[Sequence[str]], Job]
    # Work for all the cases that starts beside the first batches.
    opening: Callable[[Sequence[str]], Job] | None = None
    largest_batch: int = 16


def check_command(check: str, **parameters: Any) -> list[str]:
    return [sys.executable, "-m", "benchmarks.gpu_check.checks", check, json.dumps(parameters, default=str)]


def _tests(run: argparse.Namespace) -> Stage:
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "values",
        "-p",
        "benchmarks.gpu_check.pytest_plugin",
    ]
    command += [f"--numprocesses={run.workers}", "--max-worker-restart=100", "--tb=short"]
    command += [f"--journal={run.out / JOURNAL}", f"--test-seconds={run.timeout}", "-k", run.filter]
    command += ["--again"] * run.again + [f"--sample={REHEARSED_TESTS}"] * run.rehearse
    # Autotuning takes most of the time that XLA needs for a small test.
    job = Job(PYTEST_JOB, command, float("inf"), _without_autotuning())
    return Stage("tests", [PYTEST_JOB], lambda _: job)


def _without_autotuning() -> dict[str, str]:
    return {"XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0"}


def _batch_job(run: argparse.Namespace, stage: str, check: str, names: Sequence[str], **more: Any) -> Job:
    command = check_command(check, names=names, stage=stage, out=run.out, seconds=run.timeout, **more)
    # It times each case itself, leaving out the wait for the device.
    return Job(" ".join(names), command, float("inf"))


def _sanitized(job: Job) -> Job:
    tool = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    # XLA probes the driver with calls that are meant to fail.
    command = [tool, "--tool", "memcheck", "--error-exitcode", "1", "--report-api-errors", "no", *job.command]
    # Inside XLA's one large pool, no stray address would be out of bounds.
    return Job(job.name, command, job.seconds, {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"})


def _kernel_stages(run: argparse.Namespace) -> list[Stage]:
    sizes = REHEARSED if run.rehearse else ON_GPU
    kernels = [name for name in KERNEL_CASES if run.filter in name]
    repeatable = [name for name in kernels if KERNEL_CASES[name].deterministic]

    def job(stage: str, names: Sequence[str], runs: int = 1, alone: bool = False, **more: bool) -> Job:
        elements = getattr(sizes, stage)
        return _batch_job(
            run, stage, "check_kernels", names, elements=elements, runs=runs, alone=alone, **more
        )

    def sanitized(names: Sequence[str]) -> Job:
        # The sanitizer gives its verdict as the process ends, so only the exit status can pass a case.
        checked = job("sanitizer", names, records_passes=False)
        # In a rehearsal the interpreter checks every address in its place.
        return checked if run.rehearse else _sanitized(checked)

    return [
        Stage("deterministic", repeatable, functools.partial(job, "deterministic", runs=sizes.repeats)),
        # Each fills much of the device's memory.
        Stage("large", kernels, functools.partial(job, "large", alone=True), largest_batch=2),
        Stage("sanitizer", kernels, sanitized, largest_batch=1),
    ]


def _each_kind_first(cases: Sequence[Case]) -> list[Case]:
    """Cases whose names begin with one word are of one kind, at other sizes or on other data."""
    counters: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
    return sorted(cases, key=lambda case: next(counters[case.name.partition("_")[0]]))


def _in_turns(cases: Sequence[Case], rehearse: bool) -> list[Case]:
    """A case of each suite in turn, so that a stage which runs out of time has some of them all."""
    suites: dict[str, list[Case]] = {}
    for case in (case for case in cases if not rehearse or total_bytes(case.types) <= REHEARSED_BYTES):
        suites.setdefault(case.suite, []).append(case)
    kept = (
        _each_kind_first(each[:: math.ceil(len(each) / REHEARSED_BENCHMARKS) if rehearse else 1])
        for each in suites.values()
    )
    return [case for turn in itertools.zip_longest(*kept) for case in turn if case]


def _benchmarks(run: argparse.Namespace, cases: Sequence[Case]) -> Stage:
    selection = {"files": run.cases, "data": run.data, "scale": run.scale}
    cache = {
        "JAX_COMPILATION_CACHE_DIR": os.environ.get("JAX_COMPILATION_CACHE_DIR", str(run.out / "compiled")),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def job(check: str, names: Sequence[str]) -> Job:
        job = _batch_job(run, "benchmarks", check, names, selection=selection)
        return dataclasses.replace(job, environment=cache)

    def autotuning(names: Sequence[str]) -> Job:
        # All the others wait for it.
        return dataclasses.replace(job("autotune_baselines", names), seconds=run.stage_seconds / 2)

    names = list(map(str, _in_turns(cases, run.rehearse)))
    return Stage("benchmarks", names, functools.partial(job, "check_benchmarks"), autotuning)


def _cores(run: argparse.Namespace) -> Stage:
    """A machine with a GPU has many cores, on which to see how the CPU kernels scale."""
    command = [sys.executable, "-m", "benchmarks.scaling", str(run.out / "scaling.txt")]
    job = Job("scaling", command + ["--cores", "1"] * run.rehearse, 2 * run.timeout, {"JAX_PLATFORMS": "cpu"})
    return Stage("cores", [job.name] * (run.filter in job.name), lambda _: job)


def stages(run: argparse.Namespace, cases: Sequence[Case]) -> list[Stage]:
    """`run` holds the command line's arguments."""
    return [_tests(run), *_kernel_stages(run), _benchmarks(run, cases), _cores(run)]
