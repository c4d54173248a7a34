"""Mistakes in how gradients are scaled and clipped."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from shardcheck.data.facts import OutputModified, Unfrozen, Untied
from shardcheck.data.schedule import Clipped, NormTaken, OverflowChecked
from shardcheck.data.trace import Difference, Step
from shardcheck.judge.cause import GRADIENTS, TRAINING, TRAINING_OR_CRASH, Diagnosis, cause
from shardcheck.judge.causes.parallelism import unequal_clips
from shardcheck.judge.causes.weighting import wrong_factors
from shardcheck.judge.evidence import Evidence, Mismatch
from shardcheck.judge.peers import Peers
from shardcheck.judge.phrases import at, listed, subject

# Two ranks' clipping factors are the same if they differ by less than this fraction.
_SAME_FACTOR = 1e-4
# Any two numbers are multiples of each other, so a common ratio needs this many elements.
_FEWEST_ELEMENTS = 3
# Ranks may add up the same squares in different orders.
_SAME_NORM = 1e-3
_SUM_OVER_PARTS = (
    "sum the squared norm over all parts of the model, counting each replica once, and pass its "
    "root to clip_grads_with_norm_."
)


@cause(
    "local-clip",
    mistake="The gradient is clipped by the norm of this rank's shard, as when "
    "`torch.nn.utils.clip_grad_norm_` is used on FSDP1, on hand-made shards or on one stage of a "
    "pipeline. Ranks clip too little, and unequally.",
    evidence="Gradients are right after backward. Each rank then multiplies all of its own by one "
    "factor, which is larger than the reference's or differs between ranks. If the clip has yet to "
    "act: the ranks give torch different norms, or clip unequally once the loss is magnified.",
    fix="use the wrapper's own model.clip_grad_norm_(max_norm).",
)
def local_clip(evidence: Evidence) -> Iterator[Diagnosis]:
    found = (unequal_clips, _clip_that_bit, _clip_by_own_norm, _provoked_clip)
    yield from itertools.islice((each for rule in found for each in rule(evidence)), 1)


def _clip_that_bit(evidence: Evidence) -> Iterator[Diagnosis]:
    first = _unexplained_gradients(evidence)
    if not (first and (factors := _local_clipping(evidence, first))):
        return
    ours, theirs = factors
    clipped = evidence.fsdp.first(Clipped)
    yield Diagnosis(
        "gradients-match",
        "Each rank clips by the norm of its own shard\n"
        f"At step {first.step} the ranks scale by {listed(f'{each:.3g}' for each in ours)}; "
        f"the whole gradient's norm calls for {theirs:.3g}.",
        first.names,
        explains=GRADIENTS,
        fix=_fix_for_shards(evidence),
        step=first.step,
        location=clipped.location if clipped else None,
    )


def _clip_by_own_norm(evidence: Evidence) -> Iterator[Diagnosis]:
    """Ranks that must clip alike gave torch different norms, be they below the limit."""
    trace, peers = evidence.fsdp.whole, Peers(evidence)
    by_step: dict[int, dict[int, list[Clipped]]] = defaultdict(lambda: defaultdict(list))
    for rank in range(trace.world_size):
        for call in trace.of_rank(rank, Clipped):
            if call.can_bite:
                by_step[call.step][rank].append(call)
    for step, by_rank in sorted(by_step.items()):
        for rank, other in itertools.combinations(by_rank, 2):
            for ours, theirs in _matching_calls(by_rank[rank], by_rank[other]):
                if _have_one_norm(ours, theirs, other):
                    continue
                are_shards = any(peers.hold_other_shards(rank, other, n) for n in ours.names)
                if are_shards and other not in ours.mesh and ours.norm is not None:
                    part, fix = "shard", _fix_for_shards(evidence)
                elif ours.is_of_all and theirs.is_of_all and peers.hold_other_parts(rank, other):
                    part, fix = "part of the model", _SUM_OVER_PARTS
                else:
                    continue
                how = f"leaves rank {other}'s gradients out of rank {rank}'s norm"
                if ours.norm is not None and theirs.norm is not None:
                    how = f"takes the norm for {ours.norm:.4g} on rank {rank} and for "
                    how += f"{theirs.norm:.4g} on rank {other}"
                names, first = ours.names | theirs.names, evidence.divergence
                yield Diagnosis(
                    "gradients-match",
                    f"Each rank clips by the norm of its own {part}\n"
                    f"At step {step} the clip{at(ours.location)} {how}. The ranks clip too "
                    f"little, and unequally, whenever the whole norm is above {ours.max_norm:g}.",
                    [name for name in evidence.layout.parameters if name in names],
                    explains=TRAINING if first and first.point == "step" else (),
                    fix=fix,
                    step=step,
                    location=ours.location,
                )
                return


def _matching_calls(
    ours: list[Clipped], theirs: list[Clipped]
) -> Iterator[tuple[Clipped, Clipped]]:
    """The calls of two ranks, in one step, that are the same clip."""
    # In reverse, so that the first call that covers a parameter stands for it.
    own, others = (
        {n: call for call in reversed(side) for n in call.names} for side in (ours, theirs)
    )
    yield from dict.fromkeys((own[name], others[name]) for name in sorted(own.keys() & others))
    if ours[0].is_of_all and theirs[0].is_of_all:
        yield ours[0], theirs[0]


def _have_one_norm(ours: Clipped, theirs: Clipped, their_rank: int) -> bool:
    if ours.norm is None or theirs.norm is None:
        return their_rank in ours.mesh
    has_overflowed = not math.isfinite(ours.norm + theirs.norm)
    return has_overflowed or math.isclose(ours.norm, theirs.norm, rel_tol=_SAME_NORM)


def may_clip_by_hand(evidence: Evidence) -> bool:
    """Whether the program takes a gradient's norm, and nothing has shown what it does with it."""
    trace = evidence.fsdp
    if trace.world_size == 1 or evidence.went_wrong or not trace.first(NormTaken):
        return False
    return not any(each.can_bite for each in trace.each(Clipped)) and not any(
        unequal_clips(evidence)
    )


