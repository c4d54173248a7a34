"""Holds a report's plan against a committed baseline."""

import os
from dataclasses import replace
from pathlib import Path

from shardcheck.data.finding import Finding
from shardcheck.data.plan import Plan, PlanChange
from shardcheck.options import Workload
from shardcheck.plan import baseline
from shardcheck.plan.baseline import Baseline, Peak
from shardcheck.plan.changes import peak_changes, plan_changes
from shardcheck.report import files
from shardcheck.report.model import Report

CHECK = "baseline"


class Gate:
    """Made before the run, so that a file that cannot be used stops it at once (`BadInput`).

    `accept_command` is what a failure tells the user to run.
    """

    def __init__(
        self, path: str | os.PathLike[str], update: bool = False, accept_command: str = ""
    ) -> None:
        self.path, self.update = Path(path), update
        self._accept = accept_command or "the same check with update=True"
        self._recorded = baseline.read(self.path)
        if update:
            files.require_writable(self.path)

    @property
    def workload(self) -> Workload | None:
        """That of the recorded peak. A run that names none predicts this one, or the peak of a
        baseline would go unchecked."""
        peak = self._recorded and self._recorded.peak
        return peak.workload if peak else None

    def apply(self, report: Report) -> Report:
        """The report with the `baseline` check. An update writes only after a pass."""
        if report.plan is None:
            doubt = f"There is no plan to compare with {self.path}."
            return _skipped(replace(report, doubts=(*report.doubts, doubt)))
        current = Baseline(report.plan, self._peak_of(report))
        report = replace(report, plan_changes=tuple(self._changes(report.plan, current.peak)))
        if self.update:
            return self._record(report, current)
        if self._recorded is None:
            return report.with_check(CHECK, [self._missing()])
        changes = report.plan_changes
        return report.with_check(CHECK, [self._changed(changes)] if changes else [])

    def _peak_of(self, report: Report) -> Peak | None:
        if (memory := report.memory) is None:
            return None
        peak = Peak(memory.workload, memory.loading.total, memory.running.total)
        recorded = self._recorded and self._recorded.peak
        return replace(peak, margin_percent=recorded.margin_percent) if recorded else peak

    def _changes(self, plan: Plan, peak: Peak | None) -> list[PlanChange]:
        if (recorded := self._recorded) is None:
            return []
        return [*plan_changes(recorded.plan, plan), *peak_changes(recorded.peak, peak)]

    def _record(self, report: Report, current: Baseline) -> Report:
        if not report.ok:
            return _skipped(_noted(report, f"{self.path} was not written: the run did not pass."))
        if self._recorded and baseline.to_text(self._recorded) == baseline.to_text(current):
            return _noted(report, f"{self.path} is up to date.").with_check(CHECK)
        files.write(self.path, baseline.to_text(current))
        accepted = [f"Accepted: {change.text}." for change in report.plan_changes]
        return _noted(report, f"Wrote {self.path}.", *accepted).with_check(CHECK)

    def _missing(self) -> Finding:
        message = f"The baseline {self.path} is missing"
        fix = f"record it, then commit it: {self._accept}"
        return Finding(CHECK, "error", message, fix, cause="baseline-missing")

    def _changed(self, changes: tuple[PlanChange, ...]) -> Finding:
        message = "\n".join(
            [f"The plan differs from {self.path}", *(each.text for each in changes)]
        )
        fix = f"if the change is meant, accept it: {self._accept}"
        return Finding(CHECK, "error", message, fix, cause="plan-changed")


def _noted(report: Report, *notes: str) -> Report:
    return replace(report, notes=(*report.notes, *notes))


def _skipped(report: Report) -> Report:
    return replace(report, checks={**report.checks, CHECK: "skipped"})
