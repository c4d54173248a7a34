"""Mistakes in how a job goes on from a checkpoint."""

from collections.abc import Iterator, Sequence

from shardcheck.data.facts import BlankOptimizer
from shardcheck.data.trace import Trace
from shardcheck.judge.cause import TRAINING_OR_CRASH, Diagnosis, cause
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import at
from shardcheck.judge.restoring import (
    WARNINGS,
    Lost,
    lost_in_the_run,
    lost_on_resuming,
    starts_over,
)
from shardcheck.judge.resume import first_departure, resume_doubt

# For each part that can be lost: what is wrong after resuming, and the fix.
_PARTS = {
    "weights": ("The weights are", "save and load every rank's shard of the weights."),
    "optimizer": (
        "The optimizer's state is",
        "save it with get_optimizer_state_dict and load it with set_optimizer_state_dict, "
        "both on every rank. For a single file, give both StateDictOptions(full_state_dict=True).",
    ),
    "rate": ("The learning rate is", "save and load the scheduler's state and the step's number."),
    "precision": ("Precision is", "keep the checkpoint for resuming in fp32."),
    "copy": ("An average of the weights is", "save and load it with the weights."),
    "data": (
        "The place in the data is",
        "save the epoch, the batch and any random generator's state, and go on from them.",
    ),
    "forward": (
        "Some state of the forward pass is",
        "save and load each rank's random state, and every buffer that changes.",
    ),
}


@cause(
    "resume-differs",
    mistake="A checkpoint does not bring back the weights, the optimizer's state or the schedule, "
    "or reading a fresh optimizer's state makes it take a step. The job goes on as another one. "
    "Other data, other random numbers or a checkpoint in 16 bits are a warning.",
    evidence="A second launch on the saved files leaves the unbroken run. Or, within one run, a "
    "load does not restore what was saved.",
    fix="save and load the optimizer's and the scheduler's state too, and do not read an "
    "optimizer's state before its first step.",
)
def resume_differs(evidence: Evidence) -> Iterator[Diagnosis]:
    in_the_run = [*_blank_optimizer(evidence.fsdp)]
    in_the_run += [_diagnosis([each], "by a load") for each in lost_in_the_run(evidence)]
    yield from in_the_run[:1]
    resumption = evidence.resumption
    if not (resumption and resumption.restored and resumption.restored.finished):
        return
    if resume_doubt(evidence):
        return
    if starts_over(resumption) and resumption.has_arguments:
        message = "The second launch starts over\nIt loads nothing of what the first has saved."
        fix = "see that --resume-args and the script look where the checkpoint is saved."
        yield Diagnosis("resume", message, explains={"resume"}, fix=fix)
    elif lost := lost_on_resuming(evidence):
        yield _diagnosis(lost, "on resuming")
    elif departure := first_departure(evidence, resumption):
        yield Diagnosis(
            "resume",
            "The resumed run leaves the unbroken one\n"
            "The weights are restored, but not all the state that updates them.",
            departure[1],
            explains={"resume"},
        )


def _diagnosis(lost: Sequence[Lost], when: str) -> Diagnosis:
    first, *others = sorted(lost, key=lambda each: each.part in WARNINGS)
    what, fix = _PARTS[first.part]
    lines = [f"{what} lost {when}{at(first.location)}", first.detail]
    lines += [f"{_PARTS[each.part][0]} lost too. {each.detail}" for each in others]
    return Diagnosis(
        "resume",
        "\n".join(lines),
        first.names,
        # A load within the run may also make the FSDP run leave the reference, or crash.
        explains=TRAINING_OR_CRASH if first.location else {"resume"},
        severity="warning" if first.part in WARNINGS else "error",
        fix=fix,
        location=first.location,
    )


def _blank_optimizer(trace: Trace) -> Iterator[Diagnosis]:
    """Finds the fault in a script's own run, from an optimizer that has no moments."""
    facts = [trace.of_rank(rank, BlankOptimizer) for rank in range(trace.world_size)]
    # Every rank must agree, since one rank's shards may simply have had no gradient yet.
    if not all(facts):
        return
    fact = facts[0][0]
    if fact.was_restored:
        message = (
            "The optimizer's state is lost on resuming\n"
            f"After the checkpoint is loaded{at(fact.location)}, its moments start again from zero."
        )
        fix = "save and load the optimizer's state with the model's."
    else:
        message = (
            "The optimizer counts a step that it took before any backward\n"
            f"Reading its state{at(fact.location)} made it step, which shifts its bias correction."
        )
        fix = "read a fresh optimizer's state only in order to load a checkpoint into it."
    yield Diagnosis("resume", message, fix=fix, location=fact.location)
