"""The opt-in `resume` check: does a run that is saved and restored go on as an unbroken one?"""

from collections.abc import Iterator, Sequence

from shardcheck.data.trace import Step
from shardcheck.judge.agreement import largest_gap
from shardcheck.judge.cause import Symptom
from shardcheck.judge.crashes import needs_a_gpu
from shardcheck.judge.endings import culprit, failures, in_one_line
from shardcheck.judge.evidence import Evidence, Resumption
from shardcheck.judge.phrases import listed, subject
from shardcheck.judge.restoring import (
    WARNINGS,
    has_loaded,
    lost_on_resuming,
    resumed_from,
    starts_over,
)
from shardcheck.judge.saves.files import saves_of
from shardcheck.judge.uncompared import redrawn_at

# As a fraction of the step's update. Two runs of one program are identical on the CPU, but GPU
# kernels may differ in the last bits.
_TOLERANCE = 1e-3


def resume(evidence: Evidence, resumption: Resumption) -> Iterator[Symptom] | None:
    """None if a script's two launches could not be compared; `resume_doubt` says why."""
    if resumption.unbroken and resume_doubt(evidence):
        return None
    return _symptoms(evidence, resumption)


def _symptoms(evidence: Evidence, resumption: Resumption) -> Iterator[Symptom]:
    yield from failures(resumption.until_saved, "resume")
    if resumption.restored is None:
        return
    yield from failures(resumption.restored, "resume")
    if departure := first_departure(evidence, resumption):
        number, names = departure
        yield Symptom(
            "resume",
            f"Restored, {subject(names, 'leaves', 'leave')} the unbroken run at step {number}",
            parameters=names,
            step=number,
        )


def first_departure(
    evidence: Evidence, resumption: Resumption
) -> tuple[int, tuple[str, ...]] | None:
    """The first step after which the weights differ, and their FQNs, if that is an error.

    It is none after other data or rounding, which are warnings, nor after other random numbers.
    """
    assert resumption.restored is not None
    after = resumed_from(resumption)
    unbroken = (resumption.unbroken or evidence.fsdp).steps[after:]
    if (found := _first_difference(unbroken, resumption.restored.steps)) is None:
        return None
    if resumption.unbroken:  # A scenario's batches and random streams are restored for it.
        parts = {each.part for each in lost_on_resuming(evidence)}
        is_only_warned_of = parts <= set(WARNINGS)
        draws = redrawn_at(evidence, "update") or redrawn_at(evidence, "step")
        if is_only_warned_of and (parts or draws):
            return None
    return after + found[0], found[1]


def resume_doubt(evidence: Evidence) -> str | None:
    """Why the runs of the check could not be compared."""
    if (resumption := evidence.resumption) is None:
        return None
    if resumption.unbroken:
        return _doubt_about_a_script(resumption)
    if resumption.restored and differs_before_saving(evidence, resumption):
        return "The run that was saved had already left the unbroken one. Seed the program."
    if resumption.restored and not resumption.restored.steps:
        return "The restored run took no step."
    return None


def _doubt_about_a_script(resumption: Resumption) -> str | None:
    first, second = resumption.until_saved, resumption.restored
    if found := culprit(first):
        return f"The launch that was to be resumed failed. {in_one_line(first, *found)}"
    if second is None:
        return (
            f"The script saved nothing in {len(first.steps)} steps, so it cannot be resumed. "
            "Have it save sooner."
        )
    names = dict.fromkeys(save.name for save in saves_of(first) if save.tensors)
    files = f"It had saved {listed(list(names)[:4])}."
    if found := culprit(second):
        is_lookup = found[1].error.startswith(("FileNotFoundError", "SystemExit"))
        how = in_one_line(second, *found)
        is_ours = found[1].kind == "timeout" or found[1].error.startswith("NotSent")
        if is_ours or needs_a_gpu(second, found[1]):
            return f"The second launch cannot be checked here. {how}"
        if is_lookup or not has_loaded(resumption):
            return f"The second launch failed before it had loaded the save. {files} {how}"
        return None
    if not second.steps:
        return "The second launch took no step. Give it more with --resume-args."
    if starts_over(resumption) and not resumption.has_arguments:
        return (
            "The second launch loads nothing, and starts over. If it resumes only with a flag, "
            f"give that as --resume-args. {files}"
        )
    return None


def differs_before_saving(evidence: Evidence, resumption: Resumption) -> bool:
    """If so, the program is not repeatable, and a later difference is not the checkpoint's."""
    unbroken = resumption.unbroken or evidence.fsdp
    return _first_difference(unbroken.steps, resumption.until_saved.steps) is not None


def _first_difference(
    left: Sequence[Sequence[Step]], right: Sequence[Sequence[Step]]
) -> tuple[int, tuple[str, ...]] | None:
    """The first step, from 1, after which two FSDP runs hold different weights, and their FQNs."""
    for number, (left_ranks, right_ranks) in enumerate(zip(left, right, strict=False), start=1):
        names: list[str] = []
        for one, other in zip(left_ranks, right_ranks, strict=True):
            shared = (name for name in one.weights if name in other.weights)
            names += [name for name in shared if _differs(name, one, other)]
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
