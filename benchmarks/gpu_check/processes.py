"""Run jobs in processes of their own, several at once, so that a hang or a crash costs one job."""

import collections
import contextlib
import dataclasses
import os
import pathlib
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

# What faulthandler prints when it ends a process that has overrun its own limit.
_WATCHDOG = "Timeout ("


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    command: Sequence[str]
    seconds: float
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)


class Finished(NamedTuple):
    job: Job
    status: str
    seconds: float
    output: str


class _Running:
    def __init__(self, job: Job, log: pathlib.Path) -> None:
        self.job, self.log, self.started = job, log, time.monotonic()
        with log.open("wb") as file:
            # A session of its own, so that its children can be ended with it.
            self.process = subprocess.Popen(
                job.command,
                env={**os.environ, **job.environment},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def end(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        # A process that is stuck in the driver may outlast even that.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(10)

    def finished(self) -> Finished | None:
        code, seconds = self.process.poll(), time.monotonic() - self.started
        if code is None and seconds < self.job.seconds:
            return None
        self.end()
        output = self.log.read_text(errors="replace")
        if code is None or (code and _WATCHDOG in output):
            return Finished(self.job, "timed out", seconds, output)
        status = "passed" if code == 0 else "failed" if code > 0 else "crashed"
        return Finished(self.job, status, seconds, output)


def run_jobs(jobs: Sequence[Job], workers: int, seconds: float) -> Iterator[Finished]:
    """Yields each job as it ends. Those unfinished after `seconds` are ended, and not yielded."""
    waiting, deadline = collections.deque(jobs), time.monotonic() + seconds
    running: list[_Running] = []
    with tempfile.TemporaryDirectory() as logs:
        try:
            while (waiting or running) and time.monotonic() < deadline:
                while waiting and len(running) < workers:
                    job = waiting.popleft()
                    try:
                        running.append(_Running(job, pathlib.Path(logs, str(len(waiting)))))
                    except OSError as error:
                        yield Finished(job, "failed", 0, str(error))
                time.sleep(0.05)
                for each in list(running):
                    if finished := each.finished():
                        running.remove(each)
                        yield finished
        finally:
            for each in running:
                each.end()