def _provoked_clip(evidence: Evidence) -> Iterator[Diagnosis]:
    """A clip that is written by hand shows itself only when it bites."""
    for found in unequal_clips(evidence.provoked) if evidence.provoked else ():
        headline, _, detail = found.message.partition("\n")
        yield replace(
            found,
            check="gradients-match",
            message=f"{headline}\nIn a second run, the loss was magnified. {detail}",
            explains=(),
        )


def _fix_for_shards(evidence: Evidence) -> str:
    return "" if evidence.version == 1 else "give clip_grad_norm_ the DTensors, not their shards."


def _local_clipping(evidence: Evidence, first: Mismatch) -> tuple[list[float], float] | None:
    """If the ranks clipped by their own norms: each rank's factor, and the reference's."""
    completed = min(len(evidence.fsdp.steps), len(evidence.reference.steps))
    if first.point != "step" or first.step > completed or len(first.names) < 2:
        return None
    ranks = [step for step in evidence.fsdp.steps[first.step - 1] if any(step.reduced.values())]
    found = [_common_factor(step, first.names) for step in ranks]
    theirs = _common_factor(evidence.reference.steps[first.step - 1][0], first.names)
    ours = [factor for factor in found if factor]
    # A power of two comes from a loss scaler's unscaling. Clipping almost never gives one.
    if not (ours and theirs) or len(ours) < len(found) or math.log2(theirs).is_integer():
        return None
    unequal = max(ours) > min(ours) * (1 + _SAME_FACTOR)
    unclipped = all(math.log2(factor).is_integer() for factor in ours)
    return (ours, theirs) if (unequal or unclipped) and theirs < max(ours) <= 1 else None


def _common_factor(step: Step, names: Collection[str]) -> float | None:
    """The factor that scaled all these gradients between backward and the optimizer, if one did."""
    factors = [step.applied.get(n, 0.0) / step.reduced[n] for n in names if step.reduced.get(n)]
    if factors and all(math.isclose(each, factors[0], rel_tol=1e-2) for each in factors):
        return factors[0]
    return None


@cause(
    "local-overflow",
    mistake="Each rank's loss scaler looks for an overflow in its own shards only, as the plain "
    "GradScaler does under FSDP1. A rank that finds one skips the step and halves its scale alone, "
    "and from then on the ranks unscale one sum of gradients by different numbers.",
    evidence="The scaler's flag passes through no collective that reaches the ranks with the other "
    "parts of the gradient.",
    fix="use ShardedGradScaler, from torch.distributed.fsdp.sharded_grad_scaler.",
)
def local_overflow(evidence: Evidence) -> Iterator[Diagnosis]:
    trace = evidence.fsdp.whole
    for fact, rank, other in itertools.islice(_uninformed(evidence), 1):
        fix = ""
        if evidence.version != 1:
            fix = "all-reduce the scaler's found_inf over these ranks, between unscale_ and step."
        elif fact.is_for_fused:
            fix = (
                "use ShardedGradScaler, and an optimizer that is not fused: for a fused one, "
                "even that scaler does not share the flag."
            )
        has_happened = any(len({step.skipped for step in ranks}) > 1 for ranks in trace.steps)
        yield Diagnosis(
            "gradients-match",
            "The loss scaler does not tell the other ranks of an overflow\n"
            f"{fact.kind}{at(fact.location)} decides on rank {rank} without rank {other}, which "
            "holds other gradients. After an overflow in one of them, the other takes the step "
            "and keeps its scale.",
            explains=TRAINING_OR_CRASH if has_happened else (),
            fix=fix,
            location=fact.location,
        )


def _uninformed(evidence: Evidence) -> Iterator[tuple[OverflowChecked, int, int]]:
    """Each scaler with its rank, and a rank of whose overflow it would not hear."""
    trace, peers = evidence.fsdp.whole, Peers(evidence)
    groups = {group for fact in trace.each(OverflowChecked) for group in fact.groups}
    for rank, other in itertools.permutations(range(trace.world_size), 2):
        informed = _connected(rank, groups)
        for fact in () if other in informed else trace.of_rank(rank, OverflowChecked):
            # A replica of the other rank's shards would find the same overflow.
            has_other_shards = any(
                all(peers.hold_other_shards(other, each, name) for each in informed)
                for name in fact.names
            )
            if has_other_shards or all(peers.hold_other_parts(other, each) for each in informed):
                yield fact, rank, other


