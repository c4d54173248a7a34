"""Mistakes in what the ranks do together."""

from collections.abc import Iterator

from shardcheck.data.events import Collective, RankLog
from shardcheck.data.facts import ParamsWithGrad
from shardcheck.data.trace import Start, Step, Trace
from shardcheck.judge.cause import EVERYTHING, TRAINING, Diagnosis, cause
from shardcheck.judge.endings import stand_off
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.extras import first_parting, resume
from shardcheck.judge.loops import blank_optimizer
from shardcheck.judge.phrases import at, ranks_named, subject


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
    traces = [("completes", evidence.fsdp)]
    if resumption := evidence.resumption:
        traces += [("resume", t) for t in (resumption.until_saved, resumption.restored) if t]
    for check, trace in traces:
        if found := stand_off(trace):
            calls = {rank: call for rank, call in found.calls.items() if call}
            groups = {call.group for call in calls.values()}
            ranks_by_state: dict[str, list[int]] = {}
            for rank, call in found.calls.items():
                state = _state(call, trace.ranks[rank], names_group=len(groups) > 1)
                ranks_by_state.setdefault(state, []).append(rank)
            lines = [f"{ranks_named(r).capitalize()}: {s}." for s, r in ranks_by_state.items()]
            rank, named = min(calls), {call.unit for call in calls.values()}
            yield Diagnosis(
                check,
                "\n".join(["The ranks disagree on the next collective", *lines]),
                [
                    path
                    for unit in trace.layout.units
                    if unit.name in named
                    for path in unit.modules
                ],
                explains=EVERYTHING if check == "completes" else {check},
                step=len(trace.of_rank(rank, Step)) + 1,
                rank=rank,
                location=next(filter(None, (call.location for call in calls.values())), None),
            )


def _mixed_up_gradients(evidence: Evidence) -> Iterator[Diagnosis]:
    """FSDP2 reduces only the gradients that a rank has. If the sizes agree, nothing complains."""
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


def _state(call: Collective | None, log: RankLog, names_group: bool) -> str:
    if call is None:
        has_finished = log.ending is not None and log.ending.kind == "finished"
        return "finished without calling it" if has_finished else "waiting for the others"
    size = f" of {call.numel:,} elements" if call.numel else ""
    unit = f" for {call.unit}" if call.unit else ""
    group = f", in process group {call.group.removeprefix('new ')}" if names_group else ""
    return f"{call.operation}{size}{unit}{at(call.location)}{group}"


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
    yield from blank_optimizer(evidence)
    resumption = evidence.resumption
    if not (resumption and (restored := resumption.restored) and restored.finished):
        return
    if first_parting(evidence.fsdp.steps, resumption.until_saved.steps):
        return
    if symptom := next(resume(evidence), None):
        lost = _not_restored(resumption.until_saved, restored)
        state = "The weights are restored, but not all the state that updates them."
        yield Diagnosis(
            "resume",
            "The resumed run leaves the unbroken one\n"
            + (f"{subject(lost, 'is', 'are')} not restored." if lost else state),
            lost or symptom.parameters,
            explains=("resume",),
            fix="save and load every rank's shard of the weights." if lost else "",
        )


def _not_restored(saved: Trace, restored: Trace) -> list[str]:
    names: dict[str, None] = {}
    for rank in range(len(saved.ranks)):
        steps = saved.of_rank(rank, Step)
        before = steps[-1].weights if steps else saved.of_rank(rank, Start)[-1].weights
        after = restored.of_rank(rank, Start)[-1].weights
        names.update(
            {n: None for n in after if n in before and after[n].digest != before[n].digest}
        )
    return list(names)
