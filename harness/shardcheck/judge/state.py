"""Where the runs differ in what no gradient or update shows: first weights, copies and buffers."""

import math
from collections.abc import Iterator

from shardcheck.data.facts import Unfilled
from shardcheck.data.finding import Severity, Stage
from shardcheck.data.trace import Difference
from shardcheck.judge.agreement import split_at_start
from shardcheck.judge.buffers import wrong_buffers
from shardcheck.judge.cause import Symptom
from shardcheck.judge.copies import wrong_copies
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import ranks_named, subject
from shardcheck.judge.uncompared import redrawn_at

# Two draws of this many elements from one distribution have norms well within a factor of 2.
_ENOUGH_FOR_STATISTICS = 64
# The ratio of the norms of two normal draws of n elements has a deviation of 1 / sqrt(n). The
# margin, and the floor, are for sparse weights and heavy tails.
_DEVIATIONS, _NARROWEST_FACTOR = 16, 1.25


def state_differs(evidence: Evidence) -> Iterator[Symptom]:
    found = (first_weights_differ(evidence), copy_differs(evidence), buffers_differ(evidence))
    yield from (each for each in found if each and each.severity == "error")


def first_weights_differ(evidence: Evidence) -> Symptom | None:
    if unfilled(evidence) or evidence.untied or split_at_start(evidence.fsdp):
        return None
    redrawn = redrawn_at(evidence, "start")
    # A copy of the weights starts when it is first called, and may have gone wrong before.
    until = min((each.step for each in wrong_copies(evidence)), default=math.inf)
    names = []
    for start in [c for c in evidence.comparisons if c.point == "start" and c.step <= until]:
        for name, difference in start.differences.items():
            parameter = evidence.layout.parameters.get(name)
            numel = parameter.numel if parameter else 0
            is_another_draw = name in redrawn and _has_a_like_norm(difference, numel)
            # The reference has nothing to say of a tensor that it never filled.
            if math.isfinite(difference.size) and not (difference.is_noise or is_another_draw):
                names.append(name)
    if not names:
        return None
    message = f"{subject(names, 'starts', 'start')} from other values with FSDP than without"
    return _symptom(message, tuple(names), 0, "first-weights")


def unfilled(evidence: Evidence) -> list[Unfilled]:
    """A buffer that may be scratch space counts only if the first loss is not finite."""
    starts_broken = any(not math.isfinite(loss) for loss in evidence.fsdp.losses[:1])
    return [f for f in evidence.fsdp.each(Unfilled) if starts_broken or not f.may_be_scratch]


def _has_a_like_norm(difference: Difference, numel: int) -> bool:
    """Whether the two tensors could come from one distribution, going by their norms."""
    if numel < _ENOUGH_FOR_STATISTICS:
        return True
    norm = math.hypot(difference.ratio * difference.size, difference.residual)
    factor = min(2, max(_NARROWEST_FACTOR, 1 + _DEVIATIONS / math.sqrt(numel)))
    return difference.size / factor <= norm <= difference.size * factor


def copy_differs(evidence: Evidence) -> Symptom | None:
    if not (found := wrong_copies(evidence)):
        return None
    wrong = found[0]
    where = f" on {ranks_named(wrong.ranks)}" if wrong.ranks else ""
    headline = {
        "still": f"never changes with FSDP{where}",
        "partial": f"has only the shards of {ranks_named(wrong.ranks or [0])}",
        "other": f"leaves the reference's at step {wrong.step}{where}",
    }[wrong.kind]
    seen = {
        "still": f"Without FSDP, it follows {subject(wrong.names)}",
        "partial": f"Without FSDP, it has all of {subject(wrong.names)}",
        "other": f"It differs in {subject(wrong.names)}, though the weights themselves match",
    }[wrong.kind]
    others = [f"`{each.holder}`" for each in found[1:]]
    also = f" {subject(others, 'is', 'are')} wrong too." if others else ""
    message = f"`{wrong.holder}`, a copy of the weights, {headline}\n{seen}.{also}"
    # One rank may keep its own shards only to log how they change.
    severity: Severity = "warning" if wrong.kind == "partial" else "error"
    return _symptom(message, wrong.names, wrong.step, "copy", severity)


def buffers_differ(evidence: Evidence) -> Symptom | None:
    if (wrong := wrong_buffers(evidence)) is None or wrong_copies(evidence):
        return None
    message = (
        f"{subject(wrong.names, 'leaves', 'leave')} the reference's at step {wrong.step}\n"
        "It is a buffer, and the weights still match."
    )
    severity: Severity = "error" if wrong.is_used else "warning"
    return _symptom(message, wrong.names, wrong.step, "buffer", severity, wrong.rank)


def _symptom(
    message: str,
    names: tuple[str, ...],
    step: int,
    stage: Stage,
    severity: Severity = "error",
    rank: int | None = None,
) -> Symptom:
    return Symptom(
        "updates-match",
        message,
        severity=severity,
        parameters=names,
        step=step,
        rank=rank,
        stage=stage,
    )
