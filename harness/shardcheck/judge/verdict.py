"""From evidence to a report."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from shardcheck.data.facts import Note
from shardcheck.data.trace import Trace
from shardcheck.judge import checks, endings, extras
from shardcheck.judge.catalogue import CAUSES
from shardcheck.judge.cause import Symptom
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.folding import fold
from shardcheck.judge.inconclusive import doubt_about
from shardcheck.report.model import Outcome, Report

Check = Callable[[Evidence], Iterable[Symptom]]

_COMPARISONS = ("loss-curve", "gradients-match", "updates-match")


def judge(evidence: Evidence, blank: Report) -> Report:
    """`blank` says what was run, and where."""
    applicable = _applicable_checks(evidence)
    symptoms = [each for check in applicable.values() if check for each in check(evidence)]
    diagnoses = [(cause, each) for cause in CAUSES.values() for each in cause.rule(evidence)]
    findings = fold(diagnoses, symptoms)
    outcomes: dict[str, Outcome] = {n: "pass" if c else "skipped" for n, c in applicable.items()}
    outcomes |= {each.check: "fail" for each in (*symptoms, *findings) if each.severity == "error"}
    outcomes |= {check: "fail" for _, each in diagnoses for check in each.also_fails}
    doubt = (
        None
        if "fail" in outcomes.values() and not evidence.fsdp.finished
        else doubt_about(evidence)
    )
    return replace(
        blank,
        steps=len(evidence.fsdp.steps),
        fsdp_version=evidence.version,
        units=len(evidence.layout.units),
        fsdp_loss=_curve(evidence.fsdp),
        reference_loss=_curve(evidence.reference),
        checks=outcomes,
        findings=tuple(findings),
        doubts=(doubt,) if doubt else (),
        notes=tuple(dict.fromkeys((*blank.notes, *_notes(evidence)))),
        exact=not doubt and _is_exact(evidence),
        differences=_differences(evidence),
        output=_output(evidence.fsdp),
    )


def needs_control(report: Report) -> bool:
    """A difference with no explanation may only be a program that is not repeatable."""
    return any(each.cause is None and each.check in _COMPARISONS for each in report.findings)


def _applicable_checks(evidence: Evidence) -> dict[str, Check | None]:
    """None for a check that has nothing to look at."""
    stepped, compared = bool(evidence.taken), bool(evidence.compared_steps)
    mismatched = compared or bool(evidence.mismatches)
    table: list[tuple[str, Check, bool]] = [
        ("loss-curve", checks.loss_curve, compared),
        ("gradients-arrive", checks.gradients_arrive, stepped),
        ("weights-change", checks.weights_change, stepped),
        ("gradients-match", checks.gradients_match, mismatched),
        ("updates-match", checks.updates_match, compared),
        ("ranks-agree", checks.ranks_agree, stepped),
        ("sharded", checks.sharded, bool(evidence.layout.units)),
        ("finite", checks.finite, stepped),
        ("completes", endings.completes, not endings.is_scripts_own_crash(evidence)),
    ]
    if evidence.resumption:
        table.append(("resume", extras.resume, True))
    if evidence.joined:
        table.append(("joined-batch", extras.joined_batch, True))
    return {name: check if applies else None for name, check, applies in table}


def _curve(trace: Trace) -> tuple[float | None, ...]:
    return tuple(loss if math.isfinite(loss) else None for loss in trace.losses)


def _notes(evidence: Evidence) -> Iterator[str]:
    yield from (note.text for note in evidence.fsdp.each(Note))
    if skipped := len(evidence.fsdp.steps) - len(evidence.taken):
        yield f"The loss scaler skipped {skipped} of the steps."
    if evidence.fsdp.finished and 0 < len(evidence.fsdp.steps) < evidence.expected.steps:
        yield f"The program took {len(evidence.fsdp.steps)} of {evidence.expected.steps} steps."
    ranks = evidence.topology.data_parallel_size
    factors = {unit.settings.divide_factor for unit in evidence.layout.units}
    if len(factors) == 1 and (factor := factors.pop()) not in (None, ranks):
        yield f"Every unit divides its gradients by {factor:g}, and so does the reference."


def _is_exact(evidence: Evidence) -> bool:
    identical = not any(map(evidence.counted, evidence.comparisons))
    same_loss = _curve(evidence.fsdp) == _curve(evidence.reference)
    return evidence.fsdp.finished and identical and same_loss


def _differences(evidence: Evidence) -> dict[str, tuple[float, ...]]:
    steps = max((each.step for each in evidence.comparisons if each.point != "start"), default=0)
    worst = {name: [0.0] * steps for name in evidence.trainable}
    for comparison in evidence.comparisons:
        for name, difference in evidence.counted(comparison).items():
            row = worst.setdefault(name, [0.0] * steps)
            row[comparison.step - 1] = max(row[comparison.step - 1], difference.in_tolerances)
    return {name: tuple(row) for name, row in worst.items()} if steps else {}


def _output(trace: Trace) -> str:
    blamed = endings.culprit(trace)
    return trace.ranks[blamed[0] if blamed else 0].output.decode(errors="replace")
