"""Why a run in which nothing failed has still not earned a pass."""

from collections.abc import Iterator

from shardcheck.data.facts import OutOfStep
from shardcheck.data.joined import NotJoined
from shardcheck.data.trace import Trace
from shardcheck.judge.crashes import excuse
from shardcheck.judge.endings import culprit, describe
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import ranks_named
from shardcheck.judge.resume import resume_doubt
from shardcheck.judge.true_gradient import first_wrong, why_skipped


def doubts_about(evidence: Evidence) -> Iterator[str]:
    """The reasons not to pass. Only the first is reported, since the rest often follow from it."""
    fsdp, reference = evidence.fsdp, evidence.reference
    if reason := excuse(evidence):
        yield f"{reason} {_ending_of(fsdp)}"
    unmirrored = evidence.unmirrored
    if culprit(reference) and not (culprit(fsdp) or unmirrored):
        yield f"The reference run, without FSDP, failed. {_ending_of(reference)}"
    if not fsdp.steps or (evidence.never_stepped and evidence.optimizer_steps):
        yield "The program ended before any optimizer step that followed a backward pass."
    if not evidence.optimizer_steps:
        yield f"The loss scaler skipped all {len(fsdp.steps)} steps. Run more, or lower its scale."
    if unmirrored is None:
        yield from _doubts_about_the_reference(evidence)
    elif unmirrored.runs_differ:
        yield f"The runs differ, but the reference cannot follow where {unmirrored.reason}."
    elif (reason := why_skipped(evidence)) and not first_wrong(evidence):
        yield f"There is no reference to compare with: {unmirrored.reason}. {reason}"
    yield from _gaps(evidence)
    if not fsdp.finished:
        ranks = [rank for rank, ending in enumerate(fsdp.endings) if ending.kind != "finished"]
        yield f"The FSDP run did not finish on {ranks_named(ranks)}. Run the check again."


def _doubts_about_the_reference(evidence: Evidence) -> Iterator[str]:
    fsdp, reference = evidence.fsdp, evidence.reference
    if step := evidence.inputs_differ_at:
        yield (
            f"The two runs saw different inputs at step {step}. "
            "Either the data comes from the clock or the system's entropy, and needs a seed, or "
            "it is computed from a weight of which the program sees only a shard."
        )
    if evidence.is_unrepeatable:
        yield (
            "Two runs without FSDP differ too, so the program is not repeatable. Seed it. "
            "On GPUs, a kernel that is not deterministic does the same: try --device cpu."
        )
    if reference.first(OutOfStep) or len(reference.steps) != len(fsdp.steps):
        yield "The program takes another path without FSDP, so the runs cannot be compared."
    if missed := set(evidence.optimizer_steps) - set(evidence.compared_steps):
        yield f"Step {min(missed)} was not compared with the reference."
    updates = [each for each in evidence.comparisons if each.point == "update"]
    wanted = sum(parameter.numel > 0 for parameter in evidence.layout.parameters.values())
    if updates and updates[-1].compared < wanted:
        yield f"Only {updates[-1].compared} of {wanted} parameters have a match in the reference."


def _gaps(evidence: Evidence) -> Iterator[str]:
    """What went untested, although there was a witness."""
    if evidence.optimizer_steps and not evidence.with_gradient:
        yield "Every gradient was zero. Look for batches in which no token or example counts."
    if evidence.is_only_warming_up:
        yield "No weight changed under a learning rate of 0 or close to it. Run more steps."
    if evidence.joined and "step" not in {each.point for each in evidence.joined.all_comparisons}:
        yield "The step on the joined batch could not be compared."
    if isinstance(found := evidence.one_process, NotJoined):
        yield f"The step on the joined batch could not be compared: {found.reason}."
    if doubt := resume_doubt(evidence):
        yield doubt


def _ending_of(trace: Trace) -> str:
    found = culprit(trace)
    return describe(trace, *found).replace("\n", ": ", 1) if found else ""
