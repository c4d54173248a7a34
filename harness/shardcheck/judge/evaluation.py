"""The check `evaluation-matches`: what the models return without gradients, in the two runs."""

import math
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from shardcheck.data.progress import Evaluated, EvaluationOutput, Saving
from shardcheck.data.trace import Step, Trace
from shardcheck.judge.cause import Symptom
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import at

# FSDP1 may evaluate in another precision than it trains in, as under `summon_full_params`.
_ROUNDINGS = 16


class _Pair(NamedTuple):
    rank: int
    ours: EvaluationOutput
    error: float
    tolerance: float


def evaluation_matches(evidence: Evidence) -> Iterator[Symptom] | None:
    """None if no evaluation could be compared."""
    pairs = list(_pairs(evidence))
    if not pairs or (evidence.control and wrong_evaluation_at(evidence.control)):
        return None
    if (wrong := _first_wrong(pairs)) is None:
        return iter(())
    call = wrong.ours
    symptom = Symptom(
        "evaluation-matches",
        f"{call.module or 'The model'} evaluates to another result with FSDP\n"
        f"On rank {wrong.rank}, the same inputs{at(call.location)} give an output that is off by "
        f"{wrong.error:.1e} of its norm; rounding explains {wrong.tolerance:.1e}.",
        step=call.step,
        rank=wrong.rank,
        location=call.location,
        is_consequence=True,
    )
    return iter([symptom])


def has_evaluated(evidence: Evidence) -> bool:
    """Beside a reference."""
    return bool(evidence.comparisons and evidence.fsdp.whole.first(Evaluated))


def evaluation_notes(evidence: Evidence) -> Iterator[str]:
    if has_evaluated(evidence) and not evidence.divergence and not evaluation_matches(evidence):
        yield (
            "The evaluation's results were not compared. That needs the same inputs and weights in "
            "both runs, and no save between the last step and the evaluation."
        )


def wrong_evaluation_at(evidence: Evidence) -> int | None:
    """The step before whose backward a model first evaluates to another result."""
    wrong = _first_wrong(list(_pairs(evidence)))
    return wrong.ours.step if wrong else None


def _first_wrong(pairs: list[_Pair]) -> _Pair | None:
    wrong = (each for each in pairs if each.error > each.tolerance)
    return min(wrong, key=lambda each: each.ours.step, default=None)


def _pairs(evidence: Evidence) -> Iterator[_Pair]:
    """The calls that both runs made with the same inputs, while their weights were the same."""
    whole = evidence.whole
    if not whole.leader.first(EvaluationOutput):
        return
    last = whole.divergence.step if whole.divergence else math.inf
    # Each point of comparison makes the weights equal for the step that follows it.
    points = (each for each in whole.comparisons if each.point in ("start", "update"))
    equal = {each.step + (each.point == "update") for each in points}
    noise = max((step.loss_noise for step in whole.leader.rank_steps), default=0.0)
    for rank in range(whole.leader.world_size):
        theirs = _by_step(whole.reference, rank)
        for step, calls in _by_step(whole.leader, rank).items():
            others = theirs.get(step, []) if step in equal and step <= last else []
            for ours, other in zip(calls, others, strict=False):
                if (ours.module, ours.inputs) != (other.module, other.inputs):
                    break
                tolerance = _ROUNDINGS * max(noise, ours.epsilon, other.epsilon)
                if noise and (error := _error(ours, other)) is not None:
                    yield _Pair(rank, ours, error, tolerance)


def _by_step(trace: Trace, rank: int) -> dict[int, list[EvaluationOutput]]:
    """Only up to a save, which may merge adapters into what are the reference's own weights."""
    calls: dict[int, list[EvaluationOutput]] = {}
    has_saved = False
    for event in trace.ranks[rank].events:
        if isinstance(event, Saving | Step):
            has_saved = isinstance(event, Saving)
        elif isinstance(event, EvaluationOutput) and not has_saved:
            calls.setdefault(event.step, []).append(event)
    return calls


def _error(ours: EvaluationOutput, theirs: EvaluationOutput) -> float | None:
    """The largest relative distance among the outputs. None if they have other shapes."""
    if [shape for shape, _ in ours.outputs] != [shape for shape, _ in theirs.outputs]:
        return None
    errors = []
    for (_, left), (_, right) in zip(ours.outputs, theirs.outputs, strict=True):
        pairs = zip(array("d", left), array("d", right), strict=True)
        finite = [(mine, reference) for mine, reference in pairs if math.isfinite(reference)]
        distance = math.hypot(*(mine - reference for mine, reference in finite))
        size = math.hypot(*(reference for _, reference in finite))
        # A single number, such as a loss, can be near zero by cancellation.
        size = max(size, 1.0) if len(finite) == 1 else size
        if size:
            errors.append(distance / size if math.isfinite(distance) else math.inf)
    return max(errors, default=None)
