"""Chooses the finding to retrace, and adds its first wrong value to it."""

from collections.abc import Sequence
from dataclasses import replace

from shardcheck.data.facts import Bypassed
from shardcheck.data.finding import Finding
from shardcheck.judge.endings import culprit
from shardcheck.judge.evaluation import wrong_evaluation_at
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.origin.apart import set_apart
from shardcheck.judge.origin.crash import crash_origin
from shardcheck.judge.origin.search import Origin, first_difference, first_nan, initialisers

_OF_VALUES = {
    *("loss-curve", "gradients-arrive", "gradients-match", "updates-match", "weights-change"),
    *("ranks-agree", "finite", "evaluation-matches"),
}
# At any other stage, all that lies on one side of the first wrong value is wrong with it.
_STAGES_OF_SINGLE_PARAMETERS = {
    *("gathered-weights", "backward", "reduction", "gradient-write", "optimizer-state", "update"),
}


def step_to_retrace(evidence: Evidence, findings: Sequence[Finding]) -> int | None:
    """None unless a second run could say more of an error than its finding does."""
    if (finding := _to_retrace(evidence, findings)) is None:
        return None
    if finding.check == "completes" and (found := culprit(evidence.fsdp)):
        return evidence.fsdp.step_in_progress(found[0])
    if finding.stage == "first-weights":
        starts = (each for each in evidence.comparisons if each.point == "start")
        return next((each.step for each in starts if each.differences), 1)
    steps = [
        evidence.divergence.step if evidence.divergence else None,
        wrong_evaluation_at(evidence),
    ]
    return min(filter(None, steps), default=finding.step or 1)


def _to_retrace(evidence: Evidence, findings: Sequence[Finding]) -> Finding | None:
    for finding in findings:
        if finding.severity != "error":
            continue
        if finding.check == "completes" and (found := culprit(evidence.fsdp)):
            # What the failed expression names is only a hint at what its operator was given.
            is_a_hint = any(each.crashed_there for each in evidence.fsdp.whole.each(Bypassed))
            has_crashed = found[1].kind in ("raised", "died") and evidence.layout.units
            if has_crashed and (finding.cause is None or is_a_hint):
                return finding
        elif finding.check in _OF_VALUES and evidence.comparisons:
            if finding.stage in ("copy", "buffer"):  # These checks compare the value itself.
                continue
            differs = evidence.divergence or finding.stage == "first-weights"
            if finding.cause is None and (differs or finding.step):
                return finding
            if differs and finding.location is None and finding.check.endswith("-match"):
                return finding
    return None


def origin_of_difference(evidence: Evidence) -> Origin | None:
    """For the rules that name a cause by it."""
    trail = evidence.trail
    return first_difference(trail.evidence, trail.step) if trail else None


def with_origin(evidence: Evidence, findings: Sequence[Finding]) -> list[Finding]:
    finding = _to_retrace(evidence, findings) if evidence.trail else None
    return [_extended(evidence, each) if each is finding else each for each in findings]


def _extended(evidence: Evidence, finding: Finding) -> Finding:
    assert evidence.trail
    trail, origin = evidence.trail.evidence, _origin_for(evidence, finding)
    if origin is None or (finding.cause and finding.location):
        return finding
    lines, location = list(origin.lines), origin.location
    if origin.stage in _STAGES_OF_SINGLE_PARAMETERS and (apart := set_apart(trail, origin.names)):
        lines.append(apart[0])
        location = location or apart[1]
    named = tuple(filter(None, origin.names))
    finding = replace(finding, stage=origin.stage, location=location or finding.location)
    if origin.headline and finding.cause is None:
        symptoms = (f"{finding.check}: {finding.headline}", *finding.symptoms)
        message = "\n".join([origin.headline, *lines])
        return replace(finding, message=message, symptoms=symptoms, parameters=named)
    if finding.cause is None:
        finding = replace(finding, parameters=tuple(dict.fromkeys((*named, *finding.parameters))))
    lines = [f"{origin.headline}.", *lines] if origin.headline else lines
    return replace(finding, message="\n".join([finding.message, *lines]))


def _origin_for(evidence: Evidence, finding: Finding) -> Origin | None:
    assert evidence.trail
    trail = evidence.trail.evidence
    if finding.check == "completes" and (found := culprit(evidence.fsdp)):
        return crash_origin(trail, found[1])
    if finding.stage == "first-weights":
        return initialisers(trail, finding.parameters)
    if finding.check == "finite":
        return first_nan(trail)
    return origin_of_difference(evidence)
