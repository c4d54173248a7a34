"""Mistakes that are made before the first step."""

import math
from array import array
from collections.abc import Hashable, Iterator

from shardcheck.data.facts import UnevenlyWritten, Unfilled
from shardcheck.data.trace import Start
from shardcheck.judge.agreement import split_at_start
from shardcheck.judge.cause import TRAINING, TRAINING_OR_CRASH, Diagnosis, cause
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import at, ranks_named, subject
from shardcheck.judge.state import first_weights_differ, unfilled

# Fewer distinct values in a sample may be a constant, a mask or an identity.
_FEWEST_VALUES = 4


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
    facts = unfilled(evidence)
    if names := dict.fromkeys(name for fact in facts for name in fact.names):
        emptied = facts[0].emptied_at
        source = f", from `to_empty`{at(emptied)}" if emptied else ""
        run = evidence.fsdp
        ranks = [rank for rank in range(run.world_size) if run.of_rank(rank, Unfilled)]
        where = "there" if len(ranks) == run.world_size else f"there on {ranks_named(ranks)}"
        fix = ""
        if names.keys().isdisjoint(evidence.layout.parameters):
            fix = (
                "compute the buffer again after to_empty, on every rank. No state dict restores "
                "one that is non-persistent."
            )
        yield Diagnosis(
            "finite",
            f"{subject(names, 'is', 'are')} never initialised\n"
            f"The first forward finds empty memory {where}{source}.",
            names,
            explains=TRAINING_OR_CRASH,
            fix=fix,
            rank=ranks[0],
            location=emptied,
        )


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
    "more often than another, or has replaced the numbers that it drew.",
    fix="load on every rank, or broadcast: sync_module_states=True in FSDP1, and in FSDP2 "
    "set_model_state_dict with broadcast_from_rank0=True.",
)
def partial_load(evidence: Evidence) -> Iterator[Diagnosis]:
    fact = evidence.reference.first(UnevenlyWritten)
    if fact and evidence.comparisons and not (unfilled(evidence) or split_at_start(evidence.fsdp)):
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
    if symptom := first_weights_differ(evidence):
        why = "A write to the weights after they are sharded is lost, or lands on a shard."
        yield Diagnosis.of(symptom, explains=(), why=why)


@cause(
    "identical-shards",
    mistake="Each rank initialises its own shard from the same seed, so a weight starts out as "
    "copies of one block, and its rows have fewer distinct features than it seems. A warning.",
    evidence="Two ranks hold different parts of a weight, with the same values, which are neither "
    "constant nor repeated without FSDP too.",
    fix="initialise before wrapping, or add the rank's shard index to the seed while the shards "
    "are drawn. Initialising the DTensor itself does that on CUDA, but not on a CPU mesh.",
)
def identical_shards(evidence: Evidence) -> Iterator[Diagnosis]:
    holders: dict[tuple[str, int], dict[Hashable, int]] = {}
    for rank in range(evidence.fsdp.world_size):
        for start in evidence.fsdp.of_rank(rank, Start):
            for name, sample in start.weights.items():
                is_varied = len(set(array("d", sample.values))) >= _FEWEST_VALUES
                if is_varied and math.isfinite(sample.norm):
                    holders.setdefault((name, sample.digest), {}).setdefault(sample.region, rank)
    twins = {name: list(ranks.values()) for (name, _), ranks in holders.items() if len(ranks) > 1}
    if evidence.comparisons:
        # A weight that is the same without FSDP repeats itself on purpose.
        starts = (each.differences for each in evidence.comparisons if each.point == "start")
        twins = {name: twins[name] for found in starts for name in found if name in twins}
    else:
        # Replicas of a plain tensor that have drifted apart would pass for shards here.
        fits = (each.fits for each in evidence.replayed if not each.wrong)
        sharded = {name for found in fits for name in found if found[name].is_sharded}
        twins = {name: ranks for name, ranks in twins.items() if name in sharded}
    if twins and not first_weights_differ(evidence):
        name, ranks = next(iter(twins.items()))
        yield Diagnosis(
            "sharded",
            f"The shards of {subject(twins)} start out identical\n"
            f"{ranks_named(ranks).capitalize()} hold equal values in different parts of {name}.",
            twins,
            severity="warning",
            step=0,
        )
