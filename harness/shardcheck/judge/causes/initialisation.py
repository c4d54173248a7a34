"""Mistakes that are made before the first step."""

import math
from collections.abc import Iterator

from shardcheck.data.facts import UnevenlyWritten, Unfilled
from shardcheck.data.trace import Difference
from shardcheck.judge.agreement import split_at_start
from shardcheck.judge.cause import TRAINING, TRAINING_OR_CRASH, Diagnosis, cause
from shardcheck.judge.copies import wrong_copies
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import at, subject
from shardcheck.judge.uncompared import redrawn_at

# Two draws of this many elements from one distribution have norms well within a factor of 2.
_ENOUGH_FOR_STATISTICS = 64


@cause(
    "uninitialised-tensor",
    mistake="A parameter or buffer is never filled after meta initialisation and `to_empty`, so "
    "it holds whatever was in memory. Non-persistent buffers, which no checkpoint restores, are "
    "the usual ones.",
    evidence="Ranks run with empty memory set to NaN, and the tensor still holds it at the first "
    "forward.",
    fix="initialise or load it after to_empty.",
)
def uninitialised_tensor(evidence: Evidence) -> Iterator[Diagnosis]:
    facts = _unfilled(evidence)
    if names := dict.fromkeys(name for fact in facts for name in fact.names):
        emptied = facts[0].emptied_at
        source = f", from `to_empty`{at(emptied)}" if emptied else ""
        yield Diagnosis(
            "finite",
            f"{subject(names, 'is', 'are')} never initialised\n"
            f"The first forward finds empty memory there{source}.",
            names,
            explains=TRAINING_OR_CRASH,
            location=emptied,
        )


def _unfilled(evidence: Evidence) -> list[Unfilled]:
    """A buffer that may be scratch space counts only if the first loss is not finite."""
    starts_broken = any(not math.isfinite(loss) for loss in evidence.fsdp.losses[:1])
    return [f for f in evidence.fsdp.each(Unfilled) if starts_broken or not f.may_be_scratch]


@cause(
    "replica-init",
    mistake="Ranks that should hold the same values, such as HSDP's replicas, are seeded "
    "differently or not at all, and never synchronised. They train as different models.",
    evidence="Two ranks hold the same part of a tensor, with different values, before step 1.",
    fix="build the model from one seed on all ranks, or broadcast rank 0's weights "
    "(sync_module_states=True in FSDP1).",
)
def replica_init(evidence: Evidence) -> Iterator[Diagnosis]:
    split = split_at_start(evidence.fsdp)
    if split is None or not evidence.layout.units:
        return
    # A parameter that trains outside every unit drifts apart even from equal first values, so it
    # is left to `unsynced-parameter`. See [Note: Precedence between rules].
    names = [n for n in split.names if evidence.unit_of(n) or n not in evidence.in_use]
    if names := [name for name in names if name not in evidence.untied]:
        yield Diagnosis(
            "ranks-agree",
            f"Ranks {split.ranks[0]} and {split.ranks[1]} start from different weights\n"
            f"{subject(names, 'differs', 'differ')} before the first step.",
            names,
            explains=TRAINING,
            step=0,
            rank=split.ranks[1],
            location=evidence.wrapped_at,
        )


@cause(
    "partial-load",
    mistake="Weights are loaded on one rank only, and never broadcast. FSDP cuts each rank's shard "
    "from that rank's own copy, so the model is part checkpoint and part random.",
    evidence="The ranks' whole copies of a weight differ, and one rank has written to its copy "
    "more often than another.",
    fix="load on every rank, or broadcast: sync_module_states=True in FSDP1, and in FSDP2 "
    "set_model_state_dict with broadcast_from_rank0=True.",
)
def partial_load(evidence: Evidence) -> Iterator[Diagnosis]:
    fact = evidence.reference.first(UnevenlyWritten)
    if fact and evidence.comparisons and not (_unfilled(evidence) or split_at_start(evidence.fsdp)):
        yield Diagnosis(
            "ranks-agree",
            f"{subject(fact.names, 'is', 'are')} not loaded on every rank\n"
            f"Ranks 0 and {fact.rank} cut their shards from different weights.",
            fact.names,
            step=0,
            rank=fact.rank,
            location=evidence.wrapped_at,
        )


@cause(
    "sharded-init",
    mistake="Weights are initialised or loaded after wrapping by code that takes a shard for the "
    "whole tensor, or that no longer finds the parameters. The model starts from other weights.",
    evidence="The first weights or buffers differ from the reference's, and the two runs did not "
    "draw them at the same line from the same distribution.",
    fix="initialise before wrapping, or load with torch.distributed.checkpoint's "
    "set_model_state_dict.",
)
def sharded_init(evidence: Evidence) -> Iterator[Diagnosis]:
    if _unfilled(evidence) or evidence.untied or split_at_start(evidence.fsdp):
        return
    redrawn = redrawn_at(evidence, "start")
    # A copy of the weights starts when it is first called, and may have gone wrong before.
    until = min((each.step for each in wrong_copies(evidence)), default=math.inf)
    names = []
    for start in [c for c in evidence.comparisons if c.point == "start" and c.step <= until]:
        for name, difference in start.differences.items():
            parameter = evidence.layout.parameters.get(name)
            numel = parameter.numel if parameter else 0
            is_another_draw = name in redrawn and _has_a_like_norm(difference, numel)
            # The reference has nothing to say of a tensor that it never filled.
            if math.isfinite(difference.size) and not (difference.is_noise or is_another_draw):
                names.append(name)
    if names:
        yield Diagnosis(
            "updates-match",
            f"{subject(names, 'starts', 'start')} from other values with FSDP than without\n"
            "A write to the weights after they are sharded is lost, or lands on a shard.",
            names,
            step=0,
        )


def _has_a_like_norm(difference: Difference, numel: int) -> bool:
    """Whether the two tensors could come from one distribution, going by their norms."""
    norm = math.hypot(difference.ratio * difference.size, difference.residual)
    return numel < _ENOUGH_FOR_STATISTICS or difference.size / 2 <= norm <= difference.size * 2
