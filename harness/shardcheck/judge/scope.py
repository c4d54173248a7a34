"""Which parts of the job a verdict covers, beside the compared steps."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import get_args

from shardcheck.data.progress import Evaluated, JobPart, Unfinished
from shardcheck.data.quantities import counted
from shardcheck.judge.causes.saving import unrecognised_saves
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.saves.flaws import has_weights
from shardcheck.report.model import Outcome, Report

_NOT_REACHED: dict[JobPart, str] = {
    "evaluation": "evaluation",
    "saving": "saving",
    "end": "the script's end",
    "resuming": "resuming (add --resume)",
}


def reached(evidence: Evidence, outcomes: Mapping[str, Outcome]) -> Iterator[JobPart]:
    run, expected = evidence.fsdp.whole, evidence.expected
    if run.first(Evaluated):
        yield "evaluation"
    if any(has_weights(each) or each.save.read_error for each in evidence.saves):
        yield "saving"
    if evidence.resumption and outcomes["resume"] != "skipped":
        yield "resuming"
    # Without winding down, only a script of fewer steps than were asked for ends by itself.
    may_have_ended = expected.finishes or len(evidence.optimizer_steps) < expected.steps
    if expected.is_script and may_have_ended and run.finished and not run.first(Unfinished):
        yield "end"


def not_checked(evidence: Evidence, outcomes: Mapping[str, Outcome]) -> Iterator[str]:
    if not evidence.expected.is_script:
        return
    stages = set(reached(evidence, outcomes))
    missed = _NOT_REACHED.keys() - stages
    # A script that ran its whole course without evaluating or saving has no such part.
    if "end" in stages and not evidence.was_cut_short:
        missed &= {"resuming"} if "saving" in stages else set()
    if evidence.resumption:
        missed.discard("resuming")
    yield from dict.fromkeys(each.save.name for each in unrecognised_saves(evidence))
    yield from (words for stage, words in _NOT_REACHED.items() if stage in missed)


def with_next_model(report: Report, later: Report) -> Report:
    """Adds what was found for a model that starts training after the one in `report`."""
    where = "This is in a model that starts training after the first."
    findings = [
        replace(finding, message=f"{finding.message}\n{where}")
        for finding in later.findings
        if finding.headline not in {each.headline for each in report.findings}
    ]
    checks = dict(report.checks)
    for name, outcome in later.checks.items():
        if outcome == "fail" or (name == "saved" and checks.get(name) == "skipped"):
            checks[name] = outcome
    # The earlier model's part counts as finished, so only the later one knows of the end.
    stages = (set(report.reached) - {"end"}) | set(later.reached)
    done = {_NOT_REACHED[stage] for stage in stages}
    left_out = [each for each in (*report.not_checked, *later.not_checked) if each not in done]
    steps = counted(later.steps, "step")
    note = f"Another model starts training later. It was checked for {steps}."
    if later.doubts:
        note = f"Another model starts training later, and could not be checked. {later.doubts[0]}"
        left_out.append("the later model")
    return replace(
        report,
        findings=(*report.findings, *findings),
        checks=checks,
        reached=tuple(stage for stage in get_args(JobPart) if stage in stages),
        not_checked=tuple(dict.fromkeys(left_out)),
        notes=tuple(dict.fromkeys((*report.notes, note, *later.notes))),
        traceback=report.traceback or later.traceback,
    )
