"""Mistakes in how gradients are scaled, clipped, and weighted across ranks."""

import math
import statistics
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from shardcheck.data.events import RankLog
from shardcheck.data.facts import Clipped, OutputModified, TokensWeighed, Unfrozen, Untied
from shardcheck.data.trace import Difference, Step
from shardcheck.judge.cause import GRADIENTS, Diagnosis, cause
from shardcheck.judge.checks import joined_batch
from shardcheck.judge.evidence import Evidence, Mismatch
from shardcheck.judge.phrases import at, listed, subject

# Two ranks' clipping factors are the same if they differ by less than this fraction.
_SAME_FACTOR = 1e-4
# Any two numbers are multiples of each other, so a common ratio needs this many elements.
_FEWEST_ELEMENTS = 3
# The ratio of the ranks' token counts that is worth reporting. Padding and masking make all counts
# differ a little, which only adds noise to the gradient.
_UNEVEN_RATIO = 1.5
# In fewer steps than this, one rank may always have the most tokens by chance.
_FEWEST_STEPS = 4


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
    "uneven-token-mean",
    mistake="Each rank takes its own mean over a different number of tokens, so the tokens of "
    "short batches weigh more. Found in a script, or with `Scenario(joined=True)`.",
    evidence="The gradient differs from that of one process on the joined batch, whose loss is a "
    "weighted mean of the ranks' losses, not the plain one. In a script, each rank's cross-entropy "
    "weighs the same in backward, over very different numbers of tokens.",
    fix="sum the loss over tokens, and divide by the mean number of tokens over all ranks.",
)
def uneven_token_mean(evidence: Evidence) -> Iterator[Diagnosis]:
    yield from _uneven_token_counts(evidence)
    joined = evidence.joined
    if not (joined and joined.leader.finished and joined.leader.steps and joined.reference.steps):
        return
    whole, mean = joined.leader.losses[0], joined.reference.losses[0]
    losses = [step.loss for step in joined.reference.steps[0]]
    symptom = next(joined_batch(joined), None)
    if symptom and whole != mean and min(losses) <= whole <= max(losses):
        yield Diagnosis(
            "joined-batch",
            "The ranks' tokens are weighted unequally\n"
            f"The mean of the ranks' losses is {mean:.6g}; the joined batch has {whole:.6g}.",
            symptom.parameters,
            explains={"joined-batch"},
        )


def _uneven_token_counts(evidence: Evidence) -> Iterator[Diagnosis]:
    """Finds the fault from the token counts of a script's loss, with no run on a joined batch.

    It is an error only if the same rank always has the most tokens: that is a bias, not noise.
    """
    steps = list(zip(*map(_tokens_by_step, evidence.fsdp.ranks), strict=False))
    counts_by_step = []
    for ranks in steps:
        counts, weights = zip(*ranks, strict=True)
        # If each rank takes its own mean, its tokens together weigh the same, however many.
        if all(counts) and all(math.isclose(each, weights[0], rel_tol=1e-2) for each in weights):
            counts_by_step.append(counts)
    ratios = [max(counts) / min(counts) for counts in counts_by_step]
    if len(ratios) <= len(steps) / 2 or (ratio := statistics.median(ratios)) < _UNEVEN_RATIO:
        return
    rank, times = Counter(each.index(max(each)) for each in counts_by_step).most_common(1)[0]
    is_bias = times == len(steps) and times >= _FEWEST_STEPS and min(ratios) >= _UNEVEN_RATIO
    fact = evidence.fsdp.first(TokensWeighed)
    location = fact.location if fact else None
    yield Diagnosis(
        "joined-batch" if is_bias else "gradients-match",
        "The ranks' tokens are weighted unequally\n"
        f"Each rank takes its own mean{at(location)}, "
        f"at first over {listed(counts_by_step[0])} tokens.\n"
        f"In a typical step a token weighs {ratio:.2g} times more on one rank than on another.",
        severity="error" if is_bias else "warning",
        rank=rank if is_bias else None,
        location=location,
    )


def _tokens_by_step(log: RankLog) -> Iterator[tuple[int, float]]:
    """For each step of one rank: the number of tokens, and their total weight in backward."""
    count, weight = 0, 0.0
    for event in log.events:
        if isinstance(event, TokensWeighed):
            count, weight = count + event.count, weight + event.total_weight
        elif isinstance(event, Step):
            yield count, weight
            count, weight = 0, 0.0


@cause(
    "same-batches",
    mistake="Every rank gets the same data. The extra ranks add nothing, and a gradient that is "
    "never averaged looks right. A warning.",
    evidence="At every step, the model's inputs are identical on all ranks.",
    fix="give each rank its own batches: a DistributedSampler, or the scenario's generator.",
)
def same_batches(evidence: Evidence) -> Iterator[Diagnosis]:
    steps = evidence.optimizer_steps.values()
    if evidence.fsdp.topology.data_parallel_size > 1 and steps and all(map(_is_one_batch, steps)):
        message = "All ranks get the same batches, so averaging went untested"
        yield Diagnosis("gradients-match", message, severity="warning")


def _is_one_batch(ranks: Collection[Step]) -> bool:
    """Where the inputs have no digest, equal losses stand in for equal inputs."""
    return len({step.loss if step.inputs is None else step.inputs for step in ranks}) == 1
