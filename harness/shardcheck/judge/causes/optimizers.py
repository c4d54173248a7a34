"""Mistakes in what the optimizer holds, and in how it treats it."""

from collections import Counter
from collections.abc import Iterator, Mapping

from shardcheck.data.facts import (
    OptimizerSeen,
    ReplicasCounted,
    RoundedAwayUpdates,
    ShardsAdded,
    Unfrozen,
    Wrapped,
)
from shardcheck.data.trace import Trace
from shardcheck.judge.cause import TRAINING, TRAINING_OR_CRASH, UPDATES, Diagnosis, cause
from shardcheck.judge.causes.parallelism import clips_by_another_norm, mixed_shards
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import at, subject
from shardcheck.judge.uncompared import redrawn_at

# With fewer elements than this, half of a parameter may stand still by chance.
_FEWEST_ELEMENTS = 8


@cause(
    "stale-optimizer",
    mistake="The optimizer is built before FSDP replaces the parameters, and keeps the old "
    "tensors. Gradients arrive and the weights stand still.",
    evidence="The optimizer holds tensors that are no longer the model's, and parameters with a "
    "gradient are in no optimizer.",
    fix="build the optimizer after the model is wrapped, from the wrapped model's parameters.",
)
def stale_optimizer(evidence: Evidence) -> Iterator[Diagnosis]:
    if not ((stale := _stale_optimizer(evidence)) and _left_out(evidence)):
        return
    # A gradient may be zero only because another weight stands still, as behind a LoRA factor.
    idle = evidence.in_use - evidence.in_optimizer - evidence.moved
    names = [name for name in evidence.layout.parameters if name in idle]
    wrapped, first = evidence.fsdp.first(Wrapped), evidence.divergence
    if stale.built_before_fsdp and wrapped:
        call = "`fully_shard`" if evidence.version == 2 else "FullyShardedDataParallel"
        why = f"The optimizer was built{at(stale.built_at)}, before {call}{at(wrapped.location)}."
    else:
        why = f"The optimizer{at(stale.built_at)} holds tensors that have since been replaced."
    yield Diagnosis(
        "weights-change",
        f"The optimizer does not hold {len(names)} of the {len(evidence.trainable)} parameters\n"
        f"{why}\n{subject(names, 'is', 'are')} never updated.",
        names,
        # `optimizer.zero_grad()` misses these parameters too, so from step 2 gradients pile up.
        explains=TRAINING if first and first.step > 1 else UPDATES,
        step=1,
        location=stale.built_at,
    )


def _stale_optimizer(evidence: Evidence) -> OptimizerSeen | None:
    # Only `orphans` count. A replaced tensor that still gets a gradient is half of a broken tie.
    return next((seen for seen in evidence.fsdp.each(OptimizerSeen) if seen.orphans), None)


def _left_out(evidence: Evidence) -> list[str]:
    """The parameters that get a gradient, are in no optimizer, and are not updated by hand."""
    idle = evidence.with_gradient - evidence.in_optimizer - evidence.moved
    return [name for name in evidence.layout.parameters if name in idle]


@cause(
    "not-optimized",
    mistake="A parameter gets a gradient, and no optimizer was given it. It never trains, and its "
    "gradient costs memory and traffic. A warning.",
    evidence="With and without FSDP, the parameter has a gradient and is in no optimizer.",
    fix="pass it to the optimizer, or freeze it.",
)
def not_optimized(evidence: Evidence) -> Iterator[Diagnosis]:
    wanted = _settings(evidence.reference, 0)
    names = [n for n in _left_out(evidence) if n not in wanted and n not in _unfrozen(evidence)]
    if names and evidence.in_optimizer and not _stale_optimizer(evidence):
        message = f"{subject(names, 'gets', 'get')} a gradient, but no optimizer holds it"
        yield Diagnosis("weights-change", message, names, severity="warning")


@cause(
    "optimizer-groups",
    mistake="Parameter groups are chosen by shape or name after FSDP1 has flattened everything, "
    "so every tensor looks like a bias. Gradients are right and updates are not.",
    evidence="A parameter has other hyperparameters with FSDP than without.",
    fix="choose the groups before wrapping, and wrap with use_orig_params=True.",
)
def optimizer_groups(evidence: Evidence) -> Iterator[Diagnosis]:
    if _stale_optimizer(evidence) or not evidence.comparisons:
        return
    changes: dict[str, str] = {}
    for rank in range(evidence.fsdp.world_size):
        ours, theirs = _settings(evidence.fsdp, rank), _settings(evidence.reference, rank)
        for name, wanted in theirs.items():
            if name not in evidence.with_gradient:
                continue
            if name not in evidence.in_optimizer:
                changes[name] = "is in no group with FSDP"
            for key, value in ours.get(name, {}).items():
                if value != wanted.get(key, value):
                    changes.setdefault(name, f"has {key}={value} with FSDP, {wanted[key]} without")
    if changes:
        seen = evidence.fsdp.first(OptimizerSeen)
        name, change = next(iter(changes.items()))
        yield Diagnosis(
            "updates-match",
            f"{subject(changes, 'is', 'are')} in the wrong optimizer group\n{name} {change}.",
            changes,
            explains=UPDATES,
            is_local=True,
            location=seen.built_at if seen else None,
        )


