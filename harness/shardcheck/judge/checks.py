"""The checks on losses, gradients and weights. Each says what was seen, and never why."""

import math
from collections.abc import Iterator

from shardcheck.data.facts import OptimizerSeen
from shardcheck.data.finding import Severity
from shardcheck.judge.agreement import first_split
from shardcheck.judge.cause import Symptom
from shardcheck.judge.evidence import Evidence, Mismatch
from shardcheck.judge.phrases import ranks_named, subject

_LOOK_AT_GRADIENTS = "look for code that treats a shard, or its gradient, as the whole tensor."
_LOOK_AT_UPDATES = (
    "look for an optimizer, or code around it, that depends on a tensor's shape or norm: "
    "under FSDP it may see only a shard."
)


def loss_curve(evidence: Evidence) -> Iterator[Symptom]:
    # A loss can be near zero by cancellation, so the largest sets the scale of its rounding.
    losses = (step.loss for ranks in evidence.reference.steps for step in ranks)
    scale = max((abs(loss) for loss in losses if math.isfinite(loss)), default=0.0)
    for number in evidence.compared_steps:
        theirs = evidence.reference.steps[number - 1 : number]
        for rank, (a, b) in enumerate(
            zip(evidence.taken[number], *theirs, strict=True) if theirs else ()
        ):
            both_broken = not (math.isfinite(a.loss) or math.isfinite(b.loss))
            if not (both_broken or abs(a.loss - b.loss) <= a.loss_noise * scale):
                yield Symptom(
                    "loss-curve",
                    "error",
                    f"The loss leaves the reference's at step {number}\n"
                    f"On rank {rank} it is {a.loss:.7g} with FSDP and {b.loss:.7g} without.",
                    "look for code in the loss that reads a weight's shard as the whole tensor.",
                    step=number,
                    rank=rank,
                    is_consequence=_follows(evidence, number + 1),
                )
                return


def gradients_arrive(evidence: Evidence) -> Iterator[Symptom]:
    mismatched = evidence.mismatched("backward", "step") - evidence.with_gradient
    if lost := tuple(name for name in evidence.layout.parameters if name in mismatched):
        yield Symptom(
            "gradients-arrive",
            "error",
            f"{subject(lost, 'gets', 'get')} a gradient without FSDP, and none with it",
            "make sure that the last backward before each step synchronises gradients.",
            parameters=lost,
            step=next(each.step for each in evidence.mismatches if mismatched & set(each.names)),
        )
    expected = evidence.expected
    unused = tuple(
        name
        for name in evidence.trainable
        if name not in evidence.in_use
        and not expected.is_unused(name)
        # A script may keep a second model, such as a teacher, without freezing it.
        and (name in evidence.held or not expected.is_script)
    )
    if unused:
        declare = "" if expected.is_script else ", or list it in the scenario's `unused`"
        yield Symptom(
            "gradients-arrive",
            _unless_third_party(evidence),
            f"{subject(unused, 'gets', 'get')} no gradient, with or without FSDP",
            f"if that is meant, freeze it{declare}; if not, see why the loss does not use it.",
            parameters=unused,
        )


def weights_change(evidence: Evidence) -> Iterator[Symptom]:
    mismatched = evidence.mismatched("update") - evidence.moved
    static = tuple(name for name in evidence.layout.parameters if name in mismatched)
    if static:
        yield Symptom(
            "weights-change",
            "error",
            f"{len(static)} of {len(evidence.trainable)} parameters never change with FSDP\n"
            f"{subject(static, 'moves', 'move')} in the reference.",
            "make sure that the optimizer holds the wrapped model's parameters.",
            parameters=static,
            step=next(each.step for each in evidence.mismatches if mismatched & set(each.names)),
        )
    elif not (evidence.moved or evidence.never_stepped or is_only_warming_up(evidence)):
        yield Symptom(
            "weights-change",
            "error",
            "The model is static: no weight ever changes",
            "check the learning rate, and that the optimizer steps on the model's gradients.",
            parameters=tuple(evidence.trainable),
            step=1,
        )


