"""A pytest plugin for runs that may be cut short: a failure is printed, and each result noted, as
it comes. A test that hangs or ruins the GPU's context ends its process, which xdist replaces."""

import faulthandler
import os
import sys
from collections import Counter
from collections.abc import Generator
from pathlib import Path

import pytest

from benchmarks.gpu.records import Records

# Each new shape and layout compiles kernels anew, and time may not suffice for all of them.
FIRST, LAST = (
    ("matches_float64", "test_golden", "test_replay", "test_on_gpu", "half_precision"),
    "test_properties",
)
FAULTS = "illegal memory access", "misaligned address", "launch failure", "illegal instruction"
FAULTS += "device-side assert", "operation not permitted when stream is capturing"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--records", type=Path, help="the folder in which results are noted")
    parser.addoption("--seconds-each", type=float, default=100, help="the limit on one test")


class Reporter:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.records = config, Records(config.getoption("--records"))
        self.counts, self.collected = Counter[str](), 0
        self.failures: list[str] = []
        self.log = os.dup(sys.stderr.fileno())  # pytest captures the original

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items.sort(key=lambda item: ([w not in item.nodeid for w in FIRST], LAST in item.nodeid))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.collected = len(session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self.collected = len(ids)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        seconds = self.config.getoption("--seconds-each")
        faulthandler.dump_traceback_later(seconds, exit=True, file=self.log)
        try:
            return (yield)
        finally:
            faulthandler.cancel_dump_traceback_later()

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if hasattr(self.config, "workerinput"):  # xdist has passed the report on
            if report.failed and any(fault in report.longreprtext for fault in FAULTS):
                os._exit(1)
            return
        if report.failed and report.nodeid not in self.failures:
            os.write(self.log, f"\nFAILED {report.nodeid}\n{report.longreprtext}\n".encode())
            self.failures.append(report.nodeid)
        elif not report.failed and (report.when == "call" or report.skipped):
            self.counts[report.outcome] += 1
        left = max(0, self.collected - self.counts.total() - len(self.failures))
        counts = {**self.counts, "failed": len(self.failures), "not reached": left}
        self.records.write("tests", counts=counts, failures=self.failures)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.pytest_runtest_logreport(report)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Reporter(config))
