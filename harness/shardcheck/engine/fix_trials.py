"""Runs a check again with a change of configuration, before that is offered as a fix."""

from collections.abc import Callable
from dataclasses import replace

from shardcheck.data.configuration import Change
from shardcheck.data.finding import Finding
from shardcheck.errors import BadInput, InternalError, last_line_of
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.fixes import changes_to_try, with_checked_fix
from shardcheck.report.model import Report

_MOST_TRIALS = 3


def with_checked_fixes(
    report: Report, evidence: Evidence, check_with: Callable[[Change], Report]
) -> Report:
    """A finding for which no change passes keeps the fix of its cause, if it has one."""
    findings = list(report.findings)
    tried: list[Change] = []
    for finding in report.findings:
        # While an error remains, no mended warning could be said to pass.
        if report.has_errors and finding.severity != "error":
            break
        for change in changes_to_try(evidence, finding):
            if change in tried or len(tried) == _MOST_TRIALS:
                continue
            tried.append(change)
            try:
                trial = replace(check_with(change), strict=False)
            except BadInput:  # The framework refuses the change.
                continue
            except InternalError as error:
                report = report.with_notes(f"A fix could not be tried: {last_line_of(error)}")
                continue
            if _has_passed(trial, report, finding):
                findings = [_mended(each, evidence, change, trial) for each in findings]
                break
        if report.has_errors and any(each.fix_checked for each in findings):
            break
    return replace(report, findings=tuple(findings))


def _has_passed(trial: Report, report: Report, finding: Finding) -> bool:
    """A trial that has seen less of the job than the check did proves nothing."""
    has_looked = trial.checks.get(finding.check) != "skipped"
    is_as_far = set(report.reached) <= set(trial.reached)
    return trial.ok and has_looked and is_as_far and not _remains(finding, trial)


def _mended(finding: Finding, evidence: Evidence, change: Change, trial: Report) -> Finding:
    is_its_change = finding.severity == "error" or change in changes_to_try(evidence, finding)
    if is_its_change and not (finding.fix_checked or _remains(finding, trial)):
        return with_checked_fix(finding, change)
    return finding


def _remains(finding: Finding, trial: Report) -> bool:
    return any(
        (each.cause, each.check) == (finding.cause, finding.check) for each in trial.findings
    )