def is_only_warming_up(evidence: Evidence) -> bool:
    groups = [g for seen in evidence.fsdp.each(OptimizerSeen) for g in seen.settings.values()]
    return len(evidence.taken) == 1 and {group.get("lr") for group in groups} == {0}


def gradients_match(evidence: Evidence) -> Iterator[Symptom]:
    if first := next((each for each in evidence.mismatches if each.is_of_gradients), None):
        yield _mismatch(evidence, first, "gradient", _LOOK_AT_GRADIENTS)


def updates_match(evidence: Evidence) -> Iterator[Symptom]:
    if first := next((each for each in evidence.mismatches if not each.is_of_gradients), None):
        yield _mismatch(evidence, first, "update", _LOOK_AT_UPDATES)


def _mismatch(evidence: Evidence, found: Mismatch, quantity: str, fix: str) -> Symptom:
    name, worst = next(iter(found.differences.items()))
    when = {
        "backward": "It is wrong as soon as backward ends.",
        "step": "It is wrong when it reaches the optimizer.",
        "update": "Its gradient was right.",
    }
    return Symptom(
        f"{quantity}s-match",
        "error",
        f"The {quantity} of {subject(found.names)} leaves the reference's at step {found.step}\n"
        f"For {name} the difference is {worst.distance:.1e} in a norm of {worst.size:.1e}; "
        f"rounding explains {worst.tolerance:.1e}.\n{when[found.point]}",
        fix,
        parameters=found.names,
        step=found.step,
        is_consequence=found is not evidence.divergence,
    )


def ranks_agree(evidence: Evidence) -> Iterator[Symptom]:
    if split := first_split(evidence.fsdp):
        when = f"from step {split.step}" if split.step else "before the first step"
        yield Symptom(
            "ranks-agree",
            "error",
            f"{ranks_named(split.ranks).capitalize()} disagree on {subject(split.names)} {when}",
            "look for code that changes a weight or its gradient differently on each rank.",
            parameters=split.names,
            step=split.step,
            rank=split.ranks[1],
            is_consequence=_follows(evidence, split.step + 1),
        )


def finite(evidence: Evidence) -> Iterator[Symptom]:
    warning = None
    for number, ranks in evidence.taken.items():
        for rank, step in enumerate(ranks):
            weights = {name: sample.norm for name, sample in step.weights.items()}
            for quantity, norms in (("gradient", step.applied), ("weight", weights)):
                if names := tuple(n for n, norm in norms.items() if not math.isfinite(norm)):
                    what = f"The {quantity} of {subject(names)}"
                    yield _not_finite(evidence, what, "error", number, rank, names)
                    return
            if warning is None and not math.isfinite(step.loss):
                # A mean over no tokens is NaN, and still gives a gradient of zero.
                warning = _not_finite(
                    evidence, "The loss", _unless_third_party(evidence), number, rank
                )
    if warning:
        yield warning


def _not_finite(
    evidence: Evidence,
    what: str,
    severity: Severity,
    step: int,
    rank: int,
    names: tuple[str, ...] = (),
) -> Symptom:
    return Symptom(
        "finite",
        severity,
        f"{what} is not finite at step {step}, on rank {rank}",
        "look for a batch with no targets, a rate that is too high, or fp16 with no loss scaler.",
        parameters=names,
        step=step,
        rank=rank,
        is_consequence=_follows(evidence, step),
    )


def sharded(evidence: Evidence) -> Iterator[Symptom]:
    """A missing unit has a cause of its own; these are units that split nothing."""
    units = evidence.layout.units
    whole = tuple(unit.name for unit in units if unit.settings.shards == 1)
    if units and evidence.world_size == 1:
        message = "With a single rank nothing is sharded or averaged"
        yield Symptom("sharded", "warning", message, "check with two ranks or more.")
    elif whole and len(whole) == len(units):
        message = "Every unit is NO_SHARD, so each rank holds the whole model"
        yield Symptom("sharded", "warning", message, "use FULL_SHARD to save memory.")


def _unless_third_party(evidence: Evidence) -> Severity:
    return "warning" if evidence.expected.is_third_party else "error"


def _follows(evidence: Evidence, step: int) -> bool:
    return evidence.divergence is not None and evidence.divergence.step < step
