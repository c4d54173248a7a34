"""Mistakes in what the ranks do together: their collectives, sends and recvs."""

from collections.abc import Iterator
from dataclasses import replace

from shardcheck.data.events import (
    Awaited,
    Collective,
    Disagreement,
    Transfer,
    count_answers,
    disagreements,
    other_size,
    unanswered,
)
from shardcheck.data.facts import ParamsWithGrad
from shardcheck.data.quantities import counted
from shardcheck.data.trace import Trace
from shardcheck.judge.cause import TRAINING, TRAINING_OR_CRASH, CheckName, Diagnosis, cause
from shardcheck.judge.endings import peer_named
from shardcheck.judge.evidence import Evidence
from shardcheck.judge.phrases import at, ranks_named, subject
from shardcheck.judge.resume import resume_doubt


@cause(
    "collective-mismatch",
    mistake="The ranks do not call the same collectives in the same order: one skips an expert, "
    "runs fewer micro-batches, or calls `state_dict()` alone. The job hangs, aborts, or mixes up "
    "two units' data. In a pipeline, a send and its recv do not pair up.",
    evidence="At one position in a group's sequence of collectives, ranks make different calls, "
    "or some wait for a call that the others never make. A send or a recv has no other half, or "
    "one of another size.",
    fix="make every rank run the same units the same number of times, leave loops together and "
    "call state_dict(); wrap conditional modules together with their parent.",
)
def collective_mismatch(evidence: Evidence) -> Iterator[Diagnosis]:
    yield from _mixed_up_gradients(evidence)
    yield from _mismatched_calls(evidence.fsdp, "completes")
    if (resumption := evidence.resumption) and not (resumption.unbroken and resume_doubt(evidence)):
        yield from _mismatched_calls(resumption.until_saved, "resume")
        if resumption.restored:
            yield from _mismatched_calls(resumption.restored, "resume")


def _mismatched_calls(trace: Trace, check: CheckName) -> Iterator[Diagnosis]:
    explains = TRAINING_OR_CRASH if check == "completes" else {check}
    if diagnosis := _sizes_differ(trace, check) or _no_other_half(trace, check):
        yield replace(diagnosis, explains=explains)
        return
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
        explains=explains,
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
    waiting = _waiting_in(found)
    return Disagreement({rank: waiting.get(rank) for rank in range(trace.world_size)})


def _waiting_in(found: list[Disagreement]) -> dict[int, Collective]:
    """A rank that is missing from one process group's call may be waiting in another group's."""
    waiting: dict[int, Collective] = {}
    for each in reversed(found):
        waiting |= each.entered
    return waiting


def _describe_call(call: Collective, names_group: bool) -> str:
    size = f" of {call.numel:,} elements" if call.numel else ""
    unit = f" for {call.unit}" if call.unit else ""
    group = f", in process group {call.group.removeprefix('new ')}" if names_group else ""
    return f"{call.operation}{size}{unit}{at(call.location)}{group}"


def _sizes_differ(trace: Trace, check: CheckName) -> Diagnosis | None:
    for rank, log in enumerate(trace.ranks):
        for calls in log.transfers.values():
            for index, call in enumerate(calls):
                other = other_size(trace.ranks, rank, call, index)
                if other and call.operation == "recv":
                    return Diagnosis(
                        check,
                        "A send and its recv differ in size\n"
                        f"Rank {call.peer}: {_describe_transfer(other, index)}.\n"
                        f"Rank {rank}: {_describe_transfer(call, index)}.",
                        fix="receive into a tensor with the shape and dtype of the one that is "
                        "sent, and make both calls in the same order.",
                        step=trace.step_in_progress(rank),
                        rank=rank,
                        location=call.location,
                    )
    return None


def _no_other_half(trace: Trace, check: CheckName) -> Diagnosis | None:
    """A deadlock in which some rank waits for a send or a recv."""
    if not any(ending.kind == "deadlock" for ending in trace.endings):
        return None
    ranks = range(trace.world_size)
    stuck = {rank: awaited for rank in ranks if (awaited := unanswered(trace.ranks, rank))}
    found = disagreements(trace.ranks)
    # Ranks that differ in a collective are ended at once, while others may rightly be waiting.
    if not stuck or any(each.is_conflict for each in found):
        return None
    in_collectives = _waiting_in(found)
    if _only_wait_behind_collectives(stuck, in_collectives):
        return None
    lines = []
    for rank in ranks:
        if rank in stuck:
            lines.append(f"Rank {rank}: {_describe_wait(trace, rank, stuck[rank])}.")
        elif rank in in_collectives:
            lines.append(f"Rank {rank}: waits in {_describe_call(in_collectives[rank], False)}.")
        else:
            lines.append(f"Rank {rank}: finished.")
    rank, first = next(iter(stuck.items()))
    return Diagnosis(
        check,
        "\n".join([f"A {first.transfer.operation} has no partner, so the ranks hang", *lines]),
        fix=_fix_for(stuck),
        step=trace.step_in_progress(rank),
        rank=rank,
        location=first.transfer.location,
    )


def _only_wait_behind_collectives(
    stuck: dict[int, Awaited], in_collectives: dict[int, Collective]
) -> bool:
    """Whether one stage hangs among its own ranks, and the other stages merely wait for it."""
    needed = {member for call in in_collectives.values() for member in call.members}
    return bool(in_collectives) and needed.isdisjoint(stuck)


def _fix_for(stuck: dict[int, Awaited]) -> str:
    calls = {rank: awaited.transfer for rank, awaited in stuck.items()}
    is_circle = all(call.peer in calls for call in calls.values())
    if is_circle and len({call.operation for call in calls.values()}) == 1:
        return (
            "give every stage the same number of micro-batches. Where ranks exchange tensors, "
            "start the send and the recv together, with batch_isend_irecv."
        )
    return (
        "give each send one recv, in the same process group and order, and every stage the same "
        "number of micro-batches and steps."
    )


def _describe_wait(trace: Trace, rank: int, awaited: Awaited) -> str:
    call = awaited.transfer
    other = call.channel_of_peer(rank).operation
    answers = counted(count_answers(trace.ranks, rank, call), f"matching {other}")
    made = f"there were {answers}" if call.peer is None else f"rank {call.peer} made {answers}"
    return f"waits in {_describe_transfer(call, awaited.index)}; {made}"


def _describe_transfer(call: Transfer, index: int) -> str:
    peer = f"{'to' if call.operation == 'send' else 'from'} {peer_named(call)}"
    tag = f" with tag {call.tag}" if call.tag else ""
    size = counted(call.numel, f"{call.dtype} element")
    return f"{call.operation} number {index + 1} {peer}{tag}, of {size}{at(call.location)}"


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
