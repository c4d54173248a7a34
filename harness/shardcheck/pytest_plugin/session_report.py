"""The closing summary, the annotations and the files of a whole pytest run."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from shardcheck.errors import BadInput
from shardcheck.pytest_plugin.runs import Run, attached_to
from shardcheck.pytest_plugin.unused import UnusedBaselines
from shardcheck.report import annotations, files, summary
from shardcheck.report.model import SCHEMA

FORMATS = ("json", "markdown", "html")


class SessionReport:
    """Lives in the process that sees every test's result: under xdist, the controller."""

    def __init__(self, config: pytest.Config, unused: UnusedBaselines) -> None:
        self._unused = unused
        self._runs: list[Run] = []
        self._failed_tests: set[str] = set()
        self._remarks: list[str] = []
        given = {name: config.getoption(f"shardcheck_{name}") for name in FORMATS}
        self._files = {name: Path(path).absolute() for name, path in given.items() if path}
        for path in self._files.values():
            files.require_writable(path)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._runs += attached_to(report)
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
            for line in annotations.commands(self._annotations()):
                terminalreporter.line(line)

    def _annotations(self) -> Iterator[annotations.Annotation]:
        """Those of the whole pytest run, because GitHub limits their number in a step."""
        counted, _ = self._split()
        for run in counted:
            yield from annotations.of_report(run.titled, run.location)
        yield from self._unused.annotations()

    def _summarise(self, terminalreporter: Any) -> None:
        terminalreporter.section("shardcheck")
        counted, allowed = self._split()
        for run in counted:
            colour = "red" if run.report.verdict == "fail" else "yellow"
            for line in _news(run):
                terminalreporter.line(annotations.defused(line), **{colour: True})
        tally = summary.tally([run.report for run in counted], [run.report for run in allowed])
        used = sorted({summary.hardware(run.report) for run in self._runs if run.report.devices})
        terminalreporter.line(tally + (f" ({'; '.join(used)})" if used else ""), bold=True)
        for remark in self._remarks:
            terminalreporter.line(annotations.defused(remark))

    def _is_allowed_to_fail(self, run: Run) -> bool:
        """As in a test that causes a fault on purpose, and asserts that it is caught."""
        return not run.report.ok and run.test not in self._failed_tests

    def _split(self) -> tuple[list[Run], list[Run]]:
        counted = [run for run in self._runs if not self._is_allowed_to_fail(run)]
        return counted, list(filter(self._is_allowed_to_fail, self._runs))

    def _rendered(self, name: str) -> str:
        from shardcheck.report.html import to_html
        from shardcheck.report.markdown import to_markdown

        counted, allowed = ([run.titled for run in runs] for runs in self._split())
        if name != "json":
            return (to_html if name == "html" else to_markdown)(counted, allowed)
        verdict = summary.worst_first(counted)[0].verdict if counted else "inconclusive"
        runs = [
            {"test": run.test, "allowed_to_fail": self._is_allowed_to_fail(run)}
            | run.report.to_dict()
            for run in self._runs
        ]
        return json.dumps({"schema": SCHEMA, "verdict": verdict, "runs": runs}, indent=2) + "\n"


def _news(run: Run) -> Iterator[str]:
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
