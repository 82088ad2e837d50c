"""The stages, most valuable first, as lists of jobs."""

import argparse
import json
import math
import os
import shutil
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks.case import Case, total_bytes
from benchmarks.gpu_check.kernel_cases import KERNEL_CASES
from benchmarks.gpu_check.processes import Job

JOURNAL = "journal.jsonl"
STAGE_NAMES = ("tests", "deterministic", "large", "sanitizer", "benchmarks")
REPEATS = 20
PYTEST_JOB = "pytest"


class Sizes(NamedTuple):
    """The elements in each stage's largest array."""

    deterministic: int
    large: int
    sanitizer: int


# Far enough past 2^31 that a wrong tail shows in the norm of the error.
ON_GPU = Sizes(deterministic=1 << 25, large=(1 << 31) + (1 << 27), sanitizer=1 << 19)
REHEARSED = Sizes(deterministic=1 << 13, large=1 << 16, sanitizer=1 << 13)
REHEARSED_TESTS = 12
REHEARSED_BENCHMARKS = 4  # of each suite
REHEARSED_SCALE = 1e-4
REHEARSED_BYTES = 1 << 20  # of inputs; weights that do not shrink would take the interpreter many minutes


class Stage(NamedTuple):
    name: str
    jobs: Sequence[Job]
    workers: int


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
    return Stage("tests", [Job(PYTEST_JOB, command, float("inf"), _without_autotuning())], 1)


def _without_autotuning() -> dict[str, str]:
    return {"XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0"}


def _kernel_job(run: argparse.Namespace, name: str, elements: int, runs: int = 1) -> Job:
    command = check_command("check_kernel", name=name, elements=elements, runs=runs)
    return Job(name, command, run.timeout, _without_autotuning())


def _sanitized(job: Job) -> Job:
    tool = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    # XLA probes the driver with calls that are meant to fail.
    command = [tool, "--tool", "memcheck", "--error-exitcode", "1", "--report-api-errors", "no", *job.command]
    # Inside XLA's one large pool, no stray address would be out of bounds.
    return Job(
        job.name, command, 2 * job.seconds, {**job.environment, "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    )


def _benchmark_job(run: argparse.Namespace, case: Case) -> Job:
    selection = {"files": run.cases, "data": run.data, "scale": run.scale}
    command = check_command("check_benchmark", name=str(case), out=run.out, seconds=run.timeout, **selection)
    # It keeps its own time, leaving out the wait for its turn. This limit is for when that fails.
    return Job(str(case), command, run.timeout * (run.workers + 2))


def stages(run: argparse.Namespace, cases: Sequence[Case]) -> list[Stage]:
    """`run` holds the command line's arguments. Each suite of `cases` is a stage of its own."""
    sizes = REHEARSED if run.rehearse else ON_GPU
    kernels = [name for name in KERNEL_CASES if run.filter in name]
    repeatable = [name for name in kernels if KERNEL_CASES[name].deterministic]
    small = [_kernel_job(run, name, sizes.sanitizer) for name in kernels]
    suites: dict[str, list[Job]] = {}
    for case in cases:
        if run.rehearse and total_bytes(case.types) > REHEARSED_BYTES:
            continue
        suites.setdefault(f"benchmarks:{case.suite}", []).append(_benchmark_job(run, case))
    if run.rehearse:
        suites = {name: jobs[:: math.ceil(len(jobs) / REHEARSED_BENCHMARKS)] for name, jobs in suites.items()}
    return [
        _tests(run),
        Stage(
            "deterministic",
            [_kernel_job(run, name, sizes.deterministic, REPEATS) for name in repeatable],
            run.workers,
        ),
        # Each fills much of the device's memory.
        Stage("large", [_kernel_job(run, name, sizes.large) for name in kernels], 1),
        # In a rehearsal the interpreter checks every address in the sanitizer's place.
        Stage("sanitizer", small if run.rehearse else list(map(_sanitized, small)), run.workers),
        *(Stage(name, jobs, run.workers) for name, jobs in suites.items()),
    ]
