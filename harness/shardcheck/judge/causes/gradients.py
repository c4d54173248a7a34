"""Mistakes in how gradients are scaled and clipped."""

import math
from collections.abc import Collection, Iterator, Mapping

from shardcheck.data.facts import Clipped, OutputModified, Unfrozen, Untied
from shardcheck.data.trace import Difference, Step
from shardcheck.judge.cause import GRADIENTS, Diagnosis, cause
from shardcheck.judge.causes.parallelism import unequal_clips
from shardcheck.judge.causes.weighting import wrong_factors
from shardcheck.judge.evidence import Evidence, Mismatch
from shardcheck.judge.phrases import listed, subject

# Two ranks' clipping factors are the same if they differ by less than this fraction.
_SAME_FACTOR = 1e-4
# Any two numbers are multiples of each other, so a common ratio needs this many elements.
_FEWEST_ELEMENTS = 3


@cause(
    "local-clip",
    mistake="The gradient is clipped by the norm of this rank's shard, as when "
    "`torch.nn.utils.clip_grad_norm_` is used on FSDP1, on hand-made shards or on one stage of a "
    "pipeline. Ranks clip too little, and unequally.",
    evidence="Gradients are right after backward. Each rank then multiplies all of its own by one "
    "factor, which is larger than the reference's or differs between ranks.",
    fix="use the wrapper's own model.clip_grad_norm_(max_norm).",
)
def local_clip(evidence: Evidence) -> Iterator[Diagnosis]:
    yield from unequal_clips(evidence)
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
        fix="" if evidence.version == 1 else "give clip_grad_norm_ the DTensors, not their shards.",
        step=first.step,
        location=clipped.location if clipped else None,
    )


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
    if first is None or _local_clipping(evidence, first):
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
    if ratios and all(ratios.values()):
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
