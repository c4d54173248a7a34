"""The checks on losses, gradients and weights. Each says what was seen, and never why."""

import math
from collections.abc import Collection, Iterator

from shardcheck.data.finding import Severity
from shardcheck.data.parallelism import Parallelism
from shardcheck.judge.agreement import first_split
from shardcheck.judge.cause import Symptom
from shardcheck.judge.endings import failures
from shardcheck.judge.evidence import Evidence, Mismatch
from shardcheck.judge.phrases import ranks_named, subject
from shardcheck.judge.state import state_differs
from shardcheck.judge.true_gradient import first_wrong


def loss_curve(evidence: Evidence) -> Iterator[Symptom]:
    # A loss can be near zero by cancellation, so the largest sets the scale of its rounding.
    losses = [abs(step.loss) for step in evidence.reference.rank_steps if math.isfinite(step.loss)]
    scale = max(losses, default=0.0)
    for number in evidence.compared_steps:
        if number > len(evidence.reference.steps):
            continue
        for rank, ours in enumerate(evidence.optimizer_steps[number]):
            theirs = evidence.reference.steps[number - 1][rank]
            neither_is_finite = not (math.isfinite(ours.loss) or math.isfinite(theirs.loss))
            if neither_is_finite or abs(ours.loss - theirs.loss) <= ours.loss_noise * scale:
                continue
            yield Symptom(
                "loss-curve",
                f"The loss leaves the reference's at step {number}\n"
                f"On rank {rank} it is {ours.loss:.7g} with FSDP and {theirs.loss:.7g} without.",
                step=number,
                rank=rank,
                is_consequence=_diverged_before(evidence, number + 1),
            )
            return


def gradients_arrive(evidence: Evidence) -> Iterator[Symptom]:
    mismatched = evidence.mismatched("backward", "step") - evidence.with_gradient
    if lost := tuple(name for name in evidence.layout.parameters if name in mismatched):
        first = _first_with(evidence, lost, of_gradients=True)
        yield Symptom(
            "gradients-arrive",
            f"{subject(lost, 'gets', 'get')} a gradient without FSDP, and none with it",
            parameters=lost,
            step=first.step,
            is_consequence=_diverged_before(evidence, first.step),
        )
    expected = evidence.expected
    unused = [n for n in evidence.trainable if not (n in evidence.in_use or expected.is_unused(n))]
    if expected.is_script:
        # A script may keep a second model, such as a teacher, without freezing it.
        unused = [name for name in unused if name in evidence.in_optimizer]
    if unused:
        declare = "" if expected.is_script else ", or list it in the scenario's `unused`"
        yield Symptom(
            "gradients-arrive",
            f"{subject(unused, 'gets', 'get')} no gradient, with or without FSDP\n"
            f"The loss does not depend on it. If that is meant, freeze it{declare}.",
            severity=_error_unless_third_party(evidence),
            parameters=tuple(unused),
        )


def weights_change(evidence: Evidence) -> Iterator[Symptom]:
    mismatched = evidence.mismatched("update") - evidence.moved
    if static := tuple(name for name in evidence.layout.parameters if name in mismatched):
        first = _first_with(evidence, static, of_gradients=False)
        yield Symptom(
            "weights-change",
            f"{len(static)} of {len(evidence.trainable)} parameters never change with FSDP\n"
            f"{subject(static, 'moves', 'move')} in the reference.",
            parameters=static,
            step=first.step,
            is_consequence=_diverged_before(evidence, first.step)
            or _ends_in_a_crash(evidence, first),
        )
    elif not (evidence.moved or evidence.never_stepped or evidence.is_only_warming_up):
        yield Symptom(
            "weights-change",
            "The model is static: no weight ever changes",
            parameters=tuple(evidence.trainable),
            step=1,
        )


def _first_with(evidence: Evidence, names: Collection[str], of_gradients: bool) -> Mismatch:
    alike = (each for each in evidence.mismatches if each.is_of_gradients == of_gradients)
    return next(each for each in alike if not set(each.names).isdisjoint(names))


def gradients_match(evidence: Evidence) -> Iterator[Symptom]:
    if found := [each for each in evidence.mismatches if each.is_of_gradients]:
        yield _describe_mismatch(evidence, found[0], "gradient")


def updates_match(evidence: Evidence) -> Iterator[Symptom]:
    if found := [each for each in evidence.mismatches if not each.is_of_gradients]:
        yield _describe_mismatch(evidence, found[0], "update")
    yield from state_differs(evidence)


