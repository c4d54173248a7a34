"""Compares a report's plan and peak memory with a committed baseline, or records a new one."""

import os
from dataclasses import replace
from pathlib import Path

from shardcheck.data.finding import Finding
from shardcheck.data.plan import PlanChange
from shardcheck.options import Options, Workload
from shardcheck.plan import baseline
from shardcheck.plan.baseline import Baseline, Peak
from shardcheck.plan.changes import peak_changes, plan_changes
from shardcheck.report import files
from shardcheck.report.model import Report

_BASELINE_CHECK = "baseline"


class Gate:
    """The `baseline` check against one file.

    Build it before the run: it reads the file at once, and raises `BadInput` if that is unusable.
    `accept_command` is the command that a failure tells the user to run to record the baseline.
    """

    def __init__(
        self, path: str | os.PathLike[str], update: bool = False, accept_command: str = ""
    ) -> None:
        self.path, self.update = Path(path), update
        self._accept = accept_command or "the same check with update=True"
        self._recorded = baseline.read(self.path)
        self._recorded_peak = self._recorded.peak if self._recorded else None
        if update:
            files.require_writable(self.path)

    @property
    def workload(self) -> Workload | None:
        """The workload of the recorded peak, if there is one.

        A run that names no workload predicts this one, so that the peak never goes unchecked.
        """
        return self._recorded_peak.workload if self._recorded_peak else None

    def adapted(self, options: Options) -> Options:
        """The options under which a run can be compared with the baseline.

        Version 1 describes `--model` in fp32, and a config without its tensor parallelism.
        """
        is_old = self._recorded is not None and self._recorded.version == 1
        return replace(options, plain_plan=True) if is_old and not self.update else options

    def apply(self, report: Report) -> Report:
        """The report with the `baseline` check. An update writes only after a pass."""
        if report.plan is None:
            doubt = f"There is no plan to compare with {self.path}."
            return replace(report, doubts=(*report.doubts, doubt)).with_skipped(_BASELINE_CHECK)
        current = Baseline(report.plan, self._peak_of(report))
        changes: list[PlanChange] = []
        if self._recorded:
            changes += plan_changes(baseline.migrated(self._recorded, report.plan), report.plan)
            changes += peak_changes(self._recorded.peak, current.peak)
        report = replace(report, plan_changes=tuple(changes))
        if self.update:
            return self._record(report, current)
        if self._recorded and not changes:
            return report.with_check(_BASELINE_CHECK)
        return report.with_check(_BASELINE_CHECK, [self._failure(changes)])

    def _peak_of(self, report: Report) -> Peak | None:
        """The report's peak, with the margin that the baseline already has."""
        if (memory := report.memory) is None:
            return None
        peak = Peak(memory.workload, memory.loading.total, memory.running.total)
        recorded = self._recorded_peak
        return replace(peak, margin_percent=recorded.margin_percent) if recorded else peak

    def _record(self, report: Report, current: Baseline) -> Report:
        if not report.ok:
            note = f"{self.path} was not written: the run did not pass."
            return report.with_notes(note).with_skipped(_BASELINE_CHECK)
        if self._recorded and baseline.serialize(self._recorded) == baseline.serialize(current):
            return report.with_notes(f"{self.path} is up to date.").with_check(_BASELINE_CHECK)
        files.write(self.path, baseline.serialize(current))
        accepted = [f"Accepted: {change.text}." for change in report.plan_changes]
        return report.with_notes(f"Wrote {self.path}.", *accepted).with_check(_BASELINE_CHECK)

    def _failure(self, changes: list[PlanChange]) -> Finding:
        # A late import: `import shardcheck` imports this module, and must not load the judge.
        from shardcheck.judge.causes.static import BASELINE_MISSING, PLAN_CHANGED

        if self._recorded is None:
            message = f"The baseline {self.path} is missing"
            fix = f"record it, then commit it: {self._accept}"
            return Finding(_BASELINE_CHECK, "error", message, fix, BASELINE_MISSING.id)
        lines = [f"The plan differs from {self.path}", *(each.text for each in changes)]
        fix = f"if the change is meant, accept it: {self._accept}"
        return Finding(_BASELINE_CHECK, "error", "\n".join(lines), fix, PLAN_CHANGED.id)
