"""Runs the checks and the rules on the evidence, and fills in the report."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import get_args

from shardcheck.data.facts import Note
from shardcheck.data.finding import Finding
from shardcheck.data.progress import Unfinished
from shardcheck.data.trace import Trace
from shardcheck.judge import checks, endings
from shardcheck.judge.catalogue import CAUSES
from shardcheck.judge.cause import CheckName, ComparisonCheck, Symptom
from shardcheck.judge.causes.data import has_checked_data
from shardcheck.judge.causes.saving import saved, saved_notes
from shardcheck.judge.causes.schedule import has_rates
from shardcheck.judge.checks import joined_batch
from shardcheck.judge.crashes import excuse
from shardcheck.judge.evaluation import evaluation_matches, evaluation_notes, has_evaluated
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.fixes import in_the_frameworks_words
from shardcheck.judge.folding import fold
from shardcheck.judge.forward import forward_matches, forward_notes
from shardcheck.judge.inconclusive import doubts_about
from shardcheck.judge.joined import one_process
from shardcheck.judge.origin.findings import with_origin
from shardcheck.judge.resume import resume
from shardcheck.judge.scope import not_checked, reached
from shardcheck.judge.true_gradient import tape_notes, true_gradient, whole_updates
from shardcheck.judge.uncompared import uncompared
from shardcheck.report.model import Outcome, Report

_SCRIPTS_LOSS = "The loss is what backward() got, averaged over ranks and micro-batches."


def judge(evidence: Evidence, blank: Report) -> Report:
    """Returns `blank`, which says only what was run and where, with the results added."""
    outcomes: dict[str, Outcome] = {}
    symptoms: list[Symptom] = []
    for name, found in _run_checks(evidence).items():
        outcomes[name] = "skipped" if found is None else "pass"
        symptoms += found or ()
    outcomes |= dict.fromkeys(uncompared(evidence), "skipped")
    diagnoses = [(cause, each) for cause in CAUSES.values() for each in cause.rule(evidence)]
    findings = with_origin(evidence, fold(diagnoses, symptoms))
    findings = [in_the_frameworks_words(evidence, each) for each in findings]
    outcomes |= {each.check: "fail" for each in (*symptoms, *findings) if each.severity == "error"}
    for _, diagnosis in diagnoses:
        outcomes |= dict.fromkeys(diagnosis.also_fails, "fail")
    # A crash leaves steps uncompared, which is not worth a doubt beside the failure itself.
    has_crashed = "fail" in outcomes.values() and not evidence.fsdp.finished
    doubt = None if has_crashed else next(doubts_about(evidence), None)
    return replace(
        blank,
        steps=len(evidence.fsdp.steps),
        fsdp_version=evidence.version,
        units=len(evidence.layout.units),
        fsdp_loss=_curve(evidence.fsdp),
        reference_loss=() if evidence.unmirrored else _curve(evidence.reference),
        taped_steps=0 if outcomes["true-gradient"] == "skipped" else len(evidence.replayed),
        checks=outcomes,
        findings=tuple(findings),
        doubts=(doubt,) if doubt else (),
        notes=tuple(dict.fromkeys((*blank.notes, *_notes(evidence)))),
        exact=not doubt and _is_exact(evidence),
        differences=_differences(evidence),
        output=_output(evidence.fsdp),
        traceback=_unreported_traceback(evidence, findings),
        loss_meaning=_SCRIPTS_LOSS if evidence.expected.is_script else "",
        reached=tuple(reached(evidence, outcomes)),
        not_checked=tuple(not_checked(evidence, outcomes)),
    )


def needs_control(report: Report) -> bool:
    """Whether a difference has no known cause, so that the program may just not be repeatable."""
    unexplained = {each.check for each in report.findings if each.cause is None}
    return bool(report.reference_loss) and not unexplained.isdisjoint(get_args(ComparisonCheck))


def _run_checks(evidence: Evidence) -> dict[CheckName, Iterator[Symptom] | None]:
    """The symptoms of each check, in the report's order. None if it has nothing to look at."""
    stepped, compared = evidence.optimizer_steps, evidence.compared_steps
    compared_gradients = compared or evidence.mismatches
    is_excused = excuse(evidence) is not None
    results: dict[CheckName, Iterator[Symptom] | None] = {
        "loss-curve": checks.loss_curve(evidence) if compared else None,
        "gradients-arrive": checks.gradients_arrive(evidence) if stepped else None,
        "weights-change": checks.weights_change(evidence) if stepped else None,
        "gradients-match": checks.gradients_match(evidence) if compared_gradients else None,
        "true-gradient": true_gradient(evidence),
        "updates-match": checks.updates_match(evidence) if compared else whole_updates(evidence),
        "ranks-agree": checks.ranks_agree(evidence) if stepped else None,
        "schedule": iter(()) if has_rates(evidence) else None,
        "sharded": checks.sharded(evidence) if evidence.layout.units else None,
        "finite": checks.finite(evidence) if stepped else None,
        "completes": None if is_excused else endings.failures(evidence.fsdp, "completes"),
    }
    if evidence.expected.is_script:
        results["data"] = iter(()) if has_checked_data(evidence) else None
    if not _has_finite_losses(evidence):  # NaN equals nothing, so it proves no match.
        results["loss-curve"] = _may_only_fail(results["loss-curve"])
    if not evidence.moved:
        results["weights-change"] = _may_only_fail(results["weights-change"])
        results["updates-match"] = _may_only_fail(results["updates-match"])
    if evidence.expected.is_script:
        results["saved"] = saved(evidence)
    if (evaluated := evaluation_matches(evidence)) or has_evaluated(evidence):
        results["evaluation-matches"] = evaluated
    if evidence.twin:
        results["forward-matches"] = forward_matches(evidence.twin)
    if evidence.resumption:
        results["resume"] = resume(evidence, evidence.resumption)
    if evidence.joined:
        results["joined-batch"] = joined_batch(evidence.joined)
    if evidence.one_process:
        results["joined-batch"] = one_process(evidence.one_process)
    return results


