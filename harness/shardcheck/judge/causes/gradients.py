"""Mistakes in the size of the gradients."""

import math
from collections.abc import Collection, Iterator, Mapping

from shardcheck.data.facts import Clipped, OutputModified, Unfrozen, Untied
from shardcheck.data.trace import Difference, Step
from shardcheck.judge.cause import GRADIENTS, Diagnosis, cause
from shardcheck.judge.evidence import Evidence, Mismatch
from shardcheck.judge.extras import joined_batch
from shardcheck.judge.loops import uneven_tokens
from shardcheck.judge.phrases import listed, subject

_SAME_FACTOR = 1e-4
# Any two numbers are multiples of each other; three in one proportion are evidence.
_FEWEST_ELEMENTS = 3


@cause(
    "local-clip",
    mistake="The gradient is clipped by the norm of this rank's shard, as when "
    "`torch.nn.utils.clip_grad_norm_` is used on FSDP1. Ranks clip too little, and unequally.",
    evidence="Gradients are right after backward. Each rank then multiplies all of its own by one "
    "factor, which is larger than the reference's.",
    fix="use the wrapper's own model.clip_grad_norm_(max_norm).",
)
def local_clip(evidence: Evidence) -> Iterator[Diagnosis]:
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
    """The factors of the ranks, and that of the reference."""
    completed = min(len(evidence.fsdp.steps), len(evidence.reference.steps))
    if first.point != "step" or first.step > completed or len(first.names) < 2:
        return None
    ranks = [step for step in evidence.fsdp.steps[first.step - 1] if any(step.reduced.values())]
    found = [_common_factor(step, first.names) for step in ranks]
    theirs = _common_factor(evidence.reference.steps[first.step - 1][0], first.names)
    ours = [factor for factor in found if factor]
    # Undoing a loss scale multiplies by a power of two, and clipping all but never does.
    if not (ours and theirs) or len(ours) < len(found) or math.log2(theirs).is_integer():
        return None
    unequal = max(ours) > min(ours) * (1 + _SAME_FACTOR)
    unclipped = all(math.log2(factor).is_integer() for factor in ours)
    return (ours, theirs) if (unequal or unclipped) and theirs < max(ours) <= 1 else None


def _common_factor(step: Step, names: Collection[str]) -> float | None:
    """By which the program multiplied these gradients between backward and the optimizer."""
    factors = [step.applied.get(n, 0.0) / step.reduced[n] for n in names if step.reduced.get(n)]
    if factors and all(math.isclose(each, factors[0], rel_tol=1e-2) for each in factors):
        return factors[0]
    return None


@cause(
    "gradient-scale",
    mistake="A unit's gradient is divided twice, or by the wrong number. AdamW all but hides it, "
    "until clipping or another optimizer does not.",
    evidence="Every wrong gradient of the unit is the same multiple of the reference's.",
    fix="divide each unit's gradient once, by the number of ranks: check "
    "set_gradient_divide_factor, communication hooks and gradient hooks.",
)
def gradient_scale(evidence: Evidence) -> Iterator[Diagnosis]:
    first = _unexplained_gradients(evidence)
    if first is None or _local_clipping(evidence, first):
        return
    by_unit: dict[str, dict[str, Difference]] = {}
    for name, difference in first.differences.items():
        if unit := evidence.unit_of(name):
            by_unit.setdefault(unit, {})[name] = difference
    ratios = {
        unit: ratio
        for unit, differences in by_unit.items()
        if sum(evidence.layout.parameters[name].numel for name in differences) >= _FEWEST_ELEMENTS
        and (ratio := _common_ratio(differences))
    }
    # Where other units are wrong in other ways, a multiple is a coincidence of the model.
    if ratios and len(ratios) == len(by_unit):
        unit, ratio = next(iter(ratios.items()))
        names = [name for each in ratios for name in by_unit[each]]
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
    clearest = next(iter(differences.values()))
    ratio = clearest.ratio
    if not ratio * clearest.size > clearest.tolerance:
        return None
    fits = all(
        math.hypot(each.residual, (each.ratio - ratio) * each.size)
        <= each.tolerance * max(1, ratio)
        for each in differences.values()
    )
    return ratio if fits else None


def _unexplained_gradients(evidence: Evidence) -> Mismatch | None:
    """Other faults change a gradient's size too, or reach every gradient through clipping."""
    first = evidence.divergence
    if first is None or not first.is_of_gradients:
        return None
    if any(evidence.fsdp.first(fact) for fact in (OutputModified, Unfrozen, Untied)):
        return None
    return first if all(map(evidence.unit_of, first.names)) else None


@cause(
    "uneven-token-mean",
    mistake="Each rank takes its own mean over a different number of tokens, so the tokens of "
    "short batches weigh more. Found in a script, or with `Scenario(joined=True)`.",
    evidence="The gradient differs from that of one process on the joined batch, whose loss is a "
    "weighted mean of the ranks' losses, not the plain one. In a script, each rank's cross-entropy "
    "weighs the same in backward, over very different numbers of tokens.",
    fix="sum the loss over tokens, and divide by the mean number of tokens over all ranks.",
)
def uneven_token_mean(evidence: Evidence) -> Iterator[Diagnosis]:
    yield from uneven_tokens(evidence)
    joined = evidence.joined
    if not (joined and joined.fsdp.finished and joined.fsdp.steps and joined.reference.steps):
        return
    whole, mean = joined.fsdp.losses[0], joined.reference.losses[0]
    losses = [step.loss for step in joined.reference.steps[0]]
    symptom = next(joined_batch(evidence), None)
    if symptom and whole != mean and min(losses) <= whole <= max(losses):
        yield Diagnosis(
            "joined-batch",
            "The ranks' tokens are weighted unequally\n"
            f"The mean of the ranks' losses is {mean:.6g}; the joined batch has {whole:.6g}.",
            symptom.parameters,
            explains=("joined-batch",),
        )


@cause(
    "same-batches",
    mistake="Every rank gets the same data. The extra ranks add nothing, and a gradient that is "
    "never averaged looks right. A warning.",
    evidence="At every step, the model's inputs are identical on all ranks.",
    fix="give each rank its own batches: a DistributedSampler, or the scenario's generator.",
)
def same_batches(evidence: Evidence) -> Iterator[Diagnosis]:
    inputs = [
        {step.loss if step.inputs is None else step.inputs for step in ranks}
        for ranks in evidence.taken.values()
    ]
    if (
        evidence.topology.data_parallel_size > 1
        and inputs
        and all(len(each) == 1 for each in inputs)
    ):
        message = "All ranks get the same batches, so averaging went untested"
        yield Diagnosis("gradients-match", message, severity="warning")
