"""Check jaxops on a real GPU, in resumable stages: tests, repeatability, size, memory accesses, speed."""

import argparse
import collections
import os
import pathlib
import signal
import sys
from collections.abc import Sequence

import jax
from tqdm import tqdm

from benchmarks.case import Case, Setting
from benchmarks.gpu_check.journal import GOOD, Journal, source_fingerprint
from benchmarks.gpu_check.processes import Job, run_jobs
from benchmarks.gpu_check.stages import (
    JOURNAL,
    PYTEST_JOB,
    REHEARSED_SCALE,
    STAGE_NAMES,
    Stage,
    check_command,
    stages,
)
from benchmarks.libraries import share_the_gpu
from benchmarks.results import ROOT, read_results
from benchmarks.selection import add_selection_arguments, available_cases, positive_count
from benchmarks.tables import summary, table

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
    workers = max(min((os.cpu_count() or 1) // 2, 8), 1)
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
    run.cases = [path.resolve() for path in run.cases or sorted(data.glob("*.jsonl"))]


def _chosen_cases(run: argparse.Namespace) -> list[Case]:
    cases = available_cases(run.cases, Setting(run.scale, run.data))
    known = dict.fromkeys(case.suite for case in cases)
    for suite in (suite for suite in run.suite if suite not in known):
        raise ValueError(f'there is no suite "{suite}"; there are: {", ".join(known)}')
    return [case for case in cases if case.suite in (run.suite or known) and run.filter in case.name]


def _run_stage(stage: Stage, journal: Journal, run: argparse.Namespace) -> int:
    """Returns the number of jobs that the stage's time did not reach."""
    # The pytest job resumes by itself, a test at a time.
    settled = set() if run.again else journal.settled(stage.name) - {PYTEST_JOB}
    jobs = [job for job in stage.jobs if job.name not in settled]
    with tqdm(total=len(jobs), desc=stage.name, unit="job") as progress:
        for job, status, seconds, output in run_jobs(jobs, stage.workers, run.stage_seconds):
            journal.record(stage.name, job.name, status, seconds, output)
            if status not in GOOD:
                progress.write(f"{stage.name}: {job.name} {status}\n{output[-1500:]}")
            progress.update()
        return len(jobs) - progress.n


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
    print(table(["stage", "passed", "skipped", "failed", "jobs left", "on older source"], lines))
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
            if stage.jobs and stage.name.partition(":")[0] in (run.stage or STAGE_NAMES)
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
    if any(name.startswith("benchmarks") for name in unreached):
        for path in run.out.glob("*.json"):
            print(f"\n{summary(read_results(path)['rows'])}")
    return _print_summary(journal, unreached)
