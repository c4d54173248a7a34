"""Attaches the reports that a test produces to pytest's own, which xdist and JUnit read."""

import base64
import pickle
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace

import pytest

from shardcheck import api
from shardcheck.data.finding import Location
from shardcheck.errors import BadInput, InternalError
from shardcheck.report import summary
from shardcheck.report.model import Report

_ATTACHMENT = "shardcheck_runs"
_PENDING = pytest.StashKey[list[Report]]()


@dataclass(frozen=True)
class Run:
    test: str
    location: Location
    report: Report

    @property
    def titled(self) -> Report:
        is_named = self.report.title not in ("", "scenario")
        title = f"{self.test} ({self.report.title})" if is_named else self.test
        return replace(self.report, title=title)


def attached_to(report: pytest.TestReport) -> list[Run]:
    text = getattr(report, _ATTACHMENT, None)
    return pickle.loads(base64.b64decode(text)) if text else []


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    observe = item.stash.setdefault(_PENDING, []).append
    api.observers.append(observe)
    try:
        return (yield)
    finally:
        api.observers.remove(observe)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    pending = item.stash.get(_PENDING, [])
    if call.excinfo and isinstance(error := call.excinfo.value, BadInput | InternalError):
        # Or else the files of the whole run would show only what passed.
        pending.append(Report("", "", (), world_size=0, doubts=(str(error),)))
    location = Location(str(item.path), (item.location[1] or 0) + 1)
    runs = [Run(item.nodeid, location, each) for each in pending]
    pending.clear()
    item.user_properties.extend(pair for run in runs for pair in _junit_properties(run.report))
    report = yield
    if runs:
        # Text, because other plugins write pytest's reports as JSON.
        setattr(report, _ATTACHMENT, base64.b64encode(pickle.dumps(runs)).decode())
    return report


def _junit_properties(report: Report) -> Iterator[tuple[str, str]]:
    yield "shardcheck.verdict", report.verdict
    yield "shardcheck.setup", summary.setup(report)
    for finding in report.findings:
        label = f"{finding.severity} {finding.cause or finding.check}"
        yield "shardcheck.finding", f"{label}: {finding.message}\nFix: {finding.fix}"
    for doubt in report.doubts:
        yield "shardcheck.doubt", doubt
