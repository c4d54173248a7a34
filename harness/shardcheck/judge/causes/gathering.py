"""Mistakes about which of its copies of a weight FSDP computes with."""

from collections.abc import Iterator
from itertools import chain

from shardcheck.data.facts import StaleGather
from shardcheck.data.trail import WholeMeetsShard
from shardcheck.judge.cause import TRAINING, TRAINING_OR_CRASH, CheckName, Diagnosis, cause
from shardcheck.judge.crashes import reference_crashes_alike
from shardcheck.judge.endings import culprit
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.origin.findings import origin_of_difference
from shardcheck.judge.phrases import at, listed, subject


@cause(
    "stale-gather",
    mistake="A forward pass that no backward follows leaves a unit gathered: the root, or any that "
    "does not reshard after forward. Its shards are then loaded or updated, and the next pass "
    "still computes with the old gathered weights.",
    evidence="A unit is called while it is still gathered, and its shards have changed meanwhile.",
    fix="under FSDP2, call reshard() on that unit after the earlier pass. Under FSDP1, keep such "
    "weights in inner units with FULL_SHARD.",
)
def stale_gather(evidence: Evidence) -> Iterator[Diagnosis]:
    facts = list(evidence.fsdp.whole.each(StaleGather))
    if not facts:
        return
    first = facts[0]
    alike = (each.names for each in facts if each.gathered_at == first.gathered_at)
    names = list(dict.fromkeys(chain.from_iterable(alike)))
    earlier = f"the one{at(first.gathered_at)}" if first.gathered_at else "the earlier one"
    units = listed(dict.fromkeys(evidence.whole.unit_of(name) or "its unit" for name in names))
    fix = f"call reshard() on {units} after a call like {earlier}, before the weights change."
    if evidence.version == 1:
        fix = (
            "wrap these weights in inner units with FULL_SHARD: FSDP1 leaves the root, and any "
            f"unit with SHARD_GRAD_OP, gathered until backward. Or make no call like {earlier} "
            "before the weights change."
        )
    yield Diagnosis(
        _first_to_fail(evidence),
        f"The forward pass computes with stale values of {subject(names)}\n"
        f"An earlier call{at(first.gathered_at)} left them gathered. Their shards have changed "
        f"since, and the call{at(first.location)} does not gather them again.",
        names,
        explains={*TRAINING, "evaluation-matches"},
        fix=fix,
        location=first.gathered_at,
        stage="gathered-weights",
    )


@cause(
    "lost-write",
    mistake="A weight is changed by rebinding its `.data`, or by writing to its gathered copy. "
    "FSDP goes back to its own shards, which have not changed.",
    evidence="The write changes the reference's weight, and leaves FSDP's shards as they were.",
    fix="write in place, as with param.copy_(value), and to the sharded parameter: between the "
    "optimizer's step and the next forward pass.",
)
def lost_write(evidence: Evidence) -> Iterator[Diagnosis]:
    origin = origin_of_difference(evidence)
    if not (origin and origin.lost_writes):
        return
    write = origin.lost_writes[0]
    how = f"`{write.operator}`{at(write.location)} changes only the gathered copy."
    fix = "write between the optimizer's step and the next forward pass, where it is sharded."
    if write.action == "rebinds":
        how = f"The code{at(write.location)} rebinds `.data`, and FSDP keeps its own memory."
        fix = "copy in place, under torch.no_grad(): param.copy_(value)."
        if evidence.version == 2:
            fix += " Shard a whole value first, with distribute_tensor."
    yield Diagnosis(
        _first_to_fail(evidence),
        f"A write to {subject(origin.names)} never reaches the shards\n{how}",
        origin.names,
        explains={*TRAINING, "evaluation-matches"},
        fix=fix,
        location=write.location,
        stage=origin.stage,
    )


def _first_to_fail(evidence: Evidence) -> CheckName:
    if (first := evidence.divergence) is None:
        return "evaluation-matches"
    return "gradients-match" if first.is_of_gradients else "updates-match"


@cause(
    "unsharded-operand",
    mistake="A tensor with a parameter's whole shape, such as a moving average that was copied "
    "before wrapping or a mask, is combined with that parameter's shard.",
    evidence="An operator outside the model raises on a shard and a tensor of the whole shape.",
    fix="make that tensor after wrapping, from the sharded parameter, as with param.detach()"
    ".clone() or torch.zeros_like(param).",
)
def unsharded_operand(evidence: Evidence) -> Iterator[Diagnosis]:
    if fact := whole_operand(evidence):
        made = f" The tensor was made{at(fact.made_at)}." if fact.made_at else ""
        fix = unsharded_operand.fix
        if evidence.version == 2:
            fix += " Or shard it: distribute_tensor(tensor, param.device_mesh, param.placements)."
        yield Diagnosis(
            "completes",
            f"An unsharded tensor meets the shard of {fact.name}\n"
            f"The code{at(fact.location)} combines the two.{made}",
            [fact.name],
            explains=TRAINING_OR_CRASH,
            fix=fix,
            location=fact.made_at or fact.location,
        )


def whole_operand(evidence: Evidence) -> WholeMeetsShard | None:
    if not (evidence.trail and (crash := culprit(evidence.fsdp))):
        return None
    if reference_crashes_alike(evidence, crash[1]):
        return None
    facts = evidence.trail.evidence.leader.whole.each(WholeMeetsShard)
    return next((fact for fact in facts if fact.location == crash[1].location), None)