def _connected(rank: int, groups: Collection[Collection[int]]) -> set[int]:
    """The ranks that a chain of these groups links to this one, as the dimensions of a mesh do."""
    reached = {rank}
    for _ in groups:
        reached = reached.union(*(group for group in groups if not reached.isdisjoint(group)))
    return reached


@cause(
    "gradient-scale",
    mistake="A unit's gradient is divided twice, or by the wrong number. AdamW all but hides it, "
    "until clipping or another optimizer does not. A warning if all gradients are off alike, "
    "by the number of ranks or of micro-batches.",
    evidence="Every wrong gradient is the same multiple of the reference's, or of the true one.",
    fix="divide each unit's gradient once, by the number of ranks: check "
    "set_gradient_divide_factor, communication hooks and gradient hooks.",
)
def gradient_scale(evidence: Evidence) -> Iterator[Diagnosis]:
    yield from wrong_factors(evidence)
    first = _unexplained_gradients(evidence)
    if first is None or (first.point == "step" and any(local_clip.rule(evidence))):
        return
    by_unit: dict[str, dict[str, Difference]] = {}
    for name, difference in first.differences.items():
        if unit := evidence.unit_of(name):
            by_unit.setdefault(unit, {})[name] = difference
    ratios, names = {}, list[str]()
    for unit, differences in by_unit.items():
        elements = sum(evidence.layout.parameters[name].numel for name in differences)
        ratios[unit] = _common_ratio(differences) if elements >= _FEWEST_ELEMENTS else None
        names += differences
    # If another unit is wrong in some other way, a common ratio is only a coincidence.
    if ratios and all(ratios.values()) and not _spares_some(evidence, first, ratios):
        unit, ratio = next(iter(ratios.items()))
        yield Diagnosis(
            "gradients-match",
            f"The gradient of {subject(ratios)} has the wrong scale\n"
            f"In {unit} it is {ratio:.4g} times the reference's, in the same direction.",
            names,
            explains=GRADIENTS,
            is_local=True,
            step=first.step,
        )


def _spares_some(evidence: Evidence, first: Mismatch, ratios: Mapping[str, float | None]) -> bool:
    """Whether a gradient in one of these units has the right size. A reduction treats all alike."""
    steps = evidence.reference.steps
    norms = steps[first.step - 1][0].reduced if first.step <= len(steps) else {}
    points = (c for c in evidence.comparisons if (c.step, c.point) == (first.step, first.point))
    seen = {name: each for point in points for name, each in point.differences.items()}
    for name, norm in norms.items():
        ratio, each = ratios.get(evidence.unit_of(name) or ""), seen.get(name)
        if norm and ratio and (each is None or each.distance < abs(ratio - 1) * each.size / 2):
            return True
    return False


def _common_ratio(differences: Mapping[str, Difference]) -> float | None:
    """The one multiple of the reference that all these gradients are, within rounding."""
    worst = next(iter(differences.values()))
    ratio = worst.ratio
    if not ratio * worst.size > worst.tolerance:  # The gradient is zero, reversed or NaN.
        return None
    for each in differences.values():
        distance = math.hypot(each.residual, (each.ratio - ratio) * each.size)
        if not distance <= each.tolerance * max(1, ratio):
            return None
    return ratio


def _unexplained_gradients(evidence: Evidence) -> Mismatch | None:
    """The first mismatch, if it is in gradients and no other rule has evidence of its cause.

    Those other faults change a gradient's norm too. See [Note: Precedence between rules].
    """
    first = evidence.divergence
    if first is None or not first.is_of_gradients:
        return None
    if any(evidence.fsdp.first(fact) for fact in (OutputModified, Unfrozen, Untied)):
        return None
    return first if all(map(evidence.unit_of, first.names)) else None


@cause(
    "same-batches",
    mistake="Every rank gets the same data. The extra ranks add nothing, and a gradient that is "
    "never averaged looks right. A warning.",
    evidence="At every step, the model's inputs are identical on all ranks.",
    fix="give each rank its own batches: a DistributedSampler, or the scenario's generator.",
)
def same_batches(evidence: Evidence) -> Iterator[Diagnosis]:
    steps = evidence.optimizer_steps.values()
    # The ranks that work on one copy of the model are meant to share their batch.
    together = max((each.ranks_in_a_model for each in evidence.replayed), default=1)
    is_known = evidence.replayed or not evidence.unmirrored
    if (
        is_known
        and evidence.fsdp.world_size > together
        and steps
        and all(map(_is_one_batch, steps))
    ):
        message = "All ranks get the same batches, so averaging went untested"
        yield Diagnosis("gradients-match", message, severity="warning")


def _is_one_batch(ranks: Collection[Step]) -> bool:
    """Where the inputs have no digest, equal losses stand in for equal inputs."""
    return len({step.loss if step.inputs is None else step.inputs for step in ranks}) == 1
