"""Mistakes in what the ranks do together: their collectives, and saving and resuming."""

from collections.abc import Iterator

from shardcheck.data.events import Collective, Disagreement, disagreements
from shardcheck.data.facts import BlankOptimizer, ParamsWithGrad
from shardcheck.data.trace import Start, Step, Trace
from shardcheck.judge.cause import TRAINING, TRAINING_OR_CRASH, CheckName, Diagnosis, cause
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import at, ranks_named, subject
from shardcheck.judge.resume import differs_before_saving, resume


@cause(
    "collective-mismatch",
    mistake="The ranks do not call the same collectives in the same order: one skips an expert, "
    "runs fewer micro-batches, or calls `state_dict()` alone. The job hangs, aborts, or mixes up "
    "two units' data.",
    evidence="At one position in a group's sequence of collectives, ranks make different calls, "
    "or some wait for a call that the others never make.",
    fix="make every rank run the same units the same number of times, and call state_dict() on "
    "all of them; wrap conditional modules together with their parent.",
)
def collective_mismatch(evidence: Evidence) -> Iterator[Diagnosis]:
    yield from _mixed_up_gradients(evidence)
    yield from _mismatched_calls(evidence.fsdp, "completes")
    if resumption := evidence.resumption:
        yield from _mismatched_calls(resumption.until_saved, "resume")
        if resumption.restored:
            yield from _mismatched_calls(resumption.restored, "resume")


def _mismatched_calls(trace: Trace, check: CheckName) -> Iterator[Diagnosis]:
    if (found := _fatal_disagreement(trace)) is None:
        return
    calls = found.entered.values()
    names_group = len({call.group for call in calls}) > 1
    ranks_by_state: dict[str, list[int]] = {}
    for rank, call in found.calls.items():
        if call:
            state = _describe_call(call, names_group)
        elif trace.endings[rank].kind == "finished":
            state = "finished without calling it"
        else:
            state = "waiting for the others"
        ranks_by_state.setdefault(state, []).append(rank)
    lines = [f"{ranks_named(r).capitalize()}: {state}." for state, r in ranks_by_state.items()]
    units = [unit for unit in trace.layout.units if unit.name in {call.unit for call in calls}]
    yield Diagnosis(
        check,
        "\n".join(["The ranks disagree on the next collective", *lines]),
        [path for unit in units for path in unit.modules],
        explains=TRAINING_OR_CRASH if check == "completes" else {check},
        step=trace.step_in_progress(min(found.entered)),
        rank=min(found.entered),
        location=next((call.location for call in calls if call.location), None),
    )


def _fatal_disagreement(trace: Trace) -> Disagreement | None:
    """Where the ranks made different collective calls, or wait for one that never comes."""
    found = [] if trace.finished else disagreements(trace.ranks)
    if conflicts := [each for each in found if each.is_conflict]:
        return conflicts[0]
    if not (found and any(ending.kind == "deadlock" for ending in trace.endings)):
        return None
    # A rank that is missing from one process group's call may be waiting in another group's.
    waiting: dict[int, Collective] = {}
    for each in reversed(found):
        waiting |= each.entered
    return Disagreement({rank: waiting.get(rank) for rank in range(trace.world_size)})


def _describe_call(call: Collective, names_group: bool) -> str:
    size = f" of {call.numel:,} elements" if call.numel else ""
    unit = f" for {call.unit}" if call.unit else ""
    group = f", in process group {call.group.removeprefix('new ')}" if names_group else ""
    return f"{call.operation}{size}{unit}{at(call.location)}{group}"


def _mixed_up_gradients(evidence: Evidence) -> Iterator[Diagnosis]:
    """Ranks have gradients for different parameters, and the reduce-scatter does not notice.

    FSDP2 packs only the gradients that a rank has. If the sizes agree, unrelated ones are summed.
    """
    first = evidence.divergence
    if not (first and first.point == "backward" and evidence.version == 2):
        return
    uneven = {name for fact in evidence.reference.each(ParamsWithGrad) for name in fact.uneven}
    if evidence.fsdp.finished and (names := [name for name in first.names if name in uneven]):
        yield Diagnosis(
            "gradients-match",
            f"{subject(names, 'gets', 'get')} a gradient on only some ranks\n"
            "FSDP2 then sums the gradients of different parameters.",
            names,
            explains=TRAINING,
            fix="use every parameter of a unit on every rank, if only with a weight of zero.",
            step=first.step,
        )


@cause(
    "resume-differs",
    mistake="A checkpoint drops the state of the optimizer or the schedule, or reading a fresh "
    "optimizer's state makes it take a step. Found in a script, or with `Scenario(resume=...)`.",
    evidence="A run that is saved and restored into fresh ranks leaves the unbroken run. In a "
    "script, an optimizer has no moments at a step that should not be its first.",
    fix="save and load the optimizer's and the scheduler's state too, and do not read an "
    "optimizer's state before its first step.",
)
def resume_differs(evidence: Evidence) -> Iterator[Diagnosis]:
    yield from _blank_optimizer(evidence.fsdp)
    resumption = evidence.resumption
    if not (resumption and (restored := resumption.restored) and restored.finished):
        return
    symptom = next(resume(evidence.fsdp, resumption), None)
    if symptom and not differs_before_saving(evidence.fsdp, resumption):
        lost = _not_restored(resumption.until_saved, restored)
        state = "The weights are restored, but not all the state that updates them."
        yield Diagnosis(
            "resume",
            "The resumed run leaves the unbroken one\n"
            + (f"{subject(lost, 'is', 'are')} not restored." if lost else state),
            lost or symptom.parameters,
            explains={"resume"},
            fix="save and load every rank's shard of the weights." if lost else "",
        )


def _blank_optimizer(trace: Trace) -> Iterator[Diagnosis]:
    """Finds the fault in a script's own run, from an optimizer that has no moments."""
    facts = [trace.of_rank(rank, BlankOptimizer) for rank in range(trace.world_size)]
    # Every rank must agree, since one rank's shards may simply have had no gradient yet.
    if not all(facts):
        return
    fact = facts[0][0]
    if fact.was_restored:
        message = (
            "The optimizer's state is lost on resuming\n"
            f"After the checkpoint is loaded{at(fact.location)}, its moments start again from zero."
        )
        fix = "save and load the optimizer's state with the model's."
    else:
        message = (
            "The optimizer counts a step that it took before any backward\n"
            f"Reading its state{at(fact.location)} made it step, which shifts its bias correction."
        )
        fix = "read a fresh optimizer's state only in order to load a checkpoint into it."
    yield Diagnosis("resume", message, fix=fix, location=fact.location)


def _not_restored(saved: Trace, restored: Trace) -> list[str]:
    """The parameters of which some rank starts with other values than it saved."""
    names = []
    for rank in range(saved.world_size):
        steps = saved.of_rank(rank, Step)
        before = steps[-1].weights if steps else saved.of_rank(rank, Start)[-1].weights
        after = restored.of_rank(rank, Start)[-1].weights
        names += [n for n in after if n in before and after[n].digest != before[n].digest]
    return list(dict.fromkeys(names))
