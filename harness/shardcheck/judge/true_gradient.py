"""The checks that rest on the tape, and what its rules read from it. See [Note: The tape]."""

from collections.abc import Iterator
from typing import NamedTuple

from shardcheck.data.gradients import NotTaped, Replayed, UpdatesNotReplayed
from shardcheck.data.trace import Comparison
from shardcheck.judge.cause import Symptom
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import at, subject


def first_wrong(evidence: Evidence) -> Replayed | None:
    """The first step in which a gradient is provably not the true one."""
    return next((each for each in evidence.replayed if each.wrong and not each.caveat), None)


def has_diverged(evidence: Evidence, step: int) -> bool:
    """Whether the reference has shown a wrong gradient by this step. Its rules then speak."""
    first = evidence.divergence
    return first is not None and first.step + (not first.is_of_gradients) <= step


def why_skipped(evidence: Evidence) -> str | None:
    """Why the tape does not vouch for the gradients, as a sentence. None if it does."""
    if fact := evidence.fsdp.first(NotTaped) or (
        evidence.replay and evidence.replay.first(NotTaped)
    ):
        return f"The tape cannot follow this program: {fact.reason}."
    for replayed in evidence.replayed:
        if replayed.unjudged:
            name, reason = next(iter(replayed.unjudged.items()))
            return f"The tape cannot judge {subject(replayed.unjudged)}. For {name}, {reason}."
        if replayed.wrong and replayed.caveat:
            return (
                f"The tape cannot judge {subject(replayed.wrong)}. The gradient is not the true "
                f"one, but {replayed.caveat}."
            )
    judged = {name for replayed in evidence.replayed for name in replayed.fits}
    if not judged:
        return "The tape saw no optimizer step on the model's parameters."
    trained = evidence.in_optimizer & evidence.with_gradient
    if missed := [name for name in evidence.trainable if name in trained - judged]:
        return f"The tape ended before the optimizer of {subject(missed)} took a step."
    return None


def true_gradient(evidence: Evidence) -> Iterator[Symptom] | None:
    if (replayed := first_wrong(evidence)) is None:
        return None if why_skipped(evidence) else iter(())
    name = replayed.wrong[0]
    symptom = Symptom(
        "true-gradient",
        f"The gradient of {subject(replayed.wrong)} is not the true one at step {replayed.step}\n"
        f"That of {name} {how_wrong(replayed, name)}.{_whereabouts(evidence, replayed)}",
        parameters=tuple(replayed.wrong),
        step=replayed.step,
        is_consequence=has_diverged(evidence, replayed.step),
        location=replayed.fits[name].reduced_at,
    )
    return iter([symptom])


def how_wrong(replayed: Replayed, name: str) -> str:
    fit, error = replayed.fits[name], replayed.error(name)
    if fit.has_true_direction:
        return f"is {fit.ratio / replayed.scale:.4g} times the true one"
    if not (fit.ratio or fit.residual):
        return "is missing or zero"
    return f"is off by {error:.0%}" if error >= 0.01 else f"is off by {error:.1e} of its norm"


def _whereabouts(evidence: Evidence, replayed: Replayed) -> str:
    """How far back from the loss the gradient is still right."""
    wrong = set(replayed.wrong)
    if wrong == replayed.fits.keys():
        return ""
    last = [name for name in evidence.layout.parameters if name in wrong][-1:]
    text = (
        f"\nThe last such parameter in the model is {last[0]}." if last and len(wrong) > 1 else ""
    )
    if around := [each for each in replayed.passages if wrong <= each.parameters]:
        nearest = min(around, key=lambda each: len(each.parameters))
        text += (
            f"\nThe nearest collective after it is the {nearest.operation}{at(nearest.location)}."
        )
    return text


class Factor(NamedTuple):
    """All gradients are this multiple of those of the loss's true mean."""

    value: float
    whole: int
    """The whole number that it is, or whose inverse it is."""
    may_be_ranks: bool
    may_be_micro_batches: bool
    needs_one_rank: bool
    """The loss reads as a sum of weighted means, so only a run on one rank can show a mistake."""


