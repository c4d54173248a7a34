"""The opt-in checks: `resume` and `joined-batch`."""

import math
from collections.abc import Iterator, Sequence

from shardcheck.data.trace import Step
from shardcheck.judge.agreement import gap
from shardcheck.judge.cause import Symptom
from shardcheck.judge.endings import failures
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import subject

# Two runs of one program are identical on the CPU. GPU kernels may differ in the last bits.
_OF_THE_UPDATE = 1e-3


def resume(evidence: Evidence) -> Iterator[Symptom]:
    if (resumption := evidence.resumption) is None:
        return
    yield from failures(resumption.until_saved, "resume")
    if resumption.restored is None:
        return
    yield from failures(resumption.restored, "resume")
    unbroken = evidence.fsdp.steps[resumption.after :]
    if parting := first_parting(unbroken, resumption.restored.steps):
        number, names = resumption.after + parting[0], parting[1]
        yield Symptom(
            "resume",
            "error",
            f"Restored, {subject(names, 'leaves', 'leave')} the unbroken run at step {number}",
            "save and load all the state that training depends on.",
            parameters=names,
            step=number,
        )


def first_parting(
    left: Sequence[Sequence[Step]], right: Sequence[Sequence[Step]]
) -> tuple[int, tuple[str, ...]] | None:
    """The first step, from 1, after which two FSDP runs hold different weights."""
    for number, pair in enumerate(zip(left, right, strict=False), start=1):
        names = [
            name for a, b in zip(*pair, strict=True) for name in a.weights if _differs(name, a, b)
        ]
        if names:
            return number, tuple(dict.fromkeys(names))
    return None


def _differs(name: str, left: Step, right: Step) -> bool:
    ours, theirs = left.weights[name], right.weights[name]
    if ours.digest == theirs.digest:
        return False
    allowed = _OF_THE_UPDATE * left.moved[name]
    gaps = gap(ours, theirs), ours.norm - theirs.norm, left.moved[name] - right.moved[name]
    return not all(abs(each) <= allowed for each in gaps)


def joined_batch(evidence: Evidence) -> Iterator[Symptom]:
    if (joined := evidence.joined) is None:
        return
    yield from failures(joined.fsdp, "joined-batch")
    # The sums inside a larger batch come in another order, so the model is judged as a whole.
    gradients = [each for each in joined.all_comparisons if each.point == "step"]
    differences = gradients[0].differences if gradients else {}
    distance, tolerance, size = (
        math.hypot(*(getattr(each, part) for each in differences.values()))
        for part in ("distance", "tolerance", "size")
    )
    if not distance <= tolerance:
        names = [name for name, each in differences.items() if not each.is_noise]
        yield Symptom(
            "joined-batch",
            "error",
            "The gradient differs from that of one process on the joined batch\n"
            f"The difference is {distance:.1e} in a norm of {size:.1e}.",
            "make the mean of the ranks' losses equal the loss of the whole batch.",
            parameters=tuple(names),
            step=1,
        )
