"""The opt-in `resume` check: does a run that is saved and restored go on as an unbroken one?"""

from collections.abc import Iterator, Sequence

from shardcheck.data.trace import Step, Trace
from shardcheck.judge.agreement import largest_gap
from shardcheck.judge.cause import Symptom
from shardcheck.judge.endings import failures
from shardcheck.judge.evidence import Resumption
from shardcheck.judge.phrases import subject

# As a fraction of the step's update. Two runs of one program are identical on the CPU, but GPU
# kernels may differ in the last bits.
_TOLERANCE = 1e-3


def resume(unbroken: Trace, resumption: Resumption) -> Iterator[Symptom]:
    yield from failures(resumption.until_saved, "resume")
    if resumption.restored is None:
        return
    yield from failures(resumption.restored, "resume")
    if found := _first_difference(unbroken.steps[resumption.after :], resumption.restored.steps):
        steps_since_restoring, names = found
        number = resumption.after + steps_since_restoring
        yield Symptom(
            "resume",
            f"Restored, {subject(names, 'leaves', 'leave')} the unbroken run at step {number}",
            "save and load all the state that training depends on.",
            parameters=names,
            step=number,
        )


def differs_before_saving(unbroken: Trace, resumption: Resumption) -> bool:
    """If so, the program is not repeatable, and a later difference is not the checkpoint's."""
    return _first_difference(unbroken.steps, resumption.until_saved.steps) is not None


def _first_difference(
    left: Sequence[Sequence[Step]], right: Sequence[Sequence[Step]]
) -> tuple[int, tuple[str, ...]] | None:
    """The first step, from 1, after which two FSDP runs hold different weights, and their FQNs."""
    for number, (left_ranks, right_ranks) in enumerate(zip(left, right, strict=False), start=1):
        names: list[str] = []
        for one, other in zip(left_ranks, right_ranks, strict=True):
            names += [name for name in one.weights if _differs(name, one, other)]
        if names:
            return number, tuple(dict.fromkeys(names))
    return None


def _differs(name: str, left: Step, right: Step) -> bool:
    ours, theirs = left.weights[name], right.weights[name]
    if ours.digest == theirs.digest:
        return False
    update_gap = left.moved[name] - right.moved[name]
    gaps = largest_gap(ours, theirs), ours.norm - theirs.norm, update_gap
    return not all(abs(gap) <= _TOLERANCE * left.moved[name] for gap in gaps)
