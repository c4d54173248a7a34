"""Gathers the shardcheck reports of all tests into a summary, annotations and report files.

The hooks of this module attach each report to pytest's own `TestReport`, which xdist carries from
its workers to the controller. `SessionReport` reads them from there.
"""

import base64
import json
import pickle
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest

from shardcheck import api
from shardcheck.data.finding import Location
from shardcheck.errors import BadInput, InternalError
from shardcheck.pytest_plugin.baselines import UnusedBaselines
from shardcheck.report import annotations, files, summary
from shardcheck.report.model import SCHEMA, Report

FORMATS = ("json", "markdown", "html")

_ATTACHMENT = "shardcheck_runs"
_PENDING = pytest.StashKey[list[Report]]()
"""The reports that a test has made since its last phase (setup, call or teardown) ended."""


@dataclass(frozen=True)
class ReportInTest:
    """The report of one shardcheck run, and the test that made it."""

    test: str
    location: Location
    report: Report

    @property
    def titled(self) -> Report:
        """The report, with the test's id in its title."""
        is_named = self.report.title not in ("", "scenario")
        title = f"{self.test} ({self.report.title})" if is_named else self.test
        return replace(self.report, title=title)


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
        # A check that raised made no report. Without this one, the files would show only passes.
        pending.append(Report("", "", (), world_size=0, doubts=(str(error),)))
    location = Location(str(item.path), (item.location[1] or 0) + 1)
    runs = [ReportInTest(item.nodeid, location, each) for each in pending]
    pending.clear()
    for run in runs:
        item.user_properties.extend(_junit_properties(run.report))
    report = yield
    if runs:
        # The attachment must be text, because other plugins write pytest's reports as JSON.
        setattr(report, _ATTACHMENT, base64.b64encode(pickle.dumps(runs)).decode())
    return report


def _junit_properties(report: Report) -> Iterator[tuple[str, str]]:
    yield "shardcheck.verdict", report.verdict
    yield "shardcheck.setup", summary.setup(report)
    for finding in report.findings:
        label = f"{finding.severity} {finding.cause or finding.check}"
        yield (
            "shardcheck.finding",
            "\n".join([f"{label}: {finding.message}", *summary.fix_line(finding)]),
        )
    for doubt in report.doubts:
        yield "shardcheck.doubt", doubt


class SessionReport:
    """A plugin for the process that sees every test's result: under xdist, the controller."""

    def __init__(self, config: pytest.Config, unused: UnusedBaselines) -> None:
        self._unused = unused
        self._runs: list[ReportInTest] = []
        self._failed_tests: set[str] = set()
        self._remarks: list[str] = []
        given = {name: config.getoption(f"shardcheck_{name}") for name in FORMATS}
        self._files = {name: Path(path).absolute() for name, path in given.items() if path}
        for path in self._files.values():
            files.require_writable(path)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if text := getattr(report, _ATTACHMENT, None):
            self._runs += pickle.loads(base64.b64decode(text))
        if report.failed:
            self._failed_tests.add(report.nodeid)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._runs.sort(key=lambda run: run.test)
        for name, path in self._files.items():
            try:
                files.write(path, self._rendered(name))
            except BadInput as error:
                self._remarks.append(str(error))
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
            else:
                self._remarks.append(f"Wrote {path}")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._runs or self._remarks:
            self._summarise(terminalreporter)
        if annotations.in_workflow():
            # GitHub limits the annotations of a step, so those of all tests are chosen together.
            found: list[annotations.Annotation] = []
            counted, _ = self._split()
            for run, _ in _without_repeats(counted):
                found += annotations.of_report(run.titled, run.location)
            for line in annotations.commands([*found, *self._unused.annotations()]):
                terminalreporter.line(line)

    def _summarise(self, terminalreporter: Any) -> None:
        terminalreporter.section("shardcheck")
        counted, allowed = self._split()
        for run, count in _without_repeats(counted):
            colour = "red" if run.report.verdict == "fail" else "yellow"
            for line in _summary_lines(run):
                line += f", in {count} runs" if count > 1 else ""
                terminalreporter.line(annotations.defused(line), **{colour: True})
        tally = summary.tally([run.report for run in counted], [run.report for run in allowed])
        used = sorted({summary.hardware(run.report) for run in self._runs if run.report.devices})
        terminalreporter.line(tally + (f" ({'; '.join(used)})" if used else ""), bold=True)
        for remark in self._remarks:
            terminalreporter.line(annotations.defused(remark))

    def _is_allowed_to_fail(self, run: ReportInTest) -> bool:
        """The run did not pass and its test did, as when a test asserts that a fault is caught."""
        return not run.report.ok and run.test not in self._failed_tests

    def _split(self) -> tuple[list[ReportInTest], list[ReportInTest]]:
        """The runs that count towards the verdict, and those that were allowed to fail."""
        counted = [run for run in self._runs if not self._is_allowed_to_fail(run)]
        return counted, list(filter(self._is_allowed_to_fail, self._runs))

    def _rendered(self, name: str) -> str:
        from shardcheck.report.html import to_html
        from shardcheck.report.markdown import to_markdown

        counted_runs, allowed_runs = self._split()
        counted = [run.titled for run in counted_runs]
        if name != "json":
            convert = to_html if name == "html" else to_markdown
            return convert(counted, [run.titled for run in allowed_runs])
        verdict = summary.worst_first(counted)[0].verdict if counted else "inconclusive"
        runs = [
            {"test": run.test, "allowed_to_fail": self._is_allowed_to_fail(run)}
            | run.report.to_dict()
            for run in self._runs
        ]
        return json.dumps({"schema": SCHEMA, "verdict": verdict, "runs": runs}, indent=2) + "\n"


def _without_repeats(runs: list[ReportInTest]) -> list[tuple[ReportInTest, int]]:
    """The last of a test's runs that end alike, and their number.

    hypothesis makes many, and ends with the smallest example that fails.
    """
    alike: dict[object, list[ReportInTest]] = {}
    for run in runs:
        report = run.report
        kinds = [each.cause or each.check for each in summary.errors_first(report.findings)[:1]]
        key = run.test, report.verdict, *kinds, report.doubts[:1], report.plan_changes
        alike.setdefault(key, []).append(run)
    return [(group[-1], len(group)) for group in alike.values()]


def _summary_lines(run: ReportInTest) -> Iterator[str]:
    """What the terminal summary says about one run: nothing, if it simply passed."""
    report = run.report
    if report.verdict == "inconclusive":
        yield f"INCONCLUSIVE {run.test}: {summary.headline(report)}"
    elif report.findings:
        cause = summary.errors_first(report.findings)[0].cause
        label = "WARN" if report.ok else "FAIL"
        reason = summary.of_findings(report.findings)
        yield f"{label} {run.test}: {reason}" + (f" ({cause})" if cause else "")
    if report.plan_changes and report.ok:
        yield f"UPDATED {run.test}: {'; '.join(change.text for change in report.plan_changes)}"