def overall_factor(evidence: Evidence) -> Factor | None:
    """A factor that is the number of ranks or of micro-batches. Any other may be a loss weight.

    So may one in the loss that equals such a number. A run on one rank tells which it is:

        on 2 ranks          factor   on one rank
        loss / world_size   1/2      1             the number of ranks
        0.5 * loss          1/2      1/2           a weight
    """
    steps = [each for each in evidence.replayed if each.terms]
    if not steps or any(each.wrong or each.unjudged for each in steps):
        return None
    first, alone = steps[0], evidence.on_one_rank
    if first.factor is None or (whole := round(max(first.factor, 1 / first.factor))) == 1:
        return None
    value = whole if first.factor > 1 else 1 / whole

    def has_it(replayed: Replayed) -> bool:
        return replayed.is_close(replayed.factor or 1, value)

    if not all(map(has_it, steps)):
        return None
    ranks, passes = evidence.fsdp.world_size, first.micro_batches
    is_in_loss = any(first.is_close(first.scale, each) for each in (1, 1 / passes))
    if is_in_loss and evidence.is_model_parallel:  # Ranks with one loss count as one.
        ranks = len({step.loss for step in evidence.fsdp.steps[0] if step.has_scalar_loss})
    totals = [abs(first.scale) * each for each in (*first.term_weights, sum(first.term_weights))]
    is_weighted = any(first.is_close(each, 1) for each in totals[0 if is_in_loss else -1 :])
    may_be_ranks = ranks % whole == 0 and not (alone and has_it(alone))
    may_be_micro_batches = whole == passes and not (is_weighted or (alone and may_be_ranks))
    if passes > 1 < ranks and whole == ranks * passes:
        may_be_ranks = may_be_micro_batches = True
    if not (may_be_ranks or may_be_micro_batches):
        return None
    return Factor(value, whole, may_be_ranks, may_be_micro_batches, is_weighted and not alone)


def tape_notes(evidence: Evidence) -> Iterator[str]:
    if not evidence.unmirrored:
        if reason := why_skipped(evidence):
            yield reason
            factors = {unit.settings.divide_factor for unit in evidence.layout.units}
            if len(factors) == 1 and (factor := factors.pop()) not in (
                None,
                evidence.fsdp.world_size,
            ):
                yield f"Every unit divides its gradients by {factor:g}. The loss must fit that."
    elif evidence.replayed:
        yield f"There is no reference, as {evidence.unmirrored.reason}."
        if any(each.is_rewritten for each in evidence.replayed):
            yield "The program rewrites gradients after backward. They were checked before that."
        if whole_updates(evidence) is None:
            fact = evidence.replay and evidence.replay.first(UpdatesNotReplayed)
            why = fact.reason if fact else "none was replayed that stands out from rounding"
            yield f"The updates were not checked: {why}."


def whole_updates(evidence: Evidence) -> Iterator[Symptom] | None:
    """`updates-match` where there is no reference: the same optimizer, on whole tensors."""
    comparisons = list(evidence.replay.each(Comparison)) if evidence.replay else []
    for comparison in comparisons:
        wrong = {name: each for name, each in comparison.differences.items() if not each.is_noise}
        if names := sorted(wrong, key=lambda name: -wrong[name].in_tolerances):
            worst = wrong[names[0]]
            symptom = Symptom(
                "updates-match",
                f"The update of {subject(names)} is not the optimizer's on whole tensors\n"
                f"For {names[0]} the difference is {worst.distance:.1e} in a norm of "
                f"{worst.size:.1e}; rounding explains {worst.tolerance:.1e}.",
                parameters=tuple(names),
                step=comparison.step,
                stage="update",
                is_consequence=any(e.unsynchronised or e.wrong for e in evidence.replayed),
            )
            return iter([symptom])
    differences = (each for c in comparisons for each in c.differences.values())
    is_visible = any(each.size > each.tolerance for each in differences)
    has_stopped = evidence.replay and evidence.replay.first(UpdatesNotReplayed)
    return iter(()) if is_visible and not has_stopped else None
