"""Makes a pytest-xdist run resumable, and ends a worker that hangs, so that xdist starts another."""

import faulthandler
import os
import pathlib
from collections.abc import Generator
from typing import Any

import pytest

from benchmarks.gpu_check.journal import Journal

STAGE = "tests"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=pathlib.Path, help="where outcomes are kept")
    parser.addoption("--again", action="store_true", help="run the tests in the journal too")
    parser.addoption("--test-seconds", type=float, help="the limit for one test")
    parser.addoption("--sample", type=int, help="run only about this many tests, evenly spread")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Worker(config) if hasattr(config, "workerinput") else _Controller(config))


class _Controller:
    def __init__(self, config: pytest.Config) -> None:
        self.journal = Journal(config.option.journal)
        # Read once: a restarted worker must collect the same tests as the others did.
        self.settled = [] if config.option.again else sorted(self.journal.settled(STAGE))

    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["settled"] = self.settled

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            # xdist reports a lost worker outside any phase of the test.
            status = report.outcome if report.when in ("setup", "call", "teardown") else "crashed"
            self.journal.record(STAGE, report.nodeid, status, report.duration, report.longreprtext)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.settled and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK


class _Worker:
    def __init__(self, config: Any) -> None:
        self.settled, self.option = set(config.workerinput["settled"]), config.option
        self.stderr = os.dup(2)  # pytest redirects the original while a test runs

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        step = max(len(items) // self.option.sample, 1) if self.option.sample else 1
        items[:] = [item for item in items[::step] if item.nodeid not in self.settled]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, Any, Any]:
        faulthandler.dump_traceback_later(self.option.test_seconds, exit=True, file=self.stderr)
        try:
            return (yield)
        finally:
            faulthandler.cancel_dump_traceback_later()

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        # After a fault on the device, every later test in this process would fail too.
        if call.excinfo and "CUDA_ERROR" in (message := call.excinfo.exconly()):
            os.write(self.stderr, f"{item.nodeid}: {message}\n".encode())
            os._exit(1)