def _may_only_fail(found: Iterator[Symptom] | None) -> Iterator[Symptom] | None:
    """A check that had too little to look at is skipped, unless it found a fault even so."""
    symptoms = list(found or ())
    return iter(symptoms) if symptoms else None


def _has_finite_losses(evidence: Evidence) -> bool:
    steps = (evidence.optimizer_steps[number] for number in evidence.compared_steps)
    return all(math.isfinite(step.loss) for ranks in steps for step in ranks)


def _unreported_traceback(evidence: Evidence, findings: Sequence[Finding]) -> str:
    """That of a crash for which there is no finding, in the FSDP run or else in the reference."""
    if unfinished := evidence.fsdp.whole.first(Unfinished):
        return unfinished.traceback
    found = endings.culprit(evidence.fsdp)
    if not evidence.unmirrored:  # A reference that is no witness may well crash.
        found = found or endings.culprit(evidence.reference)
    traceback = found[1].traceback if found else ""
    return "" if traceback in {finding.traceback for finding in findings} else traceback


def _curve(trace: Trace) -> tuple[float | None, ...]:
    """The losses, with None for NaN and infinity, which JSON cannot hold."""
    return tuple(loss if math.isfinite(loss) else None for loss in trace.losses)


def _notes(evidence: Evidence) -> Iterator[str]:
    yield from (note.text for note in evidence.fsdp.whole.each(Note))
    yield from (fact.reason for fact in evidence.fsdp.whole.of_rank(0, Unfinished))
    yield from forward_notes(evidence.twin)
    yield from saved_notes(evidence)
    yield from evaluation_notes(evidence)
    yield from uncompared(evidence).values()
    if skipped := len(evidence.fsdp.steps) - len(evidence.optimizer_steps):
        yield f"The loss scaler skipped {skipped} of the steps."
    if evidence.fsdp.finished and 0 < len(evidence.fsdp.steps) < evidence.expected.steps:
        yield f"The program took {len(evidence.fsdp.steps)} of {evidence.expected.steps} steps."
    if evidence.replay and evidence.optimizer_steps:
        yield from tape_notes(evidence)


def _is_exact(evidence: Evidence) -> bool:
    identical = not any(map(evidence.judged_differences, evidence.comparisons))
    same_loss = _curve(evidence.fsdp) == _curve(evidence.reference)
    return evidence.fsdp.finished and identical and same_loss and not evidence.unmirrored


def _differences(evidence: Evidence) -> dict[str, tuple[float, ...]]:
    """For each parameter and step, the largest distance from the reference, in tolerances."""
    steps = max((each.step for each in evidence.comparisons if each.point != "start"), default=0)
    worst = {name: [0.0] * steps for name in evidence.trainable}
    for comparison in evidence.comparisons:
        for name, difference in evidence.judged_differences(comparison).items():
            row = worst.setdefault(name, [0.0] * steps)
            row[comparison.step - 1] = max(row[comparison.step - 1], difference.in_tolerances)
    return {name: tuple(row) for name, row in worst.items()} if steps else {}


def _output(trace: Trace) -> str:
    """What the rank that broke the run printed, or else rank 0."""
    blamed = endings.culprit(trace)
    printed = trace.ranks[blamed[0] if blamed else 0].output.decode(errors="replace")
    # In older versions of torch, gloo greets each group that shardcheck makes.
    return re.sub(r"\[Gloo\] Rank \d+ is connected to .*\n", "", printed)