def _describe_mismatch(evidence: Evidence, found: Mismatch, quantity: str) -> Symptom:
    name, worst = next(iter(found.differences.items()))
    when = {
        "backward": "It is wrong as soon as backward ends.",
        "step": "It is wrong when it reaches the optimizer.",
        "update": "Its gradient was right.",
    }
    return Symptom(
        "gradients-match" if found.is_of_gradients else "updates-match",
        f"The {quantity} of {subject(found.names)} leaves the reference's at step {found.step}\n"
        f"For {name} the difference is {worst.distance:.1e} in a norm of {worst.size:.1e}; "
        f"rounding explains {worst.tolerance:.1e}.\n{when[found.point]}",
        parameters=found.names,
        step=found.step,
        is_consequence=found is not evidence.divergence or _ends_in_a_crash(evidence, found),
    )


def ranks_agree(evidence: Evidence) -> Iterator[Symptom]:
    if split := first_split(evidence.fsdp):
        when = f"from step {split.step}" if split.step else "before the first step"
        yield Symptom(
            "ranks-agree",
            f"{ranks_named(split.ranks).capitalize()} disagree on {subject(split.names)} {when}",
            parameters=split.names,
            step=split.step,
            rank=split.ranks[1],
            stage=None if split.step else "first-weights",
            is_consequence=_diverged_before(evidence, split.step + 1),
        )


def finite(evidence: Evidence) -> Iterator[Symptom]:
    """Reports the first gradient or weight that is not finite, or else the first such loss."""
    found = list(_all_not_finite(evidence))
    in_tensors = [symptom for symptom in found if symptom.parameters]
    yield from (in_tensors or found)[:1]


def _all_not_finite(evidence: Evidence) -> Iterator[Symptom]:
    for number, ranks in evidence.optimizer_steps.items():
        for rank, step in enumerate(ranks):
            gradients = tuple(n for n, norm in step.applied.items() if not math.isfinite(norm))
            weights = tuple(n for n, each in step.weights.items() if not math.isfinite(each.norm))
            if names := gradients or weights:
                what = f"The {'gradient' if gradients else 'weight'} of {subject(names)}"
            elif not math.isfinite(step.loss):
                what = "The loss"
            else:
                continue
            yield Symptom(
                "finite",
                f"{what} is not finite at step {number}, on rank {rank}",
                # The loss alone may be harmless: a mean over no tokens is NaN, with zero gradient.
                severity="error" if names else _error_unless_third_party(evidence),
                parameters=names,
                step=number,
                rank=rank,
                is_consequence=_diverged_before(evidence, number),
            )


def sharded(evidence: Evidence) -> Iterator[Symptom]:
    """Warns of units that shard nothing. A model with no unit is left to the `not-sharded` rule."""
    units = evidence.layout.units
    is_split = any(each.splits_the_model for each in evidence.fsdp.each(Parallelism))
    if units and evidence.fsdp.world_size == 1:
        message = "With a single rank nothing is sharded or averaged"
        yield Symptom("sharded", message, "check with two ranks or more.", severity="warning")
    elif units and all(unit.settings.shards == 1 < unit.settings.replicas for unit in units):
        if is_split:
            return
        message = "Every unit is NO_SHARD, so each rank holds the whole model"
        how = "use FULL_SHARD" if evidence.version == 1 else "give the mesh more than one shard"
        yield Symptom("sharded", message, f"{how} to save memory.", severity="warning")


def _error_unless_third_party(evidence: Evidence) -> Severity:
    return "warning" if evidence.expected.is_third_party else "error"


def _ends_in_a_crash(evidence: Evidence, found: Mismatch) -> bool:
    """Only the reference may then have run the lines that follow the optimizer's step."""
    is_last = found.point == "update" and found.step == len(evidence.fsdp.whole.steps)
    return is_last and any(ending.kind == "raised" for ending in evidence.fsdp.endings)


def _diverged_before(evidence: Evidence, step: int) -> bool:
    firsts = (evidence.divergence, first_wrong(evidence) if evidence.unmirrored else None)
    return any(first.step < step for first in firsts if first)


def joined_batch(joined: Evidence) -> Iterator[Symptom]:
    yield from failures(joined.leader, "joined-batch")
    gradients = [each for each in joined.all_comparisons if each.point == "step"]
    differences = gradients[0].differences if gradients else {}
    # A larger batch is summed in another order, so single tensors may exceed their tolerance.
    # The norm over the whole model is judged instead.
    distance = math.hypot(*(each.distance for each in differences.values()))
    tolerance = math.hypot(*(each.tolerance for each in differences.values()))
    size = math.hypot(*(each.size for each in differences.values()))
    if not distance <= tolerance:  # NaN fails too.
        yield Symptom(
            "joined-batch",
            "The gradient differs from that of one process on the joined batch\n"
            f"The difference is {distance:.1e} in a norm of {size:.1e}.",
            parameters=tuple(name for name, each in differences.items() if not each.is_noise),
            step=1,
        )
