"""Check jaxops on a real GPU, in resumable stages: tests, repeatability, size, memory accesses, speed."""

import argparse
import collections
import dataclasses
import math
import os
import pathlib
import signal
import sys
import time
from collections.abc import Mapping, Sequence

import jax
from tqdm import tqdm

from benchmarks import ROOT
from benchmarks.case import Case, Setting
from benchmarks.gpu_check.journal import GOOD, JOURNAL, Journal, Outcome, source_fingerprint
from benchmarks.gpu_check.processes import Finished, Job, run_jobs
from benchmarks.gpu_check.stages import (
    PYTEST_JOB,
    REHEARSED_SCALE,
    STAGE_NAMES,
    Stage,
    check_command,
    stages,
)
from benchmarks.libraries import share_the_gpu
from benchmarks.results import read_results
from benchmarks.selection import add_selection_arguments, available_cases, positive_count
from benchmarks.tables import summary, table
from benchmarks.workloads import tccg

CARRY = ROOT / "carry"
FAILED, UNFINISHED = 1, 3


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--stage", action="extend", nargs="+", choices=STAGE_NAMES, help="run only these")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, small, with kernels interpreted")
    parser.add_argument("--out", type=pathlib.Path, metavar="DIR", help="by default, carry/gpu_check")
    parser.add_argument("--again", action="store_true", help="repeat what the journal already holds")
    parser.add_argument("--stage-seconds", type=positive_count, default=450, help="the limit for a stage")
    parser.add_argument(
        "--timeout", type=positive_count, default=120, help="the seconds that a case may take"
    )
    workers = min(os.cpu_count() or 1, 16)
    parser.add_argument("--workers", type=positive_count, default=workers, help="processes at once")
    add_selection_arguments(parser)
    parser.set_defaults(scale=None)
    return parser


def _complete(run: argparse.Namespace) -> None:
    """Fill in the defaults that depend on other arguments. Paths are made absolute for the jobs."""
    run.out = (run.out or CARRY / ("rehearsal" if run.rehearse else "gpu_check")).resolve()
    run.scale = run.scale or (REHEARSED_SCALE if run.rehearse else 1.0)
    data = run.data or CARRY / "data"
    run.data = data.resolve() if data.is_dir() else None
    found = (path for path in sorted(data.glob("*.jsonl")) if path.name != tccg.FILE)
    run.cases = [path.resolve() for path in run.cases or found]


def _chosen_cases(run: argparse.Namespace) -> list[Case]:
    cases = available_cases(run.cases, Setting(run.scale, run.data))
    known = dict.fromkeys(case.suite for case in cases)
    for suite in (suite for suite in run.suite if suite not in known):
        raise ValueError(f'there is no suite "{suite}"; there are: {", ".join(known)}')
    return [case for case in cases if case.suite in (run.suite or known) and run.filter in case.name]


def _batches(stage: Stage, cases: Sequence[str], workers: int) -> list[Sequence[str]]:
    """Dealt out in turn, since neighbouring cases take about as long."""
    count = min(max(workers, math.ceil(len(cases) / stage.largest_batch)), len(cases))
    return [cases[first::count] for first in range(count)]


def _run_stage(stage: Stage, journal: Journal, run: argparse.Namespace) -> int:
    """Returns the number of cases that the stage's time did not reach."""
    # The pytest job resumes by itself, a test at a time.
    settled = set() if run.again else journal.settled(stage.name) - {PYTEST_JOB}
    left = [name for name in stage.cases if name not in settled]
    deadline, batches = time.monotonic() + run.stage_seconds, _batches(stage, left, run.workers)
    opening = [dataclasses.replace(stage.opening(left), name="")] if stage.opening and left else []
    with tqdm(total=len(left), desc=stage.name, unit="case") as progress:
        while batches and time.monotonic() < deadline:
            jobs, start = (
                {job.name: (job, batch) for batch in batches for job in [stage.job(batch)]},
                len(journal),
            )
            waiting, batches = [*opening, *(job for job, _ in jobs.values())], []
            for done in run_jobs(waiting, run.workers + len(opening), deadline - time.monotonic()):
                if done.job.name not in jobs:
                    continue
                batch, reached = jobs[done.job.name][1], journal.outcomes(stage.name, start)
                batches += _follow_up(stage, journal, batch, reached, done)
                for outcome in journal.outcomes(stage.name, start).values():
                    if outcome.name in batch and outcome.status not in GOOD:
                        progress.write(f"{outcome.name} {outcome.status}\n{outcome.detail[-1500:]}")
                progress.update(len(batch))
            reached, opening = journal.outcomes(stage.name, start), []
            left = [name for name in left if name not in reached]
    return len(left)


def _follow_up(
    stage: Stage, journal: Journal, batch: Sequence[str], reached: Mapping[str, Outcome], done: Finished
) -> list[Sequence[str]]:
    """The batches that take over from one that has ended, so that a crash is laid on the right case."""
    unreached = [name for name in batch if name not in reached]
    if len(batch) == 1 and unreached:
        journal.record(stage.name, batch[0], done.status, done.seconds, done.output)
        return []
    return [[name] for name in unreached]


def _print_summary(journal: Journal, unreached: dict[str, int]) -> int:
    """Returns the exit status."""
    lines, failures = [], []
    for stage, left in unreached.items():
        outcomes = list(journal.outcomes(stage).values())
        bad = [outcome for outcome in outcomes if outcome.status not in GOOD]
        counts = collections.Counter(outcome.status for outcome in outcomes if outcome.name != PYTEST_JOB)
        stale = sum(outcome.source != source_fingerprint() for outcome in outcomes)
        lines.append([stage, counts["passed"], counts["skipped"], len(bad), left, stale])
        failures += [f"{stage}: {outcome.name} {outcome.status}" for outcome in bad]
    print(*failures[:40], sep="\n")
    print(table(["stage", "passed", "skipped", "failed", "left", "on older source"], lines))
    print(f"\nDetails: {journal.path}" + "\nRun the same command again to go on." * any(unreached.values()))
    return FAILED if failures else UNFINISHED if any(unreached.values()) else 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    run = parser.parse_args(argv)
    _complete(run)
    # The device is for the jobs. This process only lists them.
    jax.config.update("jax_platforms", "cpu")
    share_the_gpu()
    if run.rehearse:
        os.environ["JAX_PLATFORMS"] = "cpu"
    try:
        chosen = [
            stage
            for stage in stages(run, _chosen_cases(run))
            if stage.cases and stage.name in (run.stage or STAGE_NAMES)
        ]
        run.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not chosen:
        parser.error(f'no case of those stages has "{run.filter}" in its name')
    os.chdir(ROOT)
    # Unwind, so that the running jobs are ended too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(UNFINISHED))

    probe = Job("machine", check_command("check_machine", rehearse=run.rehearse), run.timeout)
    (machine,) = run_jobs([probe], 1, float("inf"))
    print(machine.output.strip())
    if machine.status not in GOOD:
        return FAILED
    journal = Journal(run.out / JOURNAL)
    # Or a rehearsal's passes would be taken for the GPU's.
    mode, other = ("rehearsal", "gpu") if run.rehearse else ("gpu", "rehearsal")
    if other in journal.outcomes("machine"):
        parser.error(f"{run.out} holds a {other} run; change --out")
    journal.record("machine", mode, machine.status, machine.seconds, machine.output)

    unreached = {stage.name: _run_stage(stage, journal, run) for stage in chosen}
    if "benchmarks" in unreached:
        for path in run.out.glob("*.json"):
            print(f"\n{summary(read_results(path)['rows'])}")
    return _print_summary(journal, unreached)