def _settings(trace: Trace, rank: int) -> dict[str, Mapping[str, object]]:
    """The hyperparameters of each parameter, over all the optimizers of one rank."""
    settings: dict[str, Mapping[str, object]] = {}
    for seen in trace.of_rank(rank, OptimizerSeen):
        settings |= seen.settings
    return settings


@cause(
    "shards-added",
    mistake="An all_reduce from the days of DDP is kept. FSDP has averaged the gradients already, "
    "and each rank holds other elements of them, so it adds up values that are unrelated.",
    evidence="The ranks put different parts of one tensor into a sum, and the run then leaves the "
    "reference.",
    fix="remove that all_reduce: FSDP keeps gradients and weights in step by itself.",
)
def shards_added(evidence: Evidence) -> Iterator[Diagnosis]:
    first, fact = evidence.divergence, evidence.reference.first(ShardsAdded)
    if first and fact and first.point != "backward":
        yield Diagnosis(
            "gradients-match" if first.is_of_gradients else "updates-match",
            f"An all_reduce adds up different shards of {subject(first.names)}\n"
            f"Each rank puts other elements into the one{at(fact.location)}.",
            first.names,
            explains=TRAINING,
            step=first.step,
            location=fact.location,
        )
    else:
        yield from mixed_shards(evidence)


@cause(
    "replicas-counted",
    mistake="Under HSDP or tensor parallelism, a gradient's norm is summed over all ranks, which "
    "counts each replica again. Clipping then begins too early. A warning, as it may be meant.",
    evidence="A sum over the ranks is a whole multiple of the gradient's squared norm, or the true "
    "norm after clipping is not the same in each step.",
    fix="sum over the mesh's shard dimension only, or divide by the number of replicas.",
)
def replicas_counted(evidence: Evidence) -> Iterator[Diagnosis]:
    if evidence.comparisons and (fact := evidence.reference.first(ReplicasCounted)):
        yield Diagnosis(
            "gradients-match",
            f"A gradient norm counts each shard {fact.times} times\n"
            f"The sum{at(fact.location)} runs over the replicas too.",
            severity="warning",
            location=fact.location,
        )
    else:
        yield from clips_by_another_norm(evidence)


@cause(
    "low-precision-weights",
    mistake="The master weights are bf16 or fp16, so an update below half of a weight's last bit "
    "is rounded away, at every step.",
    evidence="In some parameter, most elements that have a gradient never move.",
    fix="keep the model in fp32, and let FSDP's mixed-precision policy compute in 16 bits.",
)
def low_precision_weights(evidence: Evidence) -> Iterator[Diagnosis]:
    # Elements of each parameter, over all ranks: those with a gradient, and those that never moved.
    total, stuck = Counter[str](), Counter[str]()
    for rank in range(evidence.fsdp.world_size):
        if facts := evidence.fsdp.of_rank(rank, RoundedAwayUpdates):
            for name, (with_gradient, never_moved) in facts[-1].counts.items():
                if name in evidence.in_optimizer:
                    total[name] += with_gradient
                    stuck[name] += never_moved
    large = [name for name in evidence.trainable if total[name] >= _FEWEST_ELEMENTS]
    # Under stochastic rounding a weight moves seldom, but on average by the whole update.
    drawn = redrawn_at(evidence, "update")
    names = [name for name in large if stuck[name] >= total[name] / 2 and name not in drawn]
    if names and not evidence.is_only_warming_up:
        dtype = evidence.layout.parameters[names[0]].dtype
        yield Diagnosis(
            "weights-change",
            f"The updates of {subject(names)} are rounded away\nThe weights are {dtype}, and "
            f"{stuck.total() / total.total():.0%} of the elements with a gradient never move.",
            names,
            explains={"weights-change"},
        )


@cause(
    "late-unfreeze",
    mistake="A parameter is unfrozen after the first forward, by when FSDP has settled which "
    "gradients it reduces, and how.",
    evidence="A parameter that was frozen at the first forward is trainable later, and the run "
    "then crashes, leaves the reference, or does not update it.",
    fix="make it trainable before wrapping, and hold it still with a learning rate of 0.",
)
def late_unfreeze(evidence: Evidence) -> Iterator[Diagnosis]:
    facts = evidence.fsdp.of_rank(0, Unfrozen)
    if not facts:
        return
    names, since, first = _unfrozen(evidence), facts[0].step, evidence.divergence
    idle = [name for name in _left_out(evidence) if name in names]
    goes_wrong_afterwards = first.step >= since if first else not evidence.fsdp.finished
    if idle and not first:
        yield Diagnosis(
            "weights-change",
            f"{subject(idle, 'is', 'are')} unfrozen after the first forward\n"
            "The optimizer was built without it, so it still does not train.",
            idle,
            fix="give it to the optimizer from the start, or with add_param_group.",
            step=since,
        )
    elif goes_wrong_afterwards:
        yield Diagnosis(
            "gradients-match" if first else "completes",
            f"{subject(names, 'is', 'are')} unfrozen after the first forward\n"
            f"From step {since} on, FSDP does not train as the reference does.",
            names,
            explains=TRAINING if evidence.fsdp.finished else TRAINING_OR_CRASH,
            step=since,
        )


def _unfrozen(evidence: Evidence) -> list[str]:
    return [name for fact in evidence.fsdp.of_rank(0, Unfrozen) for name in fact.names]
