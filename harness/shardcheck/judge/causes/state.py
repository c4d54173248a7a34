"""Mistakes in the state that no averaged gradient keeps in order: copies and buffers."""

from collections.abc import Iterator

from shardcheck.judge.buffers import drifting_buffers
from shardcheck.judge.cause import CheckName, Diagnosis, cause
from shardcheck.judge.copies import called_copies
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import at, ranks_named, subject
from shardcheck.judge.state import buffers_differ, copy_differs

# What follows once the program uses the state that has gone wrong.
_LATER: set[CheckName] = {"loss-curve", "gradients-match", "updates-match", "weights-change"}


@cause(
    "stale-copy",
    mistake="A copy of the weights, such as their moving average, a target network or the best so "
    "far, is updated by code that does not work on shards. It skips tensors whose shape has "
    "changed, reads parameters that FSDP has replaced, or runs on one rank only.",
    evidence="While the weights still match the reference's, the copy changes otherwise than the "
    "reference's copy does.",
    fix="update it on every rank, from the wrapped model's current parameters. Shard the copy like "
    "the model, or gather them first: full_tensor() in FSDP2, summon_full_params in FSDP1.",
)
def stale_copy(evidence: Evidence) -> Iterator[Diagnosis]:
    if symptom := copy_differs(evidence):
        yield Diagnosis.of(symptom, explains=_LATER)
    elif (names := called_copies(evidence)) and evidence.divergence:
        step = evidence.divergence.step
        yield Diagnosis(
            "updates-match",
            f"A copy of the weights leaves the reference's at step {step}\n"
            f"{subject(names, 'differs', 'differ')}, though the trained weights match.",
            names,
            explains=_LATER,
            step=step,
        )


@cause(
    "buffer-drift",
    mistake="A buffer that the model computes with, such as a codebook or a router's bias, is "
    "updated from each rank's own batch. DDP broadcasts buffers and FSDP does not, so the ranks "
    "run different models, and a checkpoint keeps only one. A warning.",
    evidence="The buffer changes, ranks read different values from it, and those go into the "
    "loss. The running statistics of BatchNorm and InstanceNorm do not count.",
    fix="all-reduce what it is updated from, or broadcast it from rank 0 after each step.",
)
def buffer_drift(evidence: Evidence) -> Iterator[Diagnosis]:
    if found := drifting_buffers(evidence):
        first, names = found[0], [each.name for each in found]
        yield Diagnosis(
            "ranks-agree",
            f"{subject(names, 'drifts', 'drift')} apart between ranks\n"
            f"In step {first.step} {ranks_named(first.ranks)} compute with different values of "
            f"{first.name}{at(first.location)}.",
            names,
            severity="warning",
            step=first.step,
            rank=first.ranks[1],
            location=first.location,
        )


@cause(
    "buffer-differs",
    mistake="A buffer is updated from a shard as if that were the whole tensor, or by code that "
    "no longer finds it. It is only a warning if training does not depend on the buffer.",
    evidence="While the weights still match the reference's, the buffer takes other values than "
    "the reference's buffer does.",
    fix="update it inside the forward of its unit, where the weights are whole, or gather what it "
    "is computed from.",
)
def buffer_differs(evidence: Evidence) -> Iterator[Diagnosis]:
    if symptom := buffers_differ(evidence):
        yield Diagnosis.of(symptom, explains=_LATER)
